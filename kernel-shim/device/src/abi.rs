//! The mirror of `mmshim.h`, which says what each field means.

use bytemuck::{Pod, Zeroable};

pub const ABI_VERSION: u32 = 1;

pub const CAP_SCAN: u64 = 1 << 0;
pub const CAP_PROMOTE: u64 = 1 << 1;
pub const CAP_DEMOTE: u64 = 1 << 2;
pub const CAP_FRAMES: u64 = 1 << 3;
pub const CAP_GOVERN: u64 = 1 << 4;
pub const CAP_RESERVE: u64 = 1 << 5;
pub const CAP_GIGANTIC: u64 = 1 << 6;
pub const CAP_MOVE: u64 = 1 << 7;
pub const CAP_TABLES: u64 = 1 << 8;
pub const CAP_TABLE_POOL: u64 = 1 << 9;
pub const CAP_GUESTS: u64 = 1 << 10;
pub const CAP_SCRUB: u64 = 1 << 11;
pub const CAP_REPLICATE: u64 = 1 << 12;
pub const CAP_LAZY_FREE: u64 = 1 << 13;
pub const CAP_LIMIT_FAULTS: u64 = 1 << 14;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Info {
    pub size: u32,
    pub flags: u32,
    pub abi_version: u32,
    pub max_items: u32,
    pub capabilities: u64,
    pub nr_gigabytes: u64,
}

pub const SCAN_ACCESSED: u32 = 1 << 0;
pub const SCAN_CLEAR: u32 = 1 << 1;
pub const SCAN_ZEROES: u32 = 1 << 2;

pub const REGION_KSM: u16 = 1 << 0;
pub const REGION_NOHUGEPAGE: u16 = 1 << 1;
pub const REGION_GROWSDOWN: u16 = 1 << 2;
pub const REGION_USERFAULTFD: u16 = 1 << 3;
pub const REGION_READ_ONLY: u16 = 1 << 4;
pub const REGION_LOCKED: u16 = 1 << 5;
pub const REGION_EXECUTABLE: u16 = 1 << 6;
pub const REGION_HEAD: u16 = 1 << 7;
pub const REGION_GIGANTIC: u16 = 1 << 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Region {
    pub addr: u64,
    pub present: u16,
    pub accessed: u16,
    pub edges: u16,
    pub shared: u16,
    pub swapped: u16,
    pub zero: u16,
    pub flags: u16,
    pub node: i16,
    pub page_shift: u8,
    pub reserved: [u8; 5],
    pub lazy_free: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Scan {
    pub size: u32,
    pub flags: u32,
    pub pidfd: i32,
    pub item_size: u32,
    pub items: u64,
    pub nr_items: u32,
    pub nr_done: u32,
    pub start: u64,
    pub end: u64,
    pub next: u64,
}

pub const RUN_SHARED: u16 = 1 << 0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Run {
    pub addr: u64,
    pub frame: u64,
    pub pages: u32,
    pub flags: u16,
    pub node: i16,
}

/// What became of one [`Item`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Status {
    Done,
    AlreadyHuge,
    NotHuge,
    Unmapped,
    Unsuitable,
    NoHugePage,
    ThpDisabled,
    Userfaultfd,
    ReadOnly,
    Locked,
    TooManyHoles,
    Shared,
    Swapped,
    Pinned,
    Busy,
    NoMemory,
    CgroupFull,
    Poisoned,
    Failed,
    Scattered,
    NotHeld,
    Unmovable,
    WrongNode,
    Occupied,
    AlreadyThere,
    /// From a newer kernel.
    Unknown(u16),
}

