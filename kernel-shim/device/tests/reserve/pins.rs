//! Long-term pins, which migrate a page out of `ZONE_MOVABLE` with the mmap lock held.

use std::thread;

use hugepaged_mmshim::abi::{MAX_TRADES, PLACE_TRADE, Placement, Status};

use crate::rig::{NODE, gigabytes_of};
use crate::support::area::Area;
use crate::support::guest::wait_until;
use crate::support::lab::{Lab, lenient};
use crate::support::physical::{BLOCK, KPF_LRU, frame_flags, hold_in};
use crate::support::process::{Child, Process};
use crate::support::{REGION, sys};

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_pin_during_a_batch_of_trades_and_collapses_blocks_neither() {
    const ITEMS: usize = MAX_TRADES as usize;
    let lab = Lab::enter();
    let (movable, _) = *gigabytes_of(&lab, NODE).last().unwrap();
    let blocks = hold_in(&lab.device, movable, 1 + u16::try_from(ITEMS).unwrap());
    let child = Child::spawn(|_| {
        let (me, mut area) = (Process::current(), Area::empty(ITEMS));
        area.write(area.all());
        assert_eq!(lab.place_in(&me, lenient(area.start()), blocks.start, 0).0, Status::Done);
        let to = |region| Placement {
            item: lenient(area.region(region)),
            frame: blocks.start + (1 + region as u64) * BLOCK,
        };
        let (mut items, huge_page) = (Vec::from_iter((0..ITEMS).map(to)), area.start());
        thread::scope(|scope| {
            let pinner = scope.spawn(|| {
                while frame_flags(blocks.start) & KPF_LRU != 0 {}
                sys::pin_long_term(huge_page)
            });
            lab.device.place(me.pidfd(), &mut items, PLACE_TRADE).unwrap();
            assert!(pinner.join().unwrap());
        });
        assert!(items[1..].iter().all(|it| Status::from(it.item.status) == Status::Done));
        area.check(0..2 * REGION);
    });
    wait_until("the batch and the pin have ended", || child.has_exited());
    child.join();
}
