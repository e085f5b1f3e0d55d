//! Format version 1: every type that a recording stores.
//!
//! Fields are stored by position, and variants by the name in quotes. Rust names may change.
//! To keep old files readable, never reorder or retype a field, and never change a quoted name.
//! A new field goes last, with `#[serde(default)]`.

use std::ops::Range;
use std::time::Duration;

use hugepaged_config::{Environment, PodNames, ProcessInfo, Scope};
use hugepaged_policy::{Action, CompactionRequest, Host, JobKind, JobRequest, Pause, Time};
use hugepaged_types::*;

use super::{Wire, wire, wire_types};
use crate::{Decision, Ending, Entry, Header, RecordedProcess};

// Entries.
wire_types! {
    struct Header {
        release: String, started_at: u64, backend: String, sampler: String, dry_run: bool,
        is_from_start: bool,
    }
    struct RecordedProcess { id: ProcessId, info: ProcessInfo, scope: Scope, cgroups: Vec<DomainId> }
    struct Decision { process: ProcessId, region: Region, action: Action, is_done: bool }
    enum Ending {
        "AsAsked" AsAsked, "SizeLimit" SizeLimit, "DaemonExited" DaemonExited,
        "FellBehind" FellBehind,
    }
    enum Entry {
        "Began" Began(header: Header),
        "Configured" Configured(text: String),
        "Process" Process(process: RecordedProcess),
        "Renamed" Renamed(process: RecordedProcess),
        "Tick" Tick,
        "Paused" Paused(pause: Pause),
        "Host" Host(host: Host),
        "Memory" Memory(readings: Vec<MemoryReading>),
        "Resized" Resized(id: ProcessId),
        "Idle" Idle(id: ProcessId, is_idle: bool),
        "CpuUsed" CpuUsed(used: Duration),
        "Gone" Gone(id: ProcessId),
        "Replied" Replied(id: ProcessId, reply: Reply),
        "FramesReplied" FramesReplied(reply: FrameReply),
        "StartJob" StartJob(request: JobRequest),
        "StartCompaction" StartCompaction(request: CompactionRequest),
        "CancelJob" CancelJob,
        "Appraise" EstimateBenefit(ids: Vec<ProcessId>),
        "GuestTables" GuestTables(id: ProcessId, blocks: Vec<GuestBlock>),
        "GuestHomes" GuestHomes(id: ProcessId, homes: Vec<(GuestBlock, Node)>),
        "VcpuNodes" VcpuNodes(nodes: Vec<Option<Node>>),
        "Asked" Asked(id: ProcessId, request: Request),
        "AskedFrames" AskedFrames(request: FrameRequest),
        "Decided" Decided(decision: Decision),
        "Ended" Ended(ending: Ending),
    }
}

// What rules match, from `hugepaged_config`. An environment is never stored.
wire!(<> Environment as (), |_| (), |()| Self::default());
wire_types! {
    struct ProcessInfo {
        comm: String, exe: String, cmdline: String, uid: u32, user: Option<String>, cgroup: String,
        pod_names: Option<PodNames>, #[serde(skip)] env: Environment,
    }
    enum Scope { "Service" Service, "Named" Named, "Descendant" Descendant }
    struct PodNames { pod: String, container: String }
}

// The engine's inputs and actions, from `hugepaged_policy`.
wire_types! {
    struct Time(Duration);
    enum Pause { "No" No, "Until" Until(time: Time), "UntilResumed" UntilResumed }
    struct Host {
        can_promote: bool, splitting_frees: bool, can_override_thp: bool, can_reserve: bool,
        can_move: bool, can_migrate_tables: bool, has_gigantic_pages: bool, thp_never: bool,
        clearing_is_harmful: bool, #[serde(default)] has_guest_calls: bool,
        #[serde(default)] can_pool_tables: bool, #[serde(default)] can_zero_free_pages: bool,
        #[serde(default)] can_replicate: bool, #[serde(default)] clearing_deactivates: bool,
        #[serde(default)] can_prefault: bool,
    }
    enum Action {
        "Promote" Promote, "Demote" Demote, "Move" Move, "Attach" Attach, "Detach" Detach,
    }
    enum JobKind { "Promote" Promote, "Demote" Demote, "Reclaim" SplitUnderused }
    struct JobRequest { kind: JobKind, processes: Vec<ProcessId>, max: Bytes, dry_run: bool }
    struct CompactionRequest {
        gigabytes: Option<u32>, node: Option<Node>, drop_cache: bool, dry_run: bool,
    }
}

