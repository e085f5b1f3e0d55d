//! The one vocabulary for why memory is, or is not, on huge pages.

use hugepaged_types::VmaExclusion;

use super::named_states::named_states;

named_states! {
    State:
    Huge "huge" "on huge pages"
    Waiting "waiting" "queued for promotion"
    WouldPromote "would-promote" "would be huge by now, but this is a dry run"
    Measuring "measuring" "not watched for long enough yet"
    HostSwapping "host-swapping" "cannot be watched while the host or its cgroup swaps or evicts such pages, as hot ones would go too"
    Cold "cold" "touched too little to gain from a huge page"
    Sparse "sparse" "in regions emptier than min_resident, or shared memory with holes; a huge page would bloat them"
    LazyFree "lazy-free" "in regions with pages given up by MADV_FREE, which a huge page would make dirty again"
    Ballooned "ballooned" "in regions of a virtual machine that have holes, which may be its balloon's"
    Unstable "unstable" "in regions that lost pages a moment ago"
    CoolingDown "cooling-down" "lost its huge page soon after promotion; each repeat waits longer"
    Recovered "recovered" "a split freed its zero-filled pages, and it has not filled up again"
    Demoted "demoted" "split a short while ago, to free max_huge for other memory or by hugepagectl demote"
    GuestTables "guest-tables" "holds a guest's page tables, so its huge pages are not split"
    Shared "shared" "shared with another process since a fork; promotion would copy it"
    Merged "ksm-merged" "in regions with pages merged by KSM; promotion would undo that"
    Swapped "swapped" "in regions partly swapped out; promotion would read them back"
    Pinned "pinned" "pinned or in use by the kernel, as for I/O; retried ever more rarely"
    Refused "refused" "the kernel refused without a reason; retried ever more rarely"
    Stack "stack" "thread stacks"
    NoHugePage "madv-nohugepage" "the program opted this mapping out with MADV_NOHUGEPAGE"
    NotAdvised "not-advised" "the process allows huge pages only under MADV_HUGEPAGE, as MemoryTHP=madvise sets it"
    Userfaultfd "userfaultfd" "registered with userfaultfd, whose owner handles its faults"
    ReadOnly "read-only" "in anonymous mappings that are not writable, which this kernel does not collapse"
    Misaligned "misaligned" "mapped off a 2 MiB boundary; for shared memory, restart the program with shmem_enabled=advise or with hugepaged --preload"
    WritableFile "writable-file" "in a file that is mapped shared and writable, where one store would write back a whole huge page"
    NotCached "not-cached" "in hot regions of a file that are not all in the page cache; promotion would read the rest"
    Dirty "dirty" "in hot regions of a file that have dirty pages; promotion would write them back"
    OtherMapper "other-mapper" "also mapped by a process that this daemon does not manage"
    OtherCgroup "other-cgroup" "charged to another cgroup; promotion would move the charge under this one's limit"
    AddedRss "max-added-rss" "filling the holes would grow the process past max_added_rss"
    Budget "max-huge" "hot, but promotion.max_huge is spent"
    RuleBudget "rule-max-huge" "hot, but the rule's max_huge is spent"
    LowOverhead "low-overhead" "hot, but the process gains too little to be served faster, or while budget or memory is scarce"
    MemoryPressure "memory-pressure" "the host or one of its cgroups is short of memory"
    LimitUnreadable "limit-unreadable" "has holes to fill, and its cgroup's limit cannot be read"
    Fragmented "fragmented" "no huge page is free without reclaim or a stall; backing off"
    NodeFull "node-full" "its NUMA node could give a huge page only by evicting other memory; retried ever more rarely"
    Stuck "stuck" "a kernel call on this process has not returned"
    ThpDisabled "thp-disabled" "the process set or inherited PR_SET_THP_DISABLE"
    ThpNever "host-thp-never" "the host says enabled=never; promotion.override_never overrides it"
    RealTime "real-time" "a thread is real-time, or on an isolated or nohz_full CPU, and must not be interrupted"
    MainThreadExited "main-thread-exited" "its main thread has exited, and a stock kernel then refuses to change its pages"
    LeftAlone "left-alone" "Redis and its kin fork for snapshots and suffer from huge pages; name it in a rule or with --pid to manage it"
    Unavailable "unavailable" "the daemon is not able to promote this; see hugepagectl status"
    PolicyOff "policy-off" "promotion.policy is off"
    Paused "paused" "the daemon is paused; see hugepagectl resume"
    Observed "observed" "the process is in observe mode; a rule with mode = \"manage\" changes that"
    Ignored "ignored" "the process is in ignore mode"
    SmallMapping "small-mapping" "not inside an aligned 2 MiB of anonymous mapping"
    File "file" "file pages in small or private writable mappings, or that this kernel cannot put on huge pages"
    SharedMemory "shared-memory" "shmem or tmpfs outside whole 2 MiB regions, or that the daemon cannot collapse, as under shmem_enabled=deny"
    Hugetlb "hugetlb" "on hugetlb pages already"
}

impl From<VmaExclusion> for State {
    fn from(exclusion: VmaExclusion) -> Self {
        match exclusion {
            VmaExclusion::NoHugePage => Self::NoHugePage,
            VmaExclusion::Stack => Self::Stack,
            VmaExclusion::Userfaultfd => Self::Userfaultfd,
            VmaExclusion::ReadOnly => Self::ReadOnly,
            VmaExclusion::NotAdvised => Self::NotAdvised,
            VmaExclusion::Misaligned => Self::Misaligned,
            VmaExclusion::WritableFile => Self::WritableFile,
        }
    }
}
