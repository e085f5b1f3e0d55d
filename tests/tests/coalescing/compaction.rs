//! Coalescing beside the kernel's own compaction.

use hugepaged_tests::harness::lab::{self, memory_hog, vmstat};
use hugepaged_tests::harness::{Daemon, eventually};

use crate::{BASE_PAGES, born_scattered, wait_for_rest, wait_for_runs};

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn long_proactive_compaction_does_not_undo_it() {
    const REGIONS: u64 = 24;
    const PROACTIVENESS: &str = "/proc/sys/vm/compaction_proactiveness";
    let _hog = memory_hog(5 * REGIONS);
    let subject = born_scattered(REGIONS);
    let daemon = Daemon::managing(&subject, BASE_PAGES);
    wait_for_runs(&daemon, &subject, REGIONS, 8);
    wait_for_rest(&daemon, std::slice::from_ref(&subject), REGIONS);
    daemon.text("pause");

    let (frames, migrated) = (subject.frames(0..REGIONS), vmstat("pgmigrate_success"));
    let scanned = vmstat("compact_daemon_migrate_scanned");
    let _eager = lab::Setting::new(PROACTIVENESS, "100");
    assert!(eventually(|| {
        std::fs::write(PROACTIVENESS, "100").unwrap();
        vmstat("compact_daemon_migrate_scanned") - scanned > 200_000
    }));
    assert!(vmstat("pgmigrate_success") > migrated);
    assert!(subject.frames(0..REGIONS) == frames);
}
