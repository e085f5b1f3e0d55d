# shellcheck shell=bash disable=SC2034
# What the builders of packages share. Each takes PROGRAMS, the folder where cargo has built them,
# and OUTPUT, and prints the path of what it has made there.
umask 022

(($# == 2)) || {
    echo "usage: ${0##*/} PROGRAMS OUTPUT" >&2
    exit 2
}
mkdir -p "$2"
programs=$(readlink -f "$1") output=$(readlink -f "$2")
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." || exit

version=$("$programs/hugepaged" --version)
version=${version##* }
# To dpkg and rpm, only a tilde puts a pre-release before its release.
package_version=$(tr - '~' <<<"$version")
# The last commit's time, so that the same programs give the same package.
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# quietly COMMAND...: shows its output only if it fails.
quietly() {
    "$@" >"$scratch/log" 2>&1 || {
        cat "$scratch/log" >&2
        exit 1
    }
}

# gather_programs PREFIX: with the licences that must go wherever they go.
gather_programs() {
    install -D --strip --target-directory "$1/bin" "$programs"/{hugepaged,hugepagectl}
    install -Dm644 --target-directory "$1/share/doc/hugepaged" LICENSE-*
    packaging/list-licences >"$1/share/doc/hugepaged/third-party-licences"
}

# gather PREFIX: all that belongs under /usr, but for the unit.
gather() {
    local docs=$1/share/doc/hugepaged made=$scratch/manuals page
    gather_programs "$1"
    mkdir -p "$1/lib/hugepaged" "$docs/examples"
    cc -shared -fPIC -O2 -s daemon/preload/align.c -o "$1/lib/hugepaged/libhugepaged-align.so"
    # The operators' pages and their images, but not docs/contributing.
    cp docs/*.{md,png,svg} CHANGELOG.md "$docs"
    cp -r packaging/{kubernetes,alerts.yml,dashboard.json,config.toml} "$docs/examples"
    "$programs/hugepaged-manuals" "$made" "$(date --utc --date "@$SOURCE_DATE_EPOCH" +%F)"
    for page in "$made"/man/*; do
        install -Dm644 --target-directory "$1/share/man/man${page##*.}" "$page"
    done
    install -Dm644 --target-directory "$1/share/bash-completion/completions" "$made"/bash/*
    install -Dm644 --target-directory "$1/share/zsh/site-functions" "$made"/zsh/*
    install -Dm644 --target-directory "$1/share/fish/vendor_completions.d" "$made"/fish/*
}

# archive TAR_ARGUMENT...: the same files give the same bytes.
archive() { tar --create --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" "$@"; }
