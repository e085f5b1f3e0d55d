# shellcheck shell=bash disable=SC2034
# Paths and helpers that the lab's host-side scripts share.

lab=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
checkout=$(realpath "$lab/../..")
cache=$(realpath -m "${HUGEPAGED_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/hugepaged}")
tarball=/usr/src/linux-source-6.12.tar.xz

# The status of the lab's own failures, as for env(1) and timeout(1).
readonly LAB_FAILED=125

say() { printf 'lab: %s\n' "$*" >&2; }

die() {
    say "$@"
    exit "$LAB_FAILED"
}

# need PACKAGE:PROGRAM_OR_PATH...: names all the missing packages at once.
need() {
    local item missing=()
    for item; do
        command -v "${item#*:}" >/dev/null || [[ ${item#*:} == /* && -e ${item#*:} ]] ||
            missing+=("${item%%:*}")
    done
    ((${#missing[@]} == 0)) || die "missing packages; run: sudo apt-get install ${missing[*]}"
}

# A short cache key for standard input.
digest() { sha256sum | cut -c1-16; }

# lock NAME: held until this script and its children have exited, so a build
# that outlives its script still keeps the next one out.
lock() {
    local fd
    mkdir -p "$cache/locks"
    exec {fd}>"$cache/locks/$1"
    flock -n "$fd" && return
    say "waiting for another run to finish with $1"
    flock "$fd"
}

# The folder for everything that is made from this version of Debian's source.
debian_work() {
    need "linux-source-6.12:$tarball"
    echo "$cache/build/debian-$(stat -Lc '%s %Y' "$tarball" | digest)"
}

# A checksum of each file that the shim puts into a kernel. The ABI's header lies outside linux/.
shim_sources() (
    cd "$checkout/kernel-shim" || exit
    find -L . -type f \( -path './linux/*' -o -path './abi/*.h' \) \( ! -executable -o -name apply \) -print0 |
        LC_ALL=C sort -z | xargs -0 sha256sum
)

# The layers of the shim, in the order of the series.
series_layers() { basename --suffix .patch "$checkout"/kernel-shim/linux/patches/*.patch | cut -d- -f2; }

# The lab's kernel for each prefix of the series, in the same order.
series_kernels() { series_layers | sed '1s/^/shim-/; $s/.*/shim/; /^shim/!s/^/shim-through-/'; }

# test_program SUITE: builds every suite, since a guest cannot, and prints the path of this one.
test_program() {
    cargo test --workspace --locked --no-run --message-format json-render-diagnostics |
        grep -o "\"executable\":\"[^\"]*/$1-[0-9a-f]*\"" | cut -d'"' -f4
}

# conda_packages NAME SPEC...: installs them from conda-forge, once, and prints their folder.
conda_packages() {
    local folder
    folder=$cache/conda/$1-$(digest <<<"${*:2}")
    if [[ ! -e $folder/complete ]]; then
        command -v micromamba >/dev/null || die "this needs micromamba, to install ${*:2} from conda-forge"
        rm -rf "$folder"
        micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "${@:2}" >&2 ||
            die "could not install ${*:2}"
        touch "$folder/complete"
    fi
    echo "$folder"
}
