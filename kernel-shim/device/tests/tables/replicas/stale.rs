//! No thread sees a mapping that a finished call has changed, by an instruction or by a futex.

use std::ops::Range;
use std::thread;

use hugepaged_mmshim::abi::{MOVE_EXCHANGE_OWN, Status};
use nix::unistd::gettid;

use super::watch::{View, Watch, futex, probe, survive_probes};
use crate::memory::move_pages;
use crate::support::area::{ANONYMOUS, Area, READ_WRITE};
use crate::support::guest::{read, vmstat, wait_until};
use crate::support::moves::pages_to;
use crate::support::physical::try_frame;
use crate::support::process::{Child, Process};
use crate::support::sys::stay_on_cpu;
use crate::support::{PAGE, REGION};
use crate::tables::Tables;

const WATCHED: usize = REGION + 100;
const ITS_REGION: Range<usize> = REGION..2 * REGION;
/// Flushed page by page, as a whole TLB, and with whole tables.
const RANGES: [Range<usize>; 3] = [WATCHED..WATCHED + 1, WATCHED - 60..WATCHED + 60, 0..3 * REGION];

fn make_huge(area: &Area) {
    wait_until("it collapses", || area.try_advise(ITS_REGION, libc::MADV_COLLAPSE).is_ok());
}

