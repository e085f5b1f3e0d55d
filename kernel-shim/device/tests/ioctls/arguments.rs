//! Every ioctl refuses bad arguments, and accepts those of a newer program.

#![allow(unsafe_code)]

use std::mem::offset_of;

use hugepaged_mmshim::abi::{self, Item, Status};
use nix::errno::Errno::{E2BIG, EFAULT, EINVAL, ENOTTY};

use crate::support::area::{Area, READ_WRITE};
use crate::support::call::{
    BAD_POINTERS, Call, FLAGS, ITEM_SIZE, MAX_ITEMS, MAX_SIZE, NR_DONE, NR_ITEMS, SIZE, ioctl,
};
use crate::support::lab::{Lab, lenient, outcome, strict};
use crate::support::moves::{ANY_MEANS, pages_to};
use crate::support::physical::{GIGABYTE, frames_of};
use crate::support::{PAGE, REGION};

const END_OF_USER_SPACE: u64 = 1 << 56;
const FIRST_GIGABYTE_SIZE: u32 = 16;
const REGION_BYTES: u64 = (REGION * PAGE) as u64;

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn info_describes_version_one() {
    let lab = Lab::enter();
    let info = lab.device.info();
    let all = abi::CAP_SCAN | abi::CAP_PROMOTE | abi::CAP_DEMOTE | abi::CAP_FRAMES;
    let all = all | abi::CAP_GOVERN | abi::CAP_RESERVE | abi::CAP_GIGANTIC | abi::CAP_MOVE;
    let all = all | abi::CAP_TABLES | abi::CAP_TABLE_POOL | abi::CAP_GUESTS | abi::CAP_SCRUB;
    let all = all | abi::CAP_REPLICATE | abi::CAP_LAZY_FREE | abi::CAP_LIMIT_FAULTS;
    let all = all | abi::CAP_ALIGN_SHMEM | abi::CAP_LOOSE_BLOCKS | abi::CAP_ANCHOR;
    assert_eq!((info.abi_version, info.max_items, info.capabilities), (1, MAX_ITEMS, all));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn unknown_requests_are_refused() {
    let lab = Lab::enter();
    let with_a_size = abi::IOC_INFO | 32 << 16 | 3 << 30;
    for request in [abi::IOC_INFO | 0x7f, abi::IOC_INFO | 0xff, 0xBE00, with_a_size] {
        Call { request, ..Call::info() }.fails(&lab.raw, ENOTTY);
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn sizes_and_counts_are_bounded() {
    let (lab, area) = (Lab::enter(), Area::with(0..1));
    let check_size = |call: &Call, field| {
        let grew = (call.request, field) == (abi::IOC_FRAMES, ITEM_SIZE);
        let least = if grew { FIRST_GIGABYTE_SIZE } else { call.get(field) };
        for small in [0, 4, least - 1] {
            call.with(field, small).fails(&lab.raw, EINVAL);
        }
        for large in [MAX_SIZE + 1, 1 << 31, u32::MAX] {
            call.with(field, large).fails(&lab.raw, E2BIG);
        }
    };
    for call in Call::each(&lab.me, &area) {
        check_size(&call, SIZE);
    }
    for call in Call::each_with_an_array(&lab.me, &area) {
        check_size(&call, ITEM_SIZE);
        call.with(NR_ITEMS, 0u32).fails(&lab.raw, EINVAL);
        call.with(NR_ITEMS, MAX_ITEMS + 1).fails(&lab.raw, E2BIG);
        call.with(NR_ITEMS, u32::MAX).fails(&lab.raw, E2BIG);
        let mut most = call.with(NR_ITEMS, MAX_ITEMS);
        most.items = call.items.repeat(MAX_ITEMS as usize);
        most.succeeds(&lab.raw);
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_larger_argument_is_accepted_only_if_its_tail_is_zero() {
    let (lab, area) = (Lab::enter(), Area::with(0..1));
    for call in Call::each(&lab.me, &area) {
        let known = call.get::<u32>(SIZE);
        for size in [known + 1, known + 8, MAX_SIZE] {
            let larger = call.with(SIZE, size).succeeds(&lab.raw);
            assert!(larger.argument[known as usize..].iter().all(|&byte| byte == 0));
            for dirty in [known, size - 1] {
                let mut larger = call.with(SIZE, size);
                larger.back_claimed_sizes();
                larger.with(dirty as usize, 1u8).fails(&lab.raw, E2BIG);
            }
        }
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn nothing_is_written_past_the_stated_sizes() {
    let (lab, area) = (Lab::enter(), Area::with(0..1));
    for mut call in Call::each(&lab.me, &area) {
        call.argument.extend([0xAA; 64]);
        if !call.items.is_empty() {
            call.items.extend([0xAA; 64]);
        }
        let call = call.succeeds(&lab.raw);
        assert!(call.argument.ends_with(&[0xAA; 64]), "{}", call.describe());
        assert!(call.items.is_empty() || call.items.ends_with(&[0xAA; 64]), "{}", call.describe());
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn larger_output_items_get_zeroed_tails() {
    let (lab, mut area) = (Lab::enter(), Area::empty(2));
    area.write([0, REGION]);
    for call in [Call::scan(&lab.me, area.start(), area.end(), 2), Call::frames(2)] {
        let known = call.get::<u32>(ITEM_SIZE);
        for size in [known + 1, MAX_SIZE] {
            let mut larger = call.with(ITEM_SIZE, size);
            larger.items = vec![0xAA; 2 * size as usize];
            let larger = larger.succeeds(&lab.raw);
            assert_eq!(larger.get::<u32>(NR_DONE), 2);
            for item in larger.items.chunks(size as usize) {
                assert!(item[known as usize..].iter().all(|&byte| byte == 0));
            }
            if call.request == abi::IOC_SCAN {
                assert_eq!(larger.done::<abi::Region>(), lab.scan(&area, 0));
            }
        }
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn larger_input_items_are_accepted_only_if_their_tails_are_zero() {
    let (lab, mut area) = (Lab::enter(), Area::empty(2));
    area.write(area.all());
    for (request, huge_before) in [(abi::IOC_PROMOTE, 0), (abi::IOC_DEMOTE, 2)] {
        let padding = Item::default();
        let items = [strict(area.region(0)), padding, strict(area.region(1)), padding];
        let call =
            Call::batch(request, &lab.me, &items).with(ITEM_SIZE, 32u32).with(NR_ITEMS, 2u32);
        let mut dirty = call.clone();
        dirty.items[63] = 1;
        dirty.fails(&lab.raw, E2BIG);
        assert_eq!(lab.me.huge_regions(&area), huge_before);

        let done = call.succeeds(&lab.raw).done::<Item>();
        assert_eq!(done.iter().map(outcome).collect::<Vec<_>>(), [(Status::Done, 0); 2]);
        assert_eq!(lab.me.huge_regions(&area), 2 - huge_before);
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn unknown_flags_and_reserved_fields_are_refused() {
    let (lab, area) = (Lab::enter(), Area::with(0..1));
    let fault_flags = abi::GOVERN_FAULT_HUGE | abi::GOVERN_FAULT_BASE | abi::GOVERN_FAULT_GIGANTIC;
    for call in Call::each(&lab.me, &area) {
        let known = match call.request {
            abi::IOC_SCAN => abi::SCAN_ACCESSED | abi::SCAN_CLEAR | abi::SCAN_ZEROES,
            abi::IOC_PROMOTE => abi::PROMOTE_NO_RECLAIM,
            abi::IOC_PLACE => abi::PROMOTE_NO_RECLAIM | abi::PLACE_CLAIM | abi::PLACE_TRADE,
            abi::IOC_MIGRATE_TABLES => abi::MIGRATE_TO_POOL,
            abi::IOC_RESIZE_POOL => abi::POOL_GROUPS,
            abi::IOC_MOVE => ANY_MEANS | abi::MOVE_PAGE_CACHE,
            abi::IOC_EVACUATE => abi::EVACUATE_DROP_CLEAN | abi::EVACUATE_TRADE,
            abi::IOC_GOVERN => {
                abi::GOVERN_NO_KHUGEPAGED
                    | abi::GOVERN_POOL_TABLES
                    | abi::GOVERN_LIMIT_FAULTS
                    | abi::GOVERN_ALIGN_SHMEM
                    | fault_flags
            }
            _ => 0,
        };
        for flag in (0..32).map(|bit| 1u32 << bit).filter(|flag| flag & known == 0) {
            call.with(FLAGS, flag).fails(&lab.raw, EINVAL);
        }
    }
    let govern = Call::govern(&lab.me);
    for absent in [0, abi::GOVERN_FAULT_HUGE, abi::GOVERN_FAULT_BASE, abi::GOVERN_FAULT_GIGANTIC] {
        govern.with(FLAGS, fault_flags & !absent).fails(&lab.raw, EINVAL);
    }
    let evacuate = Call::evacuate(0..512, 0);
    evacuate.with(offset_of!(abi::Evacuate, reserved), 1u32).fails(&lab.raw, EINVAL);
    Call::reserve(0, 0).with(offset_of!(abi::Reserve, reserved), 1u32).fails(&lab.raw, EINVAL);
    govern.with(offset_of!(abi::Govern, blocks), 1u32).fails(&lab.raw, EINVAL);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_scan_needs_an_aligned_range_of_user_space() {
    let (lab, area) = (Lab::enter(), Area::with(0..1));
    let (start, end) = (area.start(), area.end());
    let top = 0u64.wrapping_sub(REGION_BYTES);
    for (start, end) in [
        (start + 1, end),
        (start + 4096, end),
        (start, end - 4096),
        (end, start),
        (start, END_OF_USER_SPACE + REGION_BYTES),
        (start, top),
        (top, top),
    ] {
        Call::scan(&lab.me, start, end, 1).fails(&lab.raw, EINVAL);
    }
    for (start, end) in [(start, start), (1 << 55, END_OF_USER_SPACE)] {
        let scan: abi::Scan = Call::scan(&lab.me, start, end, 1).succeeds(&lab.raw).get(0);
        assert_eq!((scan.nr_done, scan.next), (0, end));
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn one_bad_item_stops_a_batch_before_it_starts() {
    let lab = Lab::enter();
    let (base, huge) = (Area::full(), Area::full().collapsed());
    for (request, area, limit) in [(abi::IOC_PROMOTE, &base, 512), (abi::IOC_DEMOTE, &huge, 0)] {
        let good = strict(area.start());
        for bad in [
            strict(area.start() + 1),
            strict(area.start() + 4096),
            strict(END_OF_USER_SPACE),
            strict(0xffff_8880_0000_0000),
            strict(0u64.wrapping_sub(REGION_BYTES)),
            Item { max_holes: limit + 1, ..good },
            Item { max_shared: limit + 1, ..good },
        ] {
            let mut items = vec![good; MAX_ITEMS as usize - 1];
            items.push(bad);
            Call::batch(request, &lab.me, &items).fails(&lab.raw, EINVAL);
        }
    }
    assert_eq!((lab.me.huge_regions(&base), lab.me.huge_regions(&huge)), (0, 1));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn the_bindings_split_a_batch_that_is_too_long() {
    let (lab, area) = (Lab::enter(), Area::full());
    let mut items = vec![lenient(0); 2 * MAX_ITEMS as usize];
    items.push(strict(area.start()));
    lab.device.promote(lab.me.pidfd(), &mut items, 0).unwrap();
    assert_eq!(outcome(&items.pop().unwrap()), (Status::Done, 0));
    assert!(items.iter().all(|item| outcome(item) == (Status::Unmapped, 0)));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn frames_start_inside_physical_memory() {
    let lab = Lab::enter();
    let count = u32::try_from(lab.device.info().nr_gigabytes).unwrap();
    let from = |first: u32| Call::frames(8).with(offset_of!(abi::Frames, first), first);
    from(count).fails(&lab.raw, EINVAL);
    from(u32::MAX).fails(&lab.raw, EINVAL);
    assert_eq!(from(count - 1).succeeds(&lab.raw).get::<u32>(NR_DONE), 1);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_bad_pointer_to_the_argument_faults() {
    let (lab, area) = (Lab::enter(), Area::with(0..1));
    for mut call in Call::each(&lab.me, &area) {
        call.back_claimed_sizes();
        let faults_at = |address| {
            // SAFETY: all that is writable there is `scratch`, and the array is the call's.
            let result = unsafe { ioctl(&lab.raw, call.request, address) };
            assert_eq!(result, Err(EFAULT), "at {address:#x}: {}", call.describe());
        };
        BAD_POINTERS.into_iter().for_each(faults_at);

        let mut scratch = Area::empty(1);
        scratch.bytes(REGION - 1)[PAGE - 8..].copy_from_slice(&call.argument[..8]);
        faults_at(scratch.end() - 8);

        let has_output = call.request != abi::IOC_GOVERN;
        if has_output {
            scratch.bytes(0)[..call.argument.len()].copy_from_slice(&call.argument);
            scratch.protect(0..1, libc::PROT_READ);
            faults_at(scratch.start());
        }
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_bad_pointer_to_the_items_faults() {
    let (lab, area) = (Lab::enter(), Area::with(0..1));
    let mut read_only = Area::empty(1);
    for call in Call::each_with_an_array(&lab.me, &area) {
        read_only.protect(0..REGION, READ_WRITE);
        read_only.bytes(0)[..call.items.len()].copy_from_slice(&call.items);
        read_only.protect(0..REGION, libc::PROT_READ);
        for pointer in BAD_POINTERS.into_iter().chain([read_only.start(), read_only.end() - 8]) {
            Call { bad_items_pointer: Some(pointer), ..call.clone() }.fails(&lab.raw, EFAULT);
        }
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_gigabytes_counts_may_end_early() {
    let lab = Lab::enter();
    let mut call = Call::frames(2).with(ITEM_SIZE, FIRST_GIGABYTE_SIZE);
    call.items.fill(0xAA);
    let call = call.succeeds(&lab.raw);
    assert!(call.items[32..].iter().all(|&byte| byte == 0xAA));
    let totals = call.done::<[u32; 4]>().into_iter().map(|it| it[0] + it[1] + it[2]);
    let whole = lab.device.gigabytes().unwrap();
    assert!(totals.eq(whole[..2].iter().map(|it| it.free + it.movable + it.unmovable)));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn frames_are_whole_blocks_of_one_gigabyte() {
    let lab = Lab::enter();
    let top = lab.device.info().nr_gigabytes * GIGABYTE;
    for (start, end) in [
        (0, 0),
        (1024, 512),
        (1, 512),
        (0, 513),
        (GIGABYTE - 512, GIGABYTE + 512),
        (top, top + 512),
        (1 << 63, (1 << 63) + 512),
        (0u64.wrapping_sub(512), 0),
    ] {
        Call::each_on_frames(start..end).into_iter().for_each(|call| call.fails(&lab.raw, EINVAL));
    }
    let item = lenient(0);
    Call::place(&lab.me, &[abi::Placement { item, frame: 1 }]).fails(&lab.raw, EINVAL);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn steps_nodes_and_targets_are_bounded() {
    let lab = Lab::enter();
    for request in [abi::IOC_ZERO, abi::IOC_RELEASE] {
        Call::blocks(request, 0..512, 513).fails(&lab.raw, EINVAL);
    }
    Call::reserve(0, 513).fails(&lab.raw, EINVAL);
    for node in [-1, 63, i32::MAX, i32::MIN] {
        Call::reserve(1, 0).with(offset_of!(abi::Reserve, node), node).fails(&lab.raw, EINVAL);
    }

    let targets = |address: u64, count: u32| {
        let call = Call::evacuate(0..512, 0).with(offset_of!(abi::Evacuate, targets), address);
        call.with(offset_of!(abi::Evacuate, nr_targets), count)
    };
    let list = [0, u32::try_from(lab.device.info().nr_gigabytes).unwrap()];
    let address = list.as_ptr().expose_provenance() as u64;
    targets(address, 1).succeeds(&lab.raw);
    targets(address, 2).fails(&lab.raw, EINVAL);
    targets(address, MAX_ITEMS + 1).fails(&lab.raw, E2BIG);
    BAD_POINTERS.into_iter().for_each(|pointer| targets(pointer, 1).fails(&lab.raw, EFAULT));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_move_stays_within_one_region_and_one_block_and_runs_take_whole_pages() {
    let (lab, area) = (Lab::enter(), Area::with(0..1));
    let (good, before) = (pages_to(&area, 0, 1, lab.hold(1).start), frames_of(&lab.me, &area));
    for bad in [
        pages_to(&area, 0, 0, 0),
        pages_to(&area, 0, 513, 0),
        pages_to(&area, 511, 2, 0),
        pages_to(&area, 0, 2, 511),
        pages_to(&area, 0, 2, u64::MAX),
        abi::Move { addr: good.addr + 1, ..good },
        abi::Move { addr: END_OF_USER_SPACE, ..good },
        abi::Move { reserved: [0, 0, 0, 1], ..good },
    ] {
        Call::moves(&lab.me, &[good, bad]).fails(&lab.raw, EINVAL);
    }
    assert_eq!(frames_of(&lab.me, &area), before);
}