// Addresses, sizes and memory usage.
wire_types! {
    struct VirtAddr(u64);
    struct Frame(u64);
    struct Region(u64);
    struct Span { start: Region, end: Region }
    struct Bytes(u64);
    struct Share(u32);
    struct DomainId(u64);
    enum Usage {
        "Limited" Limited { used: Bytes, limit: Bytes },
        "Unlimited" Unlimited,
        "Unreadable" Unreadable,
    }
    struct MemoryReading {
        domain: DomainId, usage: Usage, stalled: Option<Share>, #[serde(default)] is_swapping: bool,
        #[serde(default)] is_reclaiming: bool,
    }
}

// Requests about a process, and their replies.
wire_types! {
    struct ProcessId { generation: u64, pid: i32 }
    enum Request {
        "Survey" Scan { from: Region, limit: usize },
        "ClearAccessed" ClearAccessed(regions: Vec<Region>),
        "ClearAccessedNoSplit" ClearAccessedNoSplit(regions: Vec<Region>),
        "ReadAccessed" ReadAccessed(regions: Vec<Region>),
        "MeasureOverhead" MeasureOverhead {
            regions: Vec<Region>, window: Duration, #[serde(default)] no_split: bool
        },
        "StopCounting" StopCounting,
        "Promote" Promote(requests: Vec<PromotionRequest>),
        "CountZeroes" CountZeroes(regions: Vec<Region>),
        "CountAllZeroes" CountAllZeroes(regions: Vec<Region>),
        "Demote" Demote(regions: Vec<Region>),
        "FindPartial" FindPartial(regions: Vec<Region>),
        "SplitPartial" SplitPartial(regions: Vec<Region>),
        "Govern" OverrideThp(thp: ThpOverride),
        "Place" Place(placements: Vec<Placement>),
        "Attach" Attach(region: Region),
        "Detach" Detach(region: Region),
        "Locate" Locate { from: Region, limit: usize },
        "Move" Move(request: MoveRequest),
        "CountTables" CountTables(cursor: TableCursor),
        "MigrateTables" MigrateTables(moves: Vec<TableMove>),
        "PoolTables" PoolTables(moves: Vec<TableMove>),
        "Trade" Trade(placements: Vec<Placement>),
        "Guest" Guest(request: GuestRequest),
        "Replicate" Replicate(request: ReplicaRequest),
        "LocateVcpus" LocateVcpus,
        "Rehome" MigrateToNode(moves: Vec<(Region, Node)>),
        "Remap" Remap(regions: Vec<Region>),
        "WatchGrowth" WatchGrowth(regions: Vec<Region>),
        "Prefault" Prefault(regions: Vec<Region>),
    }
    struct ThpOverride {
        excludes_khugepaged: bool, fault: Option<FaultSize>, #[serde(default)] pools_tables: bool,
        #[serde(default)] fault_limit: Option<u32>,
    }
    enum FaultSize { "Base" Base, "Huge" Huge, "Gigantic" Gigantic }
    struct PromotionRequest {
        region: Region, max_holes: u16, may_reclaim: bool, site: Destination,
        #[serde(default)] may_move_charge: bool,
    }
    enum Destination {
        "Anywhere" Anywhere,
        "Held" Held(block: Block),
        "Preferred" Preferred(block: Block),
    }
    struct Placement { region: Region, block: Block }
    enum Reply {
        "Surveyed" Scanned(result: ScanResult),
        "Cleared" Cleared(regions: Vec<Region>),
        "Read" Read(samples: Vec<RegionSample>),
        "Measured" Measured(measurement: Measurement),
        "Promoted" Promoted(results: Vec<ActionResult>),
        "Zeroes" Zeroes(counts: Vec<ZeroCount>),
        "Demoted" Demoted(results: Vec<ActionResult>),
        "Placed" Placed(results: Vec<ActionResult>),
        "Attached" Attached(result: ActionResult),
        "Detached" Detached(result: ActionResult),
        "Located" Located(slice: Option<LayoutSlice>),
        "Moved" Moved(results: Vec<MoveResult>),
        "Tables" Tables(census: TableCensus),
        "TablesMoved" TablesMoved(result: TablesMoved),
        "Guest" Guest(census: Option<GuestCensus>),
        "Governed" ThpOverridden,
        "Failed" Failed(failure: Failure),
        "Replicas" Replicas(census: ReplicaCensus),
        "Vcpus" Vcpus(nodes: Vec<Option<Node>>),
        "Rehomed" MigratedToNode(result: MigratedToNode),
        "FaultsGranted" FaultsGranted(count: u32),
        "Partial" Partial(pages: Vec<PartialPages>),
        "PartialSplit" PartialSplit(results: Vec<ActionResult>),
        "CountingStopped" CountingStopped,
        "Remapped" Remapped(tables: u32),
        "Growth" Growth(samples: Vec<GrowthSample>),
    }
    struct GrowthSample {
        region: Region, huge: bool, resident: u16, is_touched: bool, zeroes: Option<u16>,
    }
    struct PartialPages { region: Region, stranded: u16, shared: bool }
    struct ActionResult { region: Region, outcome: Result<u16, Refusal>, took: Duration }
    struct ZeroCount { region: Region, pages: Result<u16, Refusal> }
    enum Refusal {
        "AlreadyHuge" AlreadyHuge, "NotHuge" NotHuge, "Unmapped" Unmapped, "TooSparse" TooSparse,
        "Shared" Shared, "Swapped" Swapped, "Pinned" Pinned, "Locked" Locked,
        "Unreadable" Unreadable, "Barred" Excluded(exclusion: VmaExclusion),
        "ThpDisabled" ThpDisabled, "NoHugePageFree" NoHugePageFree, "CgroupFull" CgroupFull,
        "Scattered" Scattered, "NotHeld" NotHeld, "Unmovable" Unmovable, "WrongNode" WrongNode,
        "Cancelled" Cancelled, "Unexplained" Unexplained, "LazyFree" LazyFree, "NodeFull" NodeFull,
        "NotCached" NotCached, "Dirty" Dirty, "OtherMapper" OtherMapper, "OtherCgroup" OtherCgroup,
        "Occupied" Occupied,
    }
    enum Failure { "Gone" Gone, "Denied" Denied, "Other" Other(text: String) }
}

