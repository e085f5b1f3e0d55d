//! The host's half of a trade, against a guest that may ask for anything.

use hugepaged_mmshim::abi::{GUEST_REPLICATED, HC_TRADE, MAX_TRADES};

use crate::host::Host;
use crate::support::area::Area;
use crate::support::physical::{BLOCK, try_frame};
use crate::support::process::Child;
use crate::support::sys::stay_on_cpu;
use crate::support::{PAGE, REGION, sys};
use crate::vm::{MEMORY_AT, SCRATCH_AT};

/// The first `HUGE` regions have huge pages, and the others nothing.
const HUGE: usize = 8;
const REGIONS: usize = 12;
const INVALID: u32 = (-libc::EINVAL).cast_unsigned();

fn host(credit: u32) -> Host {
    let host = Host::new(|| {
        let mut memory = Area::empty(REGIONS);
        memory.advise(memory.all(), libc::MADV_HUGEPAGE);
        memory.write(0..HUGE * REGION);
        memory
    });
    assert_eq!(host.lab.me.huge_regions(&host.memory), HUGE);
    host.visit(None, Some(credit));
    host
}

fn block(region: usize) -> u64 {
    MEMORY_AT / PAGE as u64 + region as u64 * BLOCK
}

impl Host {
    fn trade_frames(&mut self, pairs: &[[u64; 2]]) -> u32 {
        let list = bytemuck::cast_slice(pairs);
        self.code.bytes(1)[..list.len()].copy_from_slice(list);
        self.cpus[0].hypercall(HC_TRADE, [SCRATCH_AT, pairs.len() as u64])
    }

    fn trade(&mut self, pairs: &[[usize; 2]]) -> u32 {
        self.trade_frames(&Vec::from_iter(pairs.iter().map(|pair| pair.map(block))))
    }

    fn frames(&self) -> Vec<Option<u64>> {
        (0..REGIONS).map(|region| try_frame(&self.lab.me, self.memory.region(region))).collect()
    }

    /// Traded, refused, throttled and malformed.
    fn outcomes(&self) -> [u64; 4] {
        let guest = self.visit(None, None).0;
        [guest.traded, guest.refused, guest.throttled, guest.malformed]
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn blocks_swap_their_frames_with_each_other_and_with_holes() {
    let mut host = host(100);
    let (mut expected, pairs) = (host.frames(), [[0, 1], [2, 10], [1, 3]]);
    assert_eq!(host.trade(&pairs), 0b111);
    pairs.iter().for_each(|&[from, to]| expected.swap(from, to));
    assert_eq!((host.frames(), host.outcomes()), (expected, [3, 0, 0, 0]));

    // Migration finds a page by its index, and splitting takes its deposit.
    host.lab.place_all(&host.memory, host.lab.hold(1));
    assert_eq!(host.trade(&[[1, 3], [10, 2], [0, 1]]), 0b111);
    (0..HUGE).for_each(|region| assert_eq!(host.lab.demote(host.memory.region(region)).1, 0));
    assert_eq!(host.lab.me.huge_regions(&host.memory), 0);
    host.memory.check(0..HUGE * REGION);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn every_replica_sees_a_trade() {
    let mut host = host(1);
    host.visit(Some(GUEST_REPLICATED), None);
    let count_in_first = |host: &Host| {
        for node in 0..2 {
            stay_on_cpu(node);
            host.cpus[node].count(0..1);
        }
    };
    count_in_first(&host);
    let [first, second] = [0, 1].map(|region| host.count_in(region));
    assert_eq!(host.trade(&[[0, 1]]), 1);
    count_in_first(&host);
    assert_eq!([host.count_in(0), host.count_in(1)], [second.wrapping_add(2), first]);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn pinned_small_and_empty_blocks_are_refused_and_the_rest_of_the_batch_is_not() {
    let mut host = host(100);
    let _pin = sys::pin(&host.memory, 7);
    host.lab.demote(host.memory.region(1));
    let mut expected = host.frames();
    assert_eq!(
        host.trade(&[[0, 4], [4, 0], [2, 3], [1, 4], [4, 1], [10, 4], [3, 2], [5, 6]]),
        0xc4
    );
    expected.swap(5, 6);
    assert_eq!((host.frames(), host.outcomes()), (expected, [3, 5, 0, 0]));
    host.memory.check(0..5 * REGION);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn nothing_is_traded_under_dirty_logging_or_while_another_process_maps_it() {
    let mut host = host(100);
    let before = host.frames();
    host.machine.log_writes(true);
    assert_eq!(host.trade(&[[0, 1], [2, 10]]), 0);
    host.machine.log_writes(false);

    let sharer = Child::idle();
    assert_eq!(host.trade(&[[0, 1], [2, 10]]), 0);
    assert_eq!((host.frames(), host.outcomes()), (before, [0, 4, 0, 0]));
    drop(sharer);
    host.memory.check(0..HUGE * REGION);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_guest_cannot_change_read_only_memory_by_a_trade() {
    let mut host = host(100);
    let before = host.frames();
    host.machine.make_read_only();
    assert_eq!(host.trade(&[[0, 1], [2, 10]]), 0);
    assert_eq!((host.frames(), host.outcomes()), (before, [0, 2, 0, 0]));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn malformed_and_out_of_range_requests_are_refused_and_counted() {
    let mut host = host(100);
    let (before, good) = (host.frames(), block(0));
    let bad = [good, good + 1, 0, block(REGIONS), good - BLOCK, 1 << 40, u64::MAX - 511, u64::MAX];
    assert_eq!(host.trade_frames(&bad.map(|frame| [good, frame])), 0);
    assert_eq!(host.trade_frames(&bad.map(|frame| [frame, good])), 0);
    assert_eq!(host.outcomes(), [0, 0, 0, 16]);

    let (too_many, past_the_slot) = (u64::from(MAX_TRADES) + 1, 2 * PAGE as u64 - 8);
    for call in [[SCRATCH_AT, 0], [SCRATCH_AT, too_many], [past_the_slot, 1], [1 << 29, 1]] {
        assert_eq!(host.cpus[0].hypercall(HC_TRADE, call), INVALID);
    }
    assert_eq!((host.frames(), host.outcomes()), (before, [0, 0, 0, 20]));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_flood_gets_its_credit_and_no_more() {
    let mut host = host(0);
    let (before, flood) = (host.frames(), [[0, 1]; MAX_TRADES as usize]);
    assert_eq!(host.trade(&flood), 0);
    host.visit(None, Some(4));
    assert_eq!([host.trade(&flood), host.trade(&flood)], [0b1111, 0]);
    assert_eq!((host.frames(), host.outcomes()), (before, [4, 0, 92, 0]));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_machine_without_a_manager_has_no_such_hypercall() {
    let host = Host::new(|| Area::empty(1));
    let unknown = host.cpus[0].hypercall(HC_TRADE + 1, [SCRATCH_AT, 1]);
    assert_eq!(host.cpus[0].hypercall(HC_TRADE, [SCRATCH_AT, 1]), unknown);
    assert_eq!(host.outcomes(), [0; 4]);
}
