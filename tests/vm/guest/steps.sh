# shellcheck shell=bash
# For the guest's halves of tests that install software, and check it in steps.
shopt -s inherit_errexit

[[ ${HUGEPAGED_LAB:-} && -e /run/hugepaged-lab/booted ]] || {
    echo "${0##*/} installs software: it runs only under tests/vm/run --systemd" >&2
    exit 2
}
PATH=/usr/sbin:/usr/bin
# Indexing the host's man pages would take minutes.
rm -f /var/lib/man-db/auto-update

fail() {
    echo "$*" >&2
    exit 1
}

same() { [[ $1 == "$2" ]] || fail "expected '$2', found '$1'"; }

wait_until() {
    local deadline=$((SECONDS + ${patience:-120}))
    until "$@" &>/dev/null; do
        ((SECONDS < deadline)) || fail "gave up waiting for: $*"
        sleep 1
    done
}

# answers FILTER COMMAND...: whether jq's filter holds for the reply.
answers() {
    local reply
    reply=$(hugepagectl --json "${@:2}") || return
    jq --exit-status "$1" <<<"$reply" >/dev/null || { echo "not $1: $reply" >&2 && false; }
}

property() { systemctl show --value --property "$1" "${2:-hugepaged}"; }
mebibytes() { awk -v key="$1:" '$1 == key { print int($2 / 1024) }' "/proc/$subject/smaps_rollup"; }
is_huge() { (($(mebibytes AnonHugePages) >= 16)); }

host_settings() {
    local all
    all=$(find /sys/kernel/mm /proc/sys/vm -type f -perm -u=rw ! -name bitmap ! -name stat_refresh \
        -exec grep --no-messages --with-filename '' {} + | sort || true)
    [[ $all == *khugepaged/pages_to_scan* && $all == *vm/min_free_kbytes* ]] || fail "no settings were read"
    echo "$all"
}

# start_subject UNIT [OPTION]...: another user's service, which reads 16 MiB at random. Sets subject.
start_subject() {
    rm -f /run/subject.log
    systemd-run --quiet --unit "$1" --uid nobody --nice 19 --property StandardOutput=file:/run/subject.log \
        /usr/local/bin/workload random --seconds 900 --size 16M "${@:2}"
    wait_until grep ready /run/subject.log
    subject=$(property MainPID "$1")
}

# A test may replace this.
show_state() { journalctl --no-pager --lines 40; }

report() {
    local status=$?
    ((status)) || return 0
    echo "FAIL  $step"
    cat /run/step.log
    show_state
} >&3

# run_steps FUNCTION...: each starts from where the last one ended, and may set a note.
run_steps() {
    exec 3>&1
    trap report EXIT
    for step; do
        note='' started=$SECONDS
        "$step" &>/run/step.log
        echo "ok    $step, $((SECONDS - started)) s${note:+ ($note)}"
    done
}
