//! For each primitive: a random valid call, and what must hold of its answer.

use std::mem::offset_of;
use std::ops::Range;

use fastrand::Rng;
use hugepaged_mmshim::abi::{self, Item, Status};

use super::victim::REGIONS;
use crate::support::call::{Call, FLAGS, NR_DONE, NR_ITEMS};
use crate::support::guest::nodes;
use crate::support::lab::{lenient, outcome, strict};
use crate::support::physical::{self, BLOCK, GIGABYTE};
use crate::support::process::Process;
use crate::support::{PAGE, REGION};

pub struct Primitive {
    pub name: &'static str,
    pub weight: usize,
    /// A run with fewer has proved too little.
    pub least_successes: usize,
    /// Takes the start of the victim's area.
    pub call: fn(&mut Rng, &Process, u64) -> Call,
    /// Checks an answer, and counts the successes in it.
    pub judge: fn(&Call) -> usize,
}

pub const PRIMITIVES: [Primitive; 17] = [
    Primitive { name: "scan", weight: 10, least_successes: 100, call: scan, judge: judge_scan },
    Primitive {
        name: "promote",
        weight: 15,
        least_successes: 100,
        call: promote,
        judge: judge_batch,
    },
    Primitive {
        name: "demote",
        weight: 20,
        least_successes: 100,
        call: demote,
        judge: judge_batch,
    },
    Primitive { name: "census", weight: 4, least_successes: 50, call: census, judge: judge_census },
    Primitive {
        name: "migrate_tables",
        weight: 8,
        least_successes: 50,
        call: migrate_tables,
        judge: judge_migrations,
    },
    Primitive {
        name: "replicate",
        weight: 4,
        least_successes: 10,
        call: replicate,
        judge: judge_replicas,
    },
    Primitive { name: "frames", weight: 1, least_successes: 3, call: frames, judge: judge_frames },
    Primitive { name: "govern", weight: 4, least_successes: 10, call: govern, judge: |_| 1 },
    Primitive {
        name: "evacuate",
        weight: 8,
        least_successes: 10,
        call: evacuate,
        judge: judge_evacuate,
    },
    Primitive { name: "zero", weight: 2, least_successes: 5, call: zero, judge: judge_blocks },
    Primitive {
        name: "release",
        weight: 1,
        least_successes: 3,
        call: release,
        judge: judge_blocks,
    },
    Primitive {
        name: "reserve",
        weight: 3,
        least_successes: 10,
        call: reserve,
        judge: judge_reserve,
    },
    Primitive { name: "place", weight: 10, least_successes: 10, call: place, judge: judge_batch },
    Primitive { name: "move", weight: 10, least_successes: 20, call: moves, judge: judge_moves },
    Primitive { name: "claim", weight: 5, least_successes: 10, call: claim, judge: judge_batch },
    // No victim has a whole gigabyte, so these can only be refused.
    Primitive { name: "attach", weight: 1, least_successes: 3, call: attach, judge: judge_refusal },
    Primitive { name: "detach", weight: 1, least_successes: 3, call: detach, judge: judge_refusal },
];

/// Now and then just past the area.
fn region(rng: &mut Rng, start: u64) -> u64 {
    start + (rng.usize(..=REGIONS) * REGION * PAGE) as u64
}

fn scan(rng: &mut Rng, process: &Process, start: u64) -> Call {
    let (start, end) = if rng.u8(..8) == 0 { (0, 1 << 56) } else { (start, region(rng, start)) };
    Call::scan(process, start, end, rng.usize(1..8)).with(FLAGS, rng.u32(..8))
}

fn promote(rng: &mut Rng, process: &Process, start: u64) -> Call {
    let item = |rng: &mut Rng| {
        let item = lenient(region(rng, start));
        let limited = Item { max_holes: rng.u16(..=512), max_shared: rng.u16(..=512), ..item };
        if rng.bool() { item } else { limited }
    };
    let items: Vec<_> = (0..rng.u8(1..4)).map(|_| item(rng)).collect();
    Call::batch(abi::IOC_PROMOTE, process, &items).with(FLAGS, rng.u32(..2))
}