impl From<u16> for Status {
    fn from(code: u16) -> Self {
        match code {
            0 => Self::Done,
            1 => Self::AlreadyHuge,
            2 => Self::NotHuge,
            3 => Self::Unmapped,
            4 => Self::Unsuitable,
            5 => Self::NoHugePage,
            6 => Self::ThpDisabled,
            7 => Self::Userfaultfd,
            8 => Self::ReadOnly,
            9 => Self::Locked,
            10 => Self::TooManyHoles,
            11 => Self::Shared,
            12 => Self::Swapped,
            13 => Self::Pinned,
            14 => Self::Busy,
            15 => Self::NoMemory,
            16 => Self::CgroupFull,
            17 => Self::Poisoned,
            18 => Self::Failed,
            19 => Self::Scattered,
            20 => Self::NotHeld,
            21 => Self::Unmovable,
            22 => Self::WrongNode,
            23 => Self::Occupied,
            26 => Self::AlreadyThere,
            _ => Self::Unknown(code),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Item {
    pub addr: u64,
    pub max_holes: u16,
    pub max_shared: u16,
    /// See [`Status`].
    pub status: u16,
    pub pages: u16,
}

pub const PROMOTE_NO_RECLAIM: u32 = 1 << 0;
pub const PLACE_CLAIM: u32 = 1 << 1;
pub const PLACE_TRADE: u32 = 1 << 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Placement {
    pub item: Item,
    pub frame: u64,
}

pub const MOVE_EXCHANGE: u32 = 1 << 0;
pub const MOVE_EXCHANGE_OWN: u32 = 1 << 1;
pub const MOVE_EVICT: u32 = 1 << 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Move {
    pub addr: u64,
    pub frame: u64,
    pub nr_pages: u16,
    /// See [`Status`].
    pub status: u16,
    pub in_place: u16,
    pub moved: u16,
    pub exchanged: u16,
    pub displaced: u16,
    pub evicted: u16,
    pub pinned: u16,
    pub unmovable: u16,
    pub busy: u16,
    pub shared: u16,
    pub occupied: u16,
    pub reserved: [u16; 4],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Batch {
    pub size: u32,
    pub flags: u32,
    pub pidfd: i32,
    pub item_size: u32,
    pub items: u64,
    pub nr_items: u32,
    pub nr_done: u32,
}

pub const GIGABYTE_MAPPED: u32 = 1 << 0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Gigabyte {
    pub free: u32,
    pub movable: u32,
    pub unmovable: u32,
    pub node: i32,
    pub held: u32,
    pub free_blocks: u16,
    pub huge_blocks: u16,
    pub clean: u32,
    pub flags: u32,
    pub spoilt: [u64; 8],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Frames {
    pub size: u32,
    pub flags: u32,
    pub first: u32,
    pub item_size: u32,
    pub items: u64,
    pub nr_items: u32,
    pub nr_done: u32,
}

pub const GOVERN_NO_KHUGEPAGED: u32 = 1 << 0;
pub const GOVERN_FAULT_HUGE: u32 = 1 << 1;
pub const GOVERN_FAULT_BASE: u32 = 1 << 2;
pub const GOVERN_FAULT_GIGANTIC: u32 = 1 << 3;
pub const GOVERN_POOL_TABLES: u32 = 1 << 4;
pub const GOVERN_LIMIT_FAULTS: u32 = 1 << 5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Govern {
    pub size: u32,
    pub flags: u32,
    pub pidfd: i32,
    pub blocks: u32,
}

pub const EVACUATE_DROP_CLEAN: u32 = 1 << 0;
pub const EVACUATE_TRADE: u32 = 1 << 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Evacuate {
    pub size: u32,
    pub flags: u32,
    pub start: u64,
    pub end: u64,
    pub targets: u64,
    pub nr_targets: u32,
    pub max_copied: u32,
    pub copied: u32,
    pub dropped: u32,
    pub held: u16,
    pub status: u16,
    pub reserved: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Blocks {
    pub size: u32,
    pub flags: u32,
    pub start: u64,
    pub end: u64,
    pub max_blocks: u32,
    pub held: u16,
    pub zeroed: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Reserve {
    pub size: u32,
    pub flags: u32,
    pub node: i32,
    pub blocks: u32,
    pub max_zeroed: u32,
    pub held: u32,
    pub zeroed: u32,
    pub reserved: u32,
}

pub const LEVEL_DEPOSIT: u8 = 0;
pub const LEVEL_PTE: u8 = 1;
pub const LEVEL_PMD: u8 = 2;
pub const LEVEL_PUD: u8 = 3;
pub const LEVEL_P4D: u8 = 4;
pub const LEVEL_PGD: u8 = 5;

pub const TABLE_UNMOVABLE: u8 = 1 << 0;
pub const TABLE_GIGANTIC: u8 = 1 << 1;
pub const TABLE_POOLED: u8 = 1 << 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Table {
    pub addr: u64,
    pub level: u8,
    pub flags: u8,
    pub node: i16,
    pub count: u16,
    pub children: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Tables {
    pub size: u32,
    pub flags: u32,
    pub pidfd: i32,
    pub item_size: u32,
    pub items: u64,
    pub nr_items: u32,
    pub nr_done: u32,
    pub start: u64,
    pub end: u64,
    pub next: u64,
    pub histograms: u64,
    pub nr_nodes: u32,
    pub reserved: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Migration {
    pub addr: u64,
    pub level: u8,
    pub reserved: u8,
    pub node: i16,
    /// See [`Status`].
    pub status: u16,
    pub moved: u16,
}

pub const MIGRATE_TO_POOL: u32 = 1 << 0;
pub const POOL_GROUPS: u32 = 1 << 0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Resize {
    pub size: u32,
    pub flags: u32,
    pub node: i32,
    pub blocks: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Pooled {
    pub frame: u64,
    pub node: i32,
    pub free: u32,
}

pub const MAX_GROUPS: u32 = 16;
pub const NO_GROUP: u8 = 0xff;
pub const FROM_POOL: i32 = -1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Replica {
    pub node: i32,
    pub tables: u32,
    pub faults: u64,
    pub flushes: u64,
    pub borrowed: u64,
}

pub const REPLICATE_START: u32 = 1 << 0;
pub const REPLICATE_FILL: u32 = 1 << 1;
pub const REPLICATE_STOP: u32 = 1 << 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Replicate {
    pub size: u32,
    pub flags: u32,
    pub pidfd: i32,
    pub item_size: u32,
    pub items: u64,
    pub nr_items: u32,
    pub nr_done: u32,
    pub cpus: u64,
    pub nr_cpus: u32,
    pub max_tables: u32,
    pub next: u64,
    /// See [`Status`].
    pub status: u16,
    pub reserved: [u16; 3],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Scrub {
    pub size: u32,
    pub flags: u32,
    pub next: u64,
    pub max_blocks: u32,
    pub blocks: u32,
    pub cleared: u32,
    pub reserved: u32,
}

pub const HC_TRADE: u32 = 0x6d6d_0001;
pub const MAX_TRADES: u32 = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Pair {
    pub from: u64,
    pub to: u64,
}

pub const GUEST_NODES: u32 = 31;
pub const GUEST_ANYWHERE: i32 = -1;
pub const GUEST_REPLICATED: i32 = -2;
pub const GUEST_PLACE: u32 = 1 << 0;
pub const GUEST_GRANT: u32 = 1 << 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Share {
    pub tables: u32,
    pub roots: u16,
    pub vcpus: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Guest {
    pub size: u32,
    pub flags: u32,
    pub pidfd: i32,
    pub item_size: u32,
    pub items: u64,
    pub nr_items: u32,
    pub nr_done: u32,
    pub placement: i32,
    pub credit: u32,
    pub traded: u64,
    pub refused: u64,
    pub throttled: u64,
    pub malformed: u64,
}

pub const IOC_MAGIC: u32 = 0xBD;
pub const IOC_INFO: u32 = request(0);
pub const IOC_SCAN: u32 = request(1);
pub const IOC_PROMOTE: u32 = request(2);
pub const IOC_DEMOTE: u32 = request(3);
pub const IOC_FRAMES: u32 = request(4);
pub const IOC_GOVERN: u32 = request(5);
pub const IOC_EVACUATE: u32 = request(6);
pub const IOC_ZERO: u32 = request(7);
pub const IOC_RELEASE: u32 = request(8);
pub const IOC_RESERVE: u32 = request(9);
pub const IOC_PLACE: u32 = request(10);
pub const IOC_ATTACH: u32 = request(11);
pub const IOC_DETACH: u32 = request(12);
pub const IOC_MOVE: u32 = request(13);
pub const IOC_RUNS: u32 = request(14);
pub const IOC_CENSUS: u32 = request(15);
pub const IOC_MIGRATE_TABLES: u32 = request(16);
pub const IOC_RESIZE_POOL: u32 = request(17);
pub const IOC_LIST_POOL: u32 = request(18);
pub const IOC_SCRUB: u32 = request(19);
pub const IOC_GUEST: u32 = request(20);
pub const IOC_REPLICATE: u32 = request(21);

const fn request(number: u32) -> u32 {
    IOC_MAGIC << 8 | number
}
