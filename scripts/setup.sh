# shellcheck shell=bash
# Installs what ./dev needs on Debian and Ubuntu, and names it elsewhere.

BUILD_PACKAGES=(build-essential clang libelf-dev pkg-config zlib1g-dev)
# shellcheck disable=SC2034 # used by ./dev
TEST_PACKAGES=(
    default-jdk-headless golang-go libjemalloc2 liblmdb-dev libmimalloc-dev libtcmalloc-minimal4
    mariadb-server-core nodejs postgresql prometheus python3-pip redis-server sudo tmux util-linux
)
# shellcheck disable=SC2034 # used by ./dev
LINT_PACKAGES=(default-jdk-headless golang-go shellcheck)
AS_ROOT=()

say() { echo "dev: $*" >&2; }

fail() {
    say "$*"
    exit 1
}

need_root() {
    ((EUID != 0)) || return 0
    if ! command -v sudo >/dev/null || ! sudo true; then
        fail "root is needed for $1. Run this as root, or as a user who may use sudo."
    fi
    AS_ROOT=(sudo)
}

is_at_least() { printf '%s\n' "$2" "$1" | sort --version-sort --check=quiet; }

need_kernel() {
    [[ $(uname -sm) == "Linux x86_64" ]] || fail "this needs Linux on x86-64, and this is $(uname -sm)."
    # Enterprise kernels have backports under old version numbers, so ask: madvise(0, 0, MADV_COLLAPSE).
    install_missing perl
    perl -e 'exit(syscall(28, 0, 0, 25) != 0)' || fail "this needs MADV_COLLAPSE, which came with Linux 6.1. $(uname -r) lacks it."
}

has_library() { [[ $(PATH=$PATH:/sbin ldconfig --print-cache) == *"$1"* ]]; }

# Goes by the program or library where it can, since it may not come from a package.
is_installed() {
    case $1 in
    build-essential) command -v cc && command -v make ;;
    clang) command -v "${CLANG:-clang}" ;;
    libelf-dev) pkg-config --exists libelf ;;
    zlib1g-dev) pkg-config --exists zlib ;;
    default-jdk-headless) command -v javac ;;
    golang-go) command -v go ;;
    libjemalloc2) has_library libjemalloc.so.2 ;;
    libmimalloc-dev) has_library libmimalloc.so ;;
    libtcmalloc-minimal4) has_library libtcmalloc_minimal.so.4 ;;
    python3-pip) python3 -m pip --version ;;
    rpm) command -v rpmbuild ;;
    util-linux) command -v unshare ;;
    *) command -v "$1" || [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$1") == installed ]] ;;
    esac >/dev/null 2>&1
}

install_missing() {
    local package missing=()
    for package; do
        is_installed "$package" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    command -v apt-get >/dev/null || fail "install your system's equivalent of these Debian packages: ${missing[*]}"
    need_root "installing ${missing[*]}"
    say "Installing ${missing[*]}."
    "${AS_ROOT[@]}" apt-get update --quiet
    "${AS_ROOT[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends "${missing[@]}"
    # The tests start their own, and Debian starts a server as it installs one.
    for package in "${missing[@]}"; do
        if [[ $package =~ ^(redis-server|memcached|postgresql|prometheus)$ && -d /run/systemd/system ]]; then
            "${AS_ROOT[@]}" systemctl disable --now "$package"
        fi
    done
}

need_toolchain() {
    install_missing "${BUILD_PACKAGES[@]}"
    local wanted found
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    has_rust() { found=$(rustc --version 2>/dev/null | cut -d' ' -f2) && is_at_least "$found" "$wanted"; }
    has_rust && return
    PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
    has_rust && return
    say "Installing Rust with rustup, as this needs $wanted or later."
    if command -v rustup >/dev/null; then
        rustup toolchain install stable
    else
        install_missing ca-certificates curl
        curl --proto =https --fail --silent --show-error https://sh.rustup.rs | sh -s -- -y --no-modify-path
    fi
    export RUSTUP_TOOLCHAIN=stable
    hash -r
}

# need_packaging_tools [PACKAGE]...
need_packaging_tools() {
    command -v dpkg >/dev/null || fail "the packages are built on Debian or Ubuntu. Elsewhere, see docs/install.md."
    install_missing debhelper jq "$@"
}

# checkpatch.pl comes with the kernel's source. Of the systems set up here, only Debian packages 6.12.
can_have_kernel_source() {
    [[ -e /usr/src/linux-source-6.12.tar.xz ]] || grep -qsx ID=debian /etc/os-release
}

need_rust_components() {
    { cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1 && return
    command -v rustup >/dev/null || fail "install rustfmt and clippy for your Rust toolchain."
    rustup component add rustfmt clippy
}