fn demote(rng: &mut Rng, process: &Process, start: u64) -> Call {
    let items: Vec<_> = (0..rng.u8(1..4)).map(|_| strict(region(rng, start))).collect();
    Call::batch(abi::IOC_DEMOTE, process, &items)
}

fn census(rng: &mut Rng, process: &Process, start: u64) -> Call {
    let (start, end) = if rng.bool() { (0, 1 << 56) } else { (start, region(rng, start)) };
    Call::census(process, start, end, rng.usize(1..32))
}

/// Nothing moves unless the guest has several nodes.
fn migrate_tables(rng: &mut Rng, process: &Process, start: u64) -> Call {
    let nodes = nodes();
    let item = |rng: &mut Rng| {
        let level = rng.u8(..=abi::LEVEL_PGD);
        let shift = [30, 21, 30, 39, 48, 57][usize::from(level)];
        let (addr, node) = (region(rng, start) >> shift << shift, *rng.choice(&nodes).unwrap());
        abi::Migration { addr, level, node, ..Default::default() }
    };
    let items: Vec<_> = (0..rng.u8(1..8)).map(|_| item(rng)).collect();
    Call::migrate_tables(process, &items)
}

fn frames(rng: &mut Rng, _: &Process, _: u64) -> Call {
    Call::frames(rng.usize(1..3))
}

fn govern(rng: &mut Rng, process: &Process, _: u64) -> Call {
    let faults = [0, abi::GOVERN_FAULT_HUGE, abi::GOVERN_FAULT_BASE, abi::GOVERN_FAULT_GIGANTIC];
    let faults = rng.choice(faults).unwrap();
    let khugepaged = rng.choice([0, abi::GOVERN_NO_KHUGEPAGED]).unwrap();
    let limit = rng.choice([0, abi::GOVERN_LIMIT_FAULTS]).unwrap();
    let blocks = if limit == 0 { 0 } else { rng.u32(..64) };
    Call::govern(process)
        .with(FLAGS, faults | khugepaged | limit)
        .with(std::mem::offset_of!(abi::Govern, blocks), blocks)
}

/// Few enough blocks that the calls meet there, and far from where the kernel allocates.
const ARENA: Range<u64> = GIGABYTE * 3 / 4..GIGABYTE * 3 / 4 + 24 * BLOCK;

fn block_of_arena(rng: &mut Rng) -> u64 {
    rng.u64(ARENA) / BLOCK * BLOCK
}

/// Blocks of the arena, or the one under a page of the victim.
fn evacuate(rng: &mut Rng, process: &Process, start: u64) -> Call {
    if rng.u8(..3) == 0 {
        return Call::evacuate(ARENA, 0);
    }
    let first = block_of_arena(rng);
    let frames = match physical::try_frame(process, region(rng, start)) {
        Some(frame) if rng.u8(..4) > 0 => physical::block_around(frame),
        _ => first..first + rng.u64(1..8) * BLOCK,
    };
    Call::evacuate(frames, rng.u32(..4) * 300).with(FLAGS, rng.u32(..2))
}

fn zero(rng: &mut Rng, _: &Process, _: u64) -> Call {
    Call::blocks(abi::IOC_ZERO, ARENA, rng.u32(..4))
}

fn release(rng: &mut Rng, _: &Process, _: u64) -> Call {
    Call::blocks(abi::IOC_RELEASE, ARENA, rng.u32(..3))
}

fn reserve(rng: &mut Rng, _: &Process, _: u64) -> Call {
    Call::reserve(rng.u32(..8), rng.u32(..4))
}

fn place(rng: &mut Rng, process: &Process, start: u64) -> Call {
    let item = |rng: &mut Rng| abi::Placement {
        item: lenient(region(rng, start)),
        frame: block_of_arena(rng),
    };
    let items: Vec<_> = (0..rng.u8(1..4)).map(|_| item(rng)).collect();
    Call::place(process, &items).with(FLAGS, rng.u32(..2))
}

