//! The peers that need host-wide settings, compared on counts. They all get the same process.

use std::time::Duration;
use std::{fs, thread};

use hugepaged_tests::harness::lab::{Cgroup, Setting, vmstat};
use hugepaged_tests::harness::{Daemon, Subject};
use hugepaged_tests::order::{ARENA_START, Order};
use hugepaged_types::Bytes;

/// Of the full regions, one in eight is hot. The sparse ones follow, and are all hot.
const FULL: u64 = 128;
const REGIONS: u64 = FULL + 32;
const SPARSE_PAGES: u64 = 32;
/// Each peer has settled long before.
const RUN: Duration = Duration::from_secs(20);
const DAMON: &str = "/sys/kernel/mm/damon/admin/kdamonds";

#[derive(Debug)]
struct Counts {
    hot: usize,
    cold: usize,
    sparse: usize,
    resident: Bytes,
    copied: Bytes,
}

fn thp(file: &str, value: &str) -> Setting {
    Setting::new(&format!("/sys/kernel/mm/transparent_hugepage/{file}"), value)
}

fn fast_khugepaged() -> [Setting; 3] {
    [("scan_sleep_millisecs", "10"), ("alloc_sleep_millisecs", "10"), ("pages_to_scan", "262144")]
        .map(|(file, value)| thp(&format!("khugepaged/{file}"), value))
}

/// The scheme gives MADV_HUGEPAGE to what was accessed in a twentieth of its samples or more.
/// It is told the heap's regions: its own first guess is coarse, and the advice is never taken back.
struct Damon;

impl Damon {
    fn start(pid: i32) -> Self {
        let write =
            |file: &str, value: &str| fs::write(format!("{DAMON}/{file}"), value).expect(file);
        write("nr_kdamonds", "1");
        write("0/contexts/nr_contexts", "1");
        for (file, value) in [
            ("operations", "fvaddr"),
            ("monitoring_attrs/intervals/sample_us", "25000"),
            ("monitoring_attrs/intervals/aggr_us", "500000"),
            ("monitoring_attrs/nr_regions/max", "2000"),
            ("monitoring_attrs/nr_regions/min", "640"),
            ("targets/nr_targets", "1"),
            ("targets/0/pid_target", &pid.to_string()),
            ("targets/0/regions/nr_regions", &REGIONS.to_string()),
            ("schemes/nr_schemes", "1"),
            ("schemes/0/action", "hugepage"),
            ("schemes/0/access_pattern/sz/max", &u64::MAX.to_string()),
            ("schemes/0/access_pattern/nr_accesses/min", "1"),
            ("schemes/0/access_pattern/nr_accesses/max", "1000"),
            ("schemes/0/access_pattern/age/max", "1000000"),
        ] {
            write(&format!("0/contexts/0/{file}"), value);
        }
        for region in 0..REGIONS {
            for (edge, number) in [("start", region), ("end", region + 1)] {
                let address = ARENA_START + Bytes::regions(number).0;
                write(
                    &format!("0/contexts/0/targets/0/regions/{region}/{edge}"),
                    &address.to_string(),
                );
            }
        }
        write("0/state", "on");
        Self
    }
}

impl Drop for Damon {
    fn drop(&mut self) {
        fs::write(format!("{DAMON}/0/state"), "off").unwrap();
    }
}

/// The process fills its memory as the host's mode says, and then the peer starts.
fn measure<T>(name: &str, peer: impl FnOnce(&mut Subject, &Cgroup) -> T) -> Counts {
    let cgroup = Cgroup::new("peer");
    cgroup.forbid_swap();
    let mut subject = Subject::start(cgroup.wrap(&Subject::command()));
    subject.order(Order::Reserve { regions: REGIONS });
    subject.order(Order::Touch { regions: 0..FULL, pages: 512 });
    subject.order(Order::Touch { regions: FULL..REGIONS, pages: SPARSE_PAGES });
    subject.heat((0..FULL).step_by(8).chain(FULL..REGIONS));
    let collapses = vmstat("thp_collapse_alloc");
    let _peer = peer(&mut subject, &cgroup);
    thread::sleep(RUN);

    let full = subject.huge_among(0..FULL);
    let hot = full.iter().filter(|&region| region % 8 == 0).count();
    let counts = Counts {
        hot,
        cold: full.len() - hot,
        sparse: subject.huge_among(FULL..REGIONS).len(),
        resident: subject.anonymous(),
        copied: Bytes::regions((vmstat("thp_collapse_alloc") - collapses).cast_unsigned()),
    };
    let Counts { cold, sparse, resident, copied, .. } = counts;
    eprintln!("| {name} | {hot} | {cold} | {sparse} | {resident} | {copied} |");
    subject.order(Order::VerifyData);
    counts
}

#[test]
#[ignore = "needs Debian's 6.12 in the VM lab: ./dev test --kernel --full"]
fn long_no_peer_serves_more_hot_memory_or_bloats_less() {
    eprintln!("\n| Peer | Hot | Cold | Sparse | Anonymous RSS | Copied |");
    let ours = measure("hugepaged", |subject, _| Daemon::managing(subject, ""));
    let mut peers = vec![
        measure("4 KiB pages", |_, _| ()),
        measure("khugepaged, tuned for speed", |subject, _| {
            subject.advise(0..REGIONS, libc::MADV_HUGEPAGE);
            fast_khugepaged()
        }),
        measure("DAMON", |subject, _| (fast_khugepaged(), Damon::start(subject.pid()))),
    ];
    let _frugal = [
        Setting::thp("always"),
        thp("khugepaged/max_ptes_none", "0"),
        thp("shrink_underused", "1"),
    ];
    peers.push(measure("always, max_ptes_none=0", |_, _| ()));
    peers.push(measure("the same, under pressure", |subject, cgroup| {
        cgroup.limit(subject.anonymous().saturating_sub(Bytes::mib(50)))
    }));

    assert_eq!((ours.hot as u64, ours.cold, ours.sparse), (FULL / 8, 0, 0));
    // The daemon also collapses three regions of its own: to probe promotion, splitting and sampling.
    assert!(ours.copied <= Bytes::regions(FULL / 8 + 3));
    assert!(peers[1..].iter().all(|peer| peer.hot > 0), "a peer did not work: {peers:?}");
    assert!(peers.iter().all(|peer| ours.resident <= peer.resident + Bytes::mib(1)), "{peers:?}");
}
