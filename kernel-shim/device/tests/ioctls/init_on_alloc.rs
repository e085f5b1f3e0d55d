//! Under `init_on_alloc`, as on Debian's kernels, a block counts as zeroed when it arrives.

use hugepaged_mmshim::abi::GOVERN_FAULT_HUGE;

use crate::reserve::soil_free_blocks;
use crate::support::REGION;
use crate::support::area::Area;
use crate::support::guest::vmstat;
use crate::support::lab::Lab;

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_fixed_block_arrives_zeroed() {
    let (lab, mut area) = (Lab::enter(), Area::empty(6));
    let frames = lab.hold_soiled(6);
    assert_eq!(lab.stock(&frames), (6, 6));
    lab.place_all(&area, frames);
    area.check_zeroes(area.all());
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_loose_block_arrives_zeroed_and_serves_a_fault() {
    let (lab, mut area) = (Lab::enter(), Area::empty(8));
    soil_free_blocks(16);
    assert_eq!(lab.device.reserve(0, 8, 0).unwrap().zeroed, 8);
    let served = vmstat("thp_reserve_zeroed_alloc");
    lab.device.govern(lab.me.pidfd(), GOVERN_FAULT_HUGE).unwrap();
    (0..8).for_each(|region| area.write_zeroes(region * REGION..region * REGION + 1));
    lab.device.govern(lab.me.pidfd(), 0).unwrap();
    assert_eq!(vmstat("thp_reserve_zeroed_alloc"), served + 8);
    area.check_zeroes(area.all());
}