// Access samples and MMU overhead.
wire_types! {
    enum Access { "Touched" Touched(pages: u16), "NotRead" NotRead, "Unknowable" Unknowable }
    enum VmaExclusion {
        "NoHugePage" NoHugePage, "Stack" Stack, "Userfaultfd" Userfaultfd, "ReadOnly" ReadOnly,
        "NotAdvised" NotAdvised, "Misaligned" Misaligned, "WritableFile" WritableFile,
    }
    enum ObjectKind { "SharedMemory" SharedMemory, "File" File }
    struct RegionSample {
        region: Region, huge: bool, resident: u16, shared: u16, merged: bool, swapped: u16,
        locked: bool, access: Access, edges: u16, exclusion: Option<VmaExclusion>,
        node: Option<Node>, heads_gigabyte: bool, gigantic: bool, #[serde(default)] lazy_free: u16,
        #[serde(default)] is_pte_mapped: bool,
    }
    struct Footprint {
        anonymous: Bytes, file: Bytes, shared_memory: Bytes, hugetlb: Bytes, cpu_time: Duration,
        thp_disabled: bool, real_time: bool, running_on: NodeSet, memory_allowed: NodeSet,
        #[serde(default)] vcpus: u16, #[serde(default)] is_unadvisable: bool,
        #[serde(default)] page_tables: Bytes, #[serde(default)] object: Option<ObjectKind>,
    }
    struct ScanResult {
        span: Span, regions: Vec<RegionSample>, footprint: Footprint,
        #[serde(default)] guest_ram: Vec<Span>,
    }
    enum Measurement {
        "Counted" Counted { unit: WalkUnit, walks: u64, cycles: u64 },
        "Probed" Probed(samples: Vec<ProbeSample>),
    }
    enum WalkUnit { "Cycles" Cycles, "Walks" Walks }
    struct ProbeSample { window: Duration, resident: u16, touched: u16, edges: u16 }
}