fn swap_out(watch: &Watch, area: &mut Area) {
    wait_until("the page is in swap", || {
        area.advise(ITS_REGION, libc::MADV_PAGEOUT);
        watch.is_racing() || try_frame(&Process::current(), watch.addr).is_none()
    });
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn across_munmap_and_purging() {
    Watch::run(&Tables::enter(), WATCHED, |watch, area| {
        for range in RANGES {
            watch.renew();
            area.purge(range.clone());
            watch.expect(View::Writable(0));
            watch.renew();
            area.unmap(range.clone());
            watch.expect(View::Nothing);
            area.map(range, ANONYMOUS, -1);
            watch.expect(View::Writable(0));
        }
    });
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn across_mprotect() {
    Watch::run(&Tables::enter(), WATCHED, |watch, area| {
        for range in RANGES {
            let value = watch.renew();
            if range.len() > REGION {
                make_huge(area);
                watch.expect(View::Writable(value));
            }
            area.protect(range.clone(), libc::PROT_READ);
            watch.expect(View::ReadOnly(value));
            area.protect(range.clone(), libc::PROT_NONE);
            watch.expect(View::Nothing);
            area.protect(range, READ_WRITE);
            watch.expect(View::Writable(value));
        }
    });
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn across_copy_on_write() {
    Watch::run(&Tables::enter(), WATCHED, |watch, _| {
        let value = watch.renew();
        let child = Child::paused(|parent| {
            parent.pause();
            assert_eq!(probe(watch.addr, None), Ok(value), "the parent wrote to the child's page");
        });
        let frame = try_frame(&child, watch.addr);
        watch.expect(View::Writable(value));
        assert_ne!(try_frame(&Process::current(), watch.addr), frame);
        watch.renew();
        child.finish();
    });
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn across_swap() {
    let before = vmstat("pswpout");
    Watch::run(&Tables::enter(), WATCHED, |watch, area| {
        let value = watch.renew();
        swap_out(watch, area);
        watch.expect(View::Writable(value));
    });
    assert!(vmstat("pswpout") > before);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn across_collapse_and_split() {
    let (lab, before) = (Tables::enter(), vmstat("thp_split_page"));
    Watch::run(&lab, WATCHED, |watch, area| {
        let me = Process::current();
        watch.renew();
        make_huge(area);
        watch.renew();
        wait_until("it splits", || lab.demote_in(&me, area.region(1)).0 == Status::Done);
        watch.renew();
        make_huge(area);
        watch.renew();
        area.purge(WATCHED..WATCHED + 1);
        watch.expect(View::Writable(0));
    });
    assert!(vmstat("thp_split_page") > before);
}

/// A replica's table must not outlast the master's, in the way of a huge entry.
#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn across_a_change_of_page_size_by_remapping() {
    Watch::run(&Tables::enter(), WATCHED, |watch, area| {
        for advice in [libc::MADV_NOHUGEPAGE, libc::MADV_HUGEPAGE] {
            area.map(ITS_REGION, ANONYMOUS, -1);
            area.advise(ITS_REGION, advice);
            watch.expect(View::Writable(0));
            watch.renew();
        }
    });
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn across_exchange_and_the_migration_of_pages_and_tables() {
    let lab = Tables::enter();
    Watch::run(&lab, WATCHED, |watch, area| {
        let me = Process::current();
        for node in [lab.far, 0] {
            watch.renew();
            wait_until("it moves", || move_pages(&me, area, WATCHED..WATCHED + 1, node) == 1);
            watch.renew();
            assert!(lab.gather(&me, node) > 0);
        }
        area.write([0]);
        wait_until("they are exchanged", || {
            move_pages(&me, area, 0..1, 0);
            let item = pages_to(area, WATCHED, 1, try_frame(&me, area.start()).unwrap());
            lab.move_in(&me, item, MOVE_EXCHANGE_OWN).1.exchanged == 1
        });
        watch.renew();
        area.check([0]);
    });
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn across_stopping_and_starting_with_few_tables() {
    let lab = Tables::enter();
    let mut limits = (2..).map(|round| round % 8 * 2);
    Watch::run(&lab, WATCHED, |watch, area| {
        let me = Process::current();
        watch.renew();
        lab.device.stop_replicas(me.pidfd()).unwrap();
        area.purge(ITS_REGION);
        watch.renew();
        let status = lab.try_replicate(&me, &lab.all_nodes(), limits.next().unwrap());
        assert_eq!(status, Status::Done);
        // A borrowed table is freed here.
        for _ in 0..2 {
            watch.renew();
            area.unmap(area.all());
            watch.expect(View::Nothing);
            area.map(area.all(), ANONYMOUS, -1);
        }
    });
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_sleeper_on_a_futex_wakes_to_the_page_that_replaced_its_own() {
    let lab = Tables::enter();
    Watch::run(&lab, WATCHED, |watch, area| {
        let value = watch.renew();
        thread::scope(|scope| {
            let (tell, hear) = std::sync::mpsc::channel();
            let far = lab.cpus().last().unwrap();
            let sleeper = scope.spawn(move || {
                stay_on_cpu(far);
                tell.send(gettid()).unwrap();
                futex(watch.addr, libc::FUTEX_WAIT, value, 0, 0).unwrap();
                probe(watch.addr, None)
            });
            let call = format!("/proc/self/task/{}/syscall", hear.recv().unwrap());
            let waiting = format!("{} {:#x} ", libc::SYS_futex, watch.addr);
            wait_until("it sleeps", || read(&call).starts_with(&waiting));
            area.purge(WATCHED..WATCHED + 1);
            probe(watch.addr, Some(!value)).unwrap();
            assert_eq!(futex(watch.addr, libc::FUTEX_WAKE, 1, 0, 0), Ok(1));
            assert_eq!(sleeper.join().unwrap(), Ok(!value));
        });
    });
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_denied_access_has_the_error_code_that_it_has_without_replicas() {
    let lab = Tables::enter();
    Child::spawn(|_| {
        let mut area = Area::with(0..2);
        area.protect(0..1, libc::PROT_READ);
        area.protect(1..2, libc::PROT_NONE);
        survive_probes();
        let codes = || [0, PAGE as u64].map(|offset| probe(area.start() + offset, Some(1)));
        let expected = codes();
        assert_ne!(expected[0], expected[1]);
        lab.replicate(&Process::current());
        assert_eq!(codes(), expected);
    })
    .join();
}