/// A block of the arena, or the one under a page of the victim.
fn any_block(rng: &mut Rng, process: &Process, addr: u64) -> u64 {
    match physical::try_frame(process, addr) {
        Some(frame) if rng.bool() => physical::block_around(frame).start,
        _ => block_of_arena(rng),
    }
}

fn moves(rng: &mut Rng, process: &Process, start: u64) -> Call {
    let (addr, other) = (region(rng, start), region(rng, start));
    let nr_pages = if rng.bool() { 512 } else { rng.u16(1..64) };
    let [page, frame] = [(); 2].map(|()| rng.u64(..=BLOCK - u64::from(nr_pages)));
    let item = abi::Move {
        addr: addr + page * PAGE as u64,
        frame: any_block(rng, process, other) + frame,
        nr_pages,
        ..Default::default()
    };
    Call::moves(process, &[item]).with(FLAGS, rng.u32(..8))
}

fn claim(rng: &mut Rng, process: &Process, start: u64) -> Call {
    let item = lenient(region(rng, start));
    let placement = abi::Placement { item, frame: any_block(rng, process, item.addr) };
    Call::place(process, &[placement]).with(FLAGS, abi::PLACE_CLAIM | rng.u32(..2))
}

fn attach(_: &mut Rng, process: &Process, start: u64) -> Call {
    Call::batch(abi::IOC_ATTACH, process, &[strict(start >> 30 << 30)])
}

fn detach(rng: &mut Rng, process: &Process, start: u64) -> Call {
    Call { request: abi::IOC_DETACH, ..attach(rng, process, start) }
}

fn judge_evacuate(call: &Call) -> usize {
    let it = call.get::<abi::Evacuate>(0);
    let statuses =
        [Status::Done, Status::Unmovable, Status::Pinned, Status::Busy, Status::NoMemory];
    assert!(statuses.contains(&it.status.into()), "{it:?}");
    assert!(u64::from(it.held) * BLOCK <= it.end - it.start, "{it:?}");
    assert!(it.copied < it.max_copied + 512 && (it.max_copied > 0 || it.copied == 0), "{it:?}");
    assert!(it.dropped == 0 || it.flags == abi::EVACUATE_DROP_CLEAN, "{it:?}");
    (it.copied > 0).into()
}

fn judge_blocks(call: &Call) -> usize {
    let it = call.get::<abi::Blocks>(0);
    assert!(it.zeroed <= it.held && u64::from(it.held) * BLOCK <= it.end - it.start, "{it:?}");
    (it.held > 0).into()
}

fn judge_reserve(call: &Call) -> usize {
    let it = call.get::<abi::Reserve>(0);
    // Each of the two victims may be faulting on one more.
    assert!(it.zeroed <= it.held && it.held <= it.blocks + 2, "{it:?}");
    (it.held > 0).into()
}

fn judge_moves(call: &Call) -> usize {
    let it = call.done::<abi::Move>()[0];
    let refused = it.pinned + it.unmovable + it.busy + it.shared + it.occupied;
    assert!(it.in_place + it.moved + it.exchanged + refused <= it.nr_pages, "{it:?}");
    assert!(refused == 0 || Status::from(it.status) != Status::Done, "{it:?}");
    let asked = |flag| u16::from(call.get::<u32>(FLAGS) & flag != 0);
    assert!(it.displaced <= it.exchanged * asked(abi::MOVE_EXCHANGE_OWN), "{it:?}");
    assert!(it.exchanged - it.displaced <= 512 * asked(abi::MOVE_EXCHANGE), "{it:?}");
    assert!(it.evicted == 0 || asked(abi::MOVE_EVICT) == 1, "{it:?}");
    (it.moved + it.exchanged > 0).into()
}

fn judge_refusal(call: &Call) -> usize {
    assert_eq!(judge_batch(call), 0);
    1
}