// Physical memory.
wire_types! {
    struct Node(u16);
    struct Block(u64);
    struct GigabyteId(u32);
    struct Gigabyte {
        node: Option<Node>, free: Bytes, movable: Bytes, unmovable: Bytes, held: Bytes,
        clean: Bytes, is_mapped: bool, unmovable_blocks: [u64; 8],
    }
    struct NodeRange { node: Node, blocks: Range<Block> }
    struct Census { gigabytes: Vec<Gigabyte>, zones: Vec<NodeRange> }
    enum FrameRequest {
        "Count" Count,
        "Evacuate" Evacuate(step: EvacuationStep),
        "Zero" Zero { gigabyte: GigabyteId, blocks: u16 },
        "Release" Release(id: GigabyteId),
        "Stock" ReserveBlocks { node: Node, blocks: u16, zero: u16 },
        "PoolTables" PoolTables(resize: Option<(Node, u32)>),
        "Scrub" ZeroFreePages { from: Block, blocks: u16 },
        "PoolGroups" PoolGroups(resize: Option<GroupResize>),
        "ListCpus" ListCpus,
        "TimeTransfers" TimeTransfers(pairs: Vec<[Cpu; 2]>),
        "Anchor" Anchor(blocks: Vec<Range<Block>>),
    }
    struct EvacuationStep {
        source: GigabyteId, blocks: Range<u16>, targets: Vec<GigabyteId>, max_copied: Bytes,
        drop_cache: bool, #[serde(default)] trade: bool,
    }
    enum FrameReply {
        "Counted" Counted(census: Census),
        "Evacuated" Evacuated(result: StepResult),
        "Holds" Reserved(blocks: ReservedBlocks),
        "TablePool" TablePool(blocks: Vec<PooledBlock>),
        "Scrubbed" FreePagesZeroed(result: FreePagesZeroed),
        "Failed" Failed(failure: Failure),
        "GroupPool" GroupPool(blocks: Vec<GroupBlock>),
        "Cpus" Cpus(cpus: Vec<Cpu>),
        "Transfers" Transfers(transfers: Vec<Transfer>),
        "Anchored" Anchored,
    }
    struct StepResult { copied: Bytes, dropped: Bytes, held: u16, obstacle: Option<Refusal> }
    struct ReservedBlocks { held: u16, zeroed: u16 }
    struct Run { page: u64, frame: Frame, pages: u64 }
    struct RunLengths {
        first: Option<Run>, last: Option<Run>, between: u64, pages: u64, longest: Vec<u64>,
    }
    struct RegionLayout {
        region: Region, mapping: Span, private: u16, home: Option<(Block, u16)>, node: Option<Node>,
        gigantic: bool,
    }
    struct LayoutSlice { next: Region, runs: RunLengths, regions: Vec<RegionLayout> }
    struct MoveRequest { regions: Vec<(Region, Block)>, displaces_own: bool }
    struct MoveResult {
        region: Region, moved: u16, exchanged: u16, displaced: u16, evicted: u16, pinned: u16,
        unmovable: u16, busy: u16, shared: u16, occupied: u16,
    }
}

// Page tables and their replicas.
wire_types! {
    enum Level { "Deposit" Deposit, "Pte" Pte, "Pmd" Pmd, "Pud" Pud }
    struct Table {
        address: VirtAddr, level: Level, node: Node, count: u16, children: u16, children_here: u16,
        most: (Node, u16), #[serde(default)] is_pooled: bool,
    }
    struct TableCursor(u64);
    struct TableCensus { tables: Vec<Table>, next: Option<TableCursor> }
    struct TableMove { address: VirtAddr, level: Level, to: Node }
    struct TablesMoved { tables: u64, refusals: Vec<Refusal> }
    struct Cpu(u16);
    struct Group(u8);
    enum ReplicaLayout { "Nodes" Nodes(nodes: NodeSet), "Groups" Groups(groups: Vec<Vec<Cpu>>) }
    enum ReplicaRequest {
        "Look" Query,
        "Start" Start { layout: ReplicaLayout, max_tables: u32 },
        "Fill" Fill { from: VirtAddr, max_tables: u32 },
        "Stop" Stop,
    }
    struct Replica { tables: u32, faults: u64, flushes: u64, borrowed: u64 }
    struct ReplicaCensus {
        replicas: Vec<Replica>, refusal: Option<ReplicaRefusal>, next: Option<VirtAddr>,
        running_on: Vec<Cpu>,
    }
    enum ReplicaRefusal {
        "WrongNode" WrongNode, "NoMemory" NoMemory, "CgroupFull" CgroupFull,
        "Unsuitable" Unsuitable, "Busy" Busy, "Unexplained" Unexplained,
    }
    struct GroupBlock { block: Block, group: Group, free_pages: u16 }
    struct GroupResize { group: Group, blocks: u32, writers: Vec<Cpu> }
    struct Transfer { between: [Cpu; 2], time: Option<Duration> }
    struct MigratedToNode { moved: u32, misplaced: u32 }
}

// Virtual machines.
wire_types! {
    struct GuestBlock(u32);
    enum TablePlacement { "Anywhere" Anywhere, "On" On(node: Node), "Replicated" Replicated }
    struct GuestRequest { placement: Option<TablePlacement>, credit: Option<Bytes> }
    struct NodeShare { node: Node, tables: u32, roots: u16, vcpus: u16 }
    struct Trades { done: u64, refused: u64, throttled: u64, malformed: u64 }
    struct GuestCensus { placement: TablePlacement, shares: Vec<NodeShare>, trades: Trades }
    struct PooledBlock { block: Block, node: Node, free_pages: u16 }
    struct FreePagesZeroed { next: Option<Block>, examined: Bytes, cleared: Bytes }
}
