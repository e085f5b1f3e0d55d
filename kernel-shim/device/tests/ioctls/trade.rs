//! The guest's half of a trade, under a host that refuses everything. `nested` has one that agrees.

use std::thread;

use hugepaged_mmshim::abi::Status::{Done, Pinned, Shared};
use hugepaged_mmshim::abi::{EVACUATE_TRADE, MAX_TRADES, PLACE_TRADE, Placement, Status};

use crate::support::area::Area;
use crate::support::call::{Call, FLAGS};
use crate::support::guest::{Setting, vmstat};
use crate::support::lab::{Lab, outcome, strict};
use crate::support::physical::{BLOCK, frames_of, hold_in, try_frame};
use crate::support::process::Child;
use crate::support::{REGION, sys};

/// Each region goes to the next block from `first` on.
fn placements(area: &Area, first: u64) -> Vec<Placement> {
    let to = |region| Placement {
        item: strict(area.region(region)),
        frame: first + region as u64 * BLOCK,
    };
    (0..area.all().len() / REGION).map(to).collect()
}

fn trade(lab: &Lab, mut items: Vec<Placement>) -> Vec<(Status, u16)> {
    lab.device.place(lab.me.pidfd(), &mut items, PLACE_TRADE).unwrap();
    items.iter().map(|it| outcome(&it.item)).collect()
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn what_the_host_refuses_is_copied() {
    let lab = Lab::enter();
    let mut area = lab.huge_pages_at(lab.hold(8));
    lab.demote(area.region(5));
    area.lock();
    let (frames, copied) = (lab.hold_soiled(8), vmstat("pgmigrate_success"));
    assert_eq!(trade(&lab, placements(&area, frames.start)), [(Done, 0); 8]);
    assert!(frames_of(&lab.me, &area).into_iter().eq(frames));
    assert_eq!(vmstat("pgmigrate_success") - copied, 7 * REGION);
    assert_eq!((lab.me.huge_regions(&area), lab.me.pages(&area, "Locked")), (8, 8 * REGION));
    area.check_all();

    let too_many = [placements(&area, 0)[0]; MAX_TRADES as usize + 1];
    Call::place(&lab.me, &too_many).with(FLAGS, PLACE_TRADE).fails(&lab.raw, nix::Error::E2BIG);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_pinned_or_shared_page_stays_and_its_block_is_still_held() {
    let lab = Lab::enter();
    let (mut area, frames) = (lab.huge_pages_at(lab.hold(3)), lab.hold(3));
    let (pin, before) = (sys::pin(&area, REGION + 9), try_frame(&lab.me, area.region(1)));
    assert_eq!(trade(&lab, placements(&area, frames.start)), [(Done, 0), (Pinned, 0), (Done, 0)]);
    assert_eq!((try_frame(&lab.me, area.region(1)), lab.stock(&frames).0), (before, 1));
    drop(pin);

    let _sharer = Child::idle();
    assert_eq!(trade(&lab, placements(&area, frames.start))[1], (Shared, 0));
    area.check_all();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_writer_loses_nothing() {
    let lab = Lab::enter();
    let mut area = lab.huge_pages_at(lab.hold(4));
    let rounds: Vec<_> =
        lab.hold(32).step_by(4 * REGION).map(|first| placements(&area, first)).collect();
    thread::scope(|scope| {
        let trader =
            scope.spawn(|| Vec::from_iter(rounds.into_iter().flat_map(|it| trade(&lab, it))));
        while !trader.is_finished() {
            area.write(area.all().step_by(61));
            area.check(area.all().step_by(61));
        }
        area.check_all();
        let outcomes = trader.join().unwrap();
        assert!(outcomes.iter().filter(|it| it.0 == Done).count() > 16, "{outcomes:?}");
    });
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn evacuation_copies_what_the_host_refuses() {
    let lab = Lab::enter();
    let frames = hold_in(&lab.device, 0, 40);
    let mut area = lab.huge_pages_at(frames.clone());
    lab.demote(area.region(3));
    let step = lab.device.evacuate(frames.clone(), &[1], 1 << 16, EVACUATE_TRADE).unwrap();
    assert_eq!((step.status.into(), step.held, step.copied), (Done, 40, 40 * 512));
    assert!(frames_of(&lab.me, &area).iter().all(|frame| !frames.contains(frame)));
    assert_eq!(lab.me.huge_regions(&area), 39);
    area.check_all();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_block_that_a_failed_copy_has_written_no_longer_counts_as_zeroed() {
    let lab = Lab::enter();
    let (mut area, frames) = (lab.huge_pages_at(lab.hold(1)), lab.hold(1));
    lab.device.zero(frames.clone(), 1).unwrap();
    let failure = Setting::new("/sys/module/mmshim/parameters/fail_trade_copy", "Y");
    assert_eq!(trade(&lab, placements(&area, frames.start)), [(Status::Poisoned, 0)]);
    drop(failure);
    area.check_all();

    let mut other = Area::empty(1);
    lab.place_all(&other, frames);
    other.check_zeroes(other.all());
}