fn judge_scan(call: &Call) -> usize {
    let (scan, regions) = (call.get::<abi::Scan>(0), call.done::<abi::Region>());
    assert!(scan.nr_done <= scan.nr_items && scan.next <= scan.end, "{scan:?}");
    assert!(regions.is_sorted_by(|a, b| a.addr < b.addr), "{regions:?}");
    for region in &regions {
        assert!((scan.start..scan.next).contains(&region.addr), "{region:?} in {scan:?}");
        assert!((1..=512).contains(&(region.present + region.swapped)), "{region:?}");
        assert!(
            region.accessed.max(region.shared).max(region.zero) <= region.present,
            "{region:?}"
        );
        assert!(matches!((region.page_shift, region.present), (12, _) | (21, 512)), "{region:?}");
    }
    regions.len()
}

fn judge_batch(call: &Call) -> usize {
    assert_eq!(call.get::<u32>(NR_DONE), call.get::<u32>(NR_ITEMS));
    let items = call.done::<Item>();
    for item in &items {
        let most_pages = match Status::from_repr(item.status.into()) {
            None | Some(Status::Poisoned) => panic!("{item:?}"),
            Some(Status::Done) if call.request != abi::IOC_DEMOTE => item.max_holes,
            Some(Status::Done) => 512,
            _ => 0,
        };
        assert!(item.pages <= most_pages, "{item:?}");
    }
    items.iter().filter(|item| outcome(item).0 == Status::Done).count()
}

fn judge_census(call: &Call) -> usize {
    let (census, tables) = (call.get::<abi::Tables>(0), call.done::<abi::Table>());
    assert!(census.nr_done <= census.nr_items, "{census:?}");
    assert!((census.start..=census.end).contains(&census.next), "{census:?}");
    for table in &tables {
        let most = if table.level == abi::LEVEL_DEPOSIT { 512 } else { 1 };
        assert!((1..=most).contains(&table.count) && table.children <= 512, "{table:?}");
        assert!(table.level <= abi::LEVEL_PGD && table.addr < census.end, "{table:?}");
    }
    tables.len()
}

fn judge_migrations(call: &Call) -> usize {
    assert_eq!(call.get::<u32>(NR_DONE), call.get::<u32>(NR_ITEMS));
    let items = call.done::<abi::Migration>();
    for item in &items {
        let moved = match (item.status.into(), item.level) {
            (Status::Done, abi::LEVEL_DEPOSIT) => 1..=512,
            (Status::Busy, abi::LEVEL_DEPOSIT) => 0..=512,
            (Status::Done, ..=abi::LEVEL_PUD) => 1..=1,
            (Status::AlreadyThere | Status::Unmapped, _) => 0..=0,
            (Status::Unmovable, abi::LEVEL_P4D..) => 0..=0,
            _ => panic!("{item:?}"),
        };
        assert!(moved.contains(&item.moved), "{item:?}");
    }
    let success = if nodes().len() > 1 { Status::Done } else { Status::AlreadyThere };
    items.iter().filter(|item| Status::from(item.status) == success).count()
}

fn judge_frames(call: &Call) -> usize {
    let gigabytes = call.done::<abi::Gigabyte>();
    assert!(
        gigabytes.iter().all(|g| g.free + g.movable + g.unmovable + g.held <= 1 << 18),
        "{gigabytes:?}"
    );
    gigabytes.len()
}

fn replicate(rng: &mut Rng, process: &Process, _: u64) -> Call {
    static GROUPS: [u8; 3] = [abi::NO_GROUP, 0, 0];
    let (start, fill) = (abi::REPLICATE_START, abi::REPLICATE_FILL);
    let flags = rng.choice([0, start, start, start | fill, fill, abi::REPLICATE_STOP]).unwrap();
    Call::replicate(process)
        .with(FLAGS, flags)
        .with(offset_of!(abi::Replicate, cpus), GROUPS[rng.usize(..2)..].as_ptr() as u64)
        .with(offset_of!(abi::Replicate, nr_cpus), 2u32)
        .with(offset_of!(abi::Replicate, max_tables), rng.u32(..40))
}

fn judge_replicas(call: &Call) -> usize {
    let replicas = call.done::<abi::Replica>();
    assert!(call.get::<u32>(FLAGS) != abi::REPLICATE_STOP || replicas.is_empty());
    assert!(replicas.iter().all(|it| it.tables >= 2), "{replicas:?}");
    replicas.len()
}
