//! The process's own tables show the accesses and writes that went through a replica, and no others.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::thread;

use hugepaged_mmshim::abi::{SCAN_ACCESSED, SCAN_CLEAR};

use super::UNLIMITED;
use crate::support::REGION;
use crate::support::area::Area;
use crate::support::guest::{Setting, number, wait_until, write};
use crate::support::physical::frames_of;
use crate::support::process::{Child, Process};
use crate::support::sys::{drain_lru_batches, stay_on_cpu};
use crate::tables::Tables;

fn in_a_replicated_child(body: impl Fn(&Tables, &Process)) {
    let lab = Tables::enter();
    Child::spawn(|_| {
        let me = Process::current();
        lab.replicate(&me);
        body(&lab, &me);
    })
    .join();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_scan_counts_exactly_the_pages_that_any_cpu_used() {
    in_a_replicated_child(|lab, me| {
        let mut area = Area::full();
        let accessed = |area: &Area| lab.scan_span(me, area.span(), SCAN_ACCESSED, 1)[0].accessed;
        for cpu in lab.cpus() {
            stay_on_cpu(cpu);
            area.check_all();
            lab.scan_span(me, area.span(), SCAN_CLEAR, 1);
            lab.fill(me, UNLIMITED);
            assert_eq!(accessed(&area), 0);
            area.check(area.all().step_by(8));
            assert_eq!(accessed(&area), 64);
        }
    });
}

/// Reclaim clears the bit as `page_idle` does.
#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_page_in_use_is_accessed_again_after_a_clearing_without_a_flush() {
    in_a_replicated_child(|lab, me| {
        let path = "/sys/kernel/mm/page_idle/bitmap";
        let bitmap = File::options().read(true).write(true).open(path).unwrap();
        for mut area in [Area::full(), Area::full().collapsed()] {
            drain_lru_batches();
            // The bitmap has no word for the last frames, unless they are a multiple of 64.
            let frames = frames_of(me, &area).into_iter().enumerate();
            let (page, frame) = frames.min_by_key(|&(_, frame)| frame).unwrap();
            let (offset, bit) = (frame / 64 * 8, 1u64 << (frame % 64));
            let is_idle = || {
                let mut word = [0; 8];
                bitmap.read_exact_at(&mut word, offset).unwrap();
                u64::from_ne_bytes(word) & bit != 0
            };
            for cpu in lab.cpus() {
                stay_on_cpu(cpu);
                area.check([page]);
                bitmap.write_all_at(&bit.to_ne_bytes(), offset).unwrap();
                assert!(is_idle());
                // Another process runs here, so that the CPU's own TLB forgets.
                Command::new("/bin/true").status().unwrap();
                area.check([page]);
                assert!(!is_idle());
            }
        }
    });
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn damon_sees_a_hugetlb_page_in_use() {
    let _pool = Setting::new("/proc/sys/vm/nr_hugepages", "1");
    let file = |name: &str| format!("/sys/kernel/mm/damon/admin/kdamonds/{name}");
    let _kdamond = Setting::new(&file("nr_kdamonds"), "1");
    in_a_replicated_child(|_, me| {
        // DAMON does not flush, so another process must run in between.
        stay_on_cpu(0);
        let _rival = Child::spawn(|_| {
            loop {
                thread::yield_now();
            }
        });
        let mut area = Area::empty(1);
        area.map(area.all(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_HUGETLB, -1);
        area.write([0]);
        let context = |name: &str| file(&format!("0/contexts/0/{name}"));
        write(&file("0/contexts/nr_contexts"), "1");
        write(&context("operations"), "fvaddr");
        // Its one scheme counts the regions that were accessed in most samples.
        for (name, value) in [
            ("monitoring_attrs/intervals/sample_us", 50_000),
            ("monitoring_attrs/intervals/aggr_us", 400_000),
            ("targets/nr_targets", 1),
            ("targets/0/pid_target", me.pid.as_raw().cast_unsigned().into()),
            ("targets/0/regions/nr_regions", 1),
            ("targets/0/regions/0/start", area.start()),
            ("targets/0/regions/0/end", area.end()),
            ("schemes/nr_schemes", 1),
            ("schemes/0/access_pattern/sz/max", area.end()),
            ("schemes/0/access_pattern/nr_accesses/min", 5),
            ("schemes/0/access_pattern/nr_accesses/max", 100),
            ("schemes/0/access_pattern/age/max", 1000),
        ] {
            write(&context(name), &value.to_string());
        }
        write(&context("schemes/0/action"), "stat");
        let _running = Setting::new(&file("0/state"), "on");
        thread::scope(|scope| {
            let watcher = scope.spawn(|| {
                wait_until("DAMON finds it hot", || {
                    write(&file("0/state"), "update_schemes_stats");
                    number(&context("schemes/0/stats/nr_tried")) > 0
                });
            });
            while !watcher.is_finished() {
                area.check([0]);
                thread::yield_now();
            }
        });
    });
}

/// After `MADV_FREE`, only the dirty bit keeps reclaim from dropping a page.
#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_write_marks_the_page_dirty_and_a_read_does_not() {
    in_a_replicated_child(|lab, me| {
        let (written, only_read) = (0..REGION / 2, REGION / 2..REGION);
        for cpu in lab.cpus() {
            stay_on_cpu(cpu);
            let mut area = Area::full();
            drain_lru_batches();
            area.advise(area.all(), libc::MADV_FREE);
            area.check_all();
            lab.fill(me, UNLIMITED);
            area.write(written.clone());
            wait_until("reclaim has seen every page", || {
                drain_lru_batches();
                area.advise(area.all(), libc::MADV_PAGEOUT);
                me.pages(&area, "LazyFree") == 0
            });
            area.check(written.clone());
            area.check_zeroes(only_read.clone());
        }
    });
}
