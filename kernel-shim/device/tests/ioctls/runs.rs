//! Runs agree with pagemap.

use std::ops::Range;

use hugepaged_mmshim::abi::{RUN_SHARED, Run, Status};
use hugepaged_types::VirtAddr;

use crate::support::area::Area;
use crate::support::lab::Lab;
use crate::support::moves::pages_to;
use crate::support::physical::try_frame;
use crate::support::process::Child;
use crate::support::{PAGE, REGION};

fn address(area: &Area, page: usize) -> u64 {
    area.start() + (page * PAGE) as u64
}

fn runs(lab: &Lab, addresses: Range<u64>, limit: usize) -> Vec<Run> {
    let (mut all, mut next, end) = (Vec::new(), VirtAddr(addresses.start), VirtAddr(addresses.end));
    while next < end {
        let (runs, after) = lab.device.runs(lab.me.pidfd(), next..end, limit).unwrap();
        assert!(next < after && after <= end && runs.len() <= limit);
        all.extend(runs);
        next = after;
    }
    all
}

fn by_pagemap(lab: &Lab, area: &Area, pages: impl Iterator<Item = usize>) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for addr in pages.map(|page| address(area, page)) {
        let Some(frame) = try_frame(&lab.me, addr) else { continue };
        let end = |run: &Run| {
            (run.addr + u64::from(run.pages) * PAGE as u64, run.frame + u64::from(run.pages))
        };
        match runs.last_mut() {
            Some(last) if end(last) == (addr, frame) => last.pages += 1,
            _ => runs.push(Run { addr, frame, pages: 1, flags: 0, node: 0 }),
        }
    }
    runs
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn runs_are_those_of_pagemap_whatever_the_bounds_and_the_room() {
    const ZERO_PAGE: usize = 3 * REGION + 1;
    let (lab, mut area) = (Lab::enter(), Area::empty(5));
    area.write((3 * REGION..4 * REGION).step_by(2).chain(4 * REGION..5 * REGION));
    area.check([ZERO_PAGE]);
    area.swap_out(4 * REGION + 7..4 * REGION + 8);
    let frames = lab.hold(3);
    lab.place_all(&area, frames.start..frames.start + 1024);
    area.write(2 * REGION..2 * REGION + 100);
    let tail = pages_to(&area, 2 * REGION, 100, frames.start + 1024);
    assert_eq!(lab.move_own(tail, 0).0, Status::Done);

    for pages in [area.all(), 5..REGION + 9, 700..4 * REGION + 30] {
        let expected = by_pagemap(&lab, &area, pages.clone().filter(|&page| page != ZERO_PAGE));
        for limit in [1, 7, 1024] {
            let addresses = address(&area, pages.start)..address(&area, pages.end);
            assert_eq!(runs(&lab, addresses, limit), expected);
        }
    }
    let everything = runs(&lab, 0..1 << 56, 1024);
    let longest = Run { addr: area.start(), frame: frames.start, pages: 1124, flags: 0, node: 0 };
    assert!(everything.contains(&longest));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn sharing_ends_a_run_and_only_private_anonymous_memory_has_any() {
    let (lab, mut area) = (Lab::enter(), Area::full());
    let block = lab.line_up(&lab.me, &area);
    area.advise(100..REGION, libc::MADV_DONTFORK);
    let _sharer = Child::idle();
    area.map(500..REGION, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1);
    area.write(500..REGION);

    let shared = Run { addr: area.start(), frame: block, pages: 100, flags: RUN_SHARED, node: 0 };
    let own = Run { addr: address(&area, 100), frame: block + 100, pages: 400, flags: 0, node: 0 };
    assert_eq!(runs(&lab, area.start()..area.end(), 8), [shared, own]);
}
