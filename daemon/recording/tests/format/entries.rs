//! The entries that the fixtures hold.

use std::time::Duration;

use hugepaged_config::{PodNames, ProcessInfo, Scope};
use hugepaged_policy::{Action, CompactionRequest, Host, JobKind, JobRequest, Pause, Time};
use hugepaged_recording::{Decision, Entry, Header, RecordedProcess};
use hugepaged_types::*;

const ID: ProcessId = ProcessId { generation: 3, pid: 4242 };
const REGION: Region = Region(77);
const SPAN: Span = Span { start: Region(70), end: Region(80) };
pub const TOOK: Duration = Duration::from_micros(1500);

fn requests() -> Vec<Request> {
    let sites =
        [Destination::Anywhere, Destination::Held(Block(5)), Destination::Preferred(Block(6))];
    let faults = [FaultSize::Base, FaultSize::Huge, FaultSize::Gigantic];
    let levels = [Level::Deposit, Level::Pte, Level::Pmd, Level::Pud];
    let mut all = vec![
        Request::Scan { from: REGION, limit: 9 },
        Request::ClearAccessed(vec![REGION]),
        Request::ReadAccessed(vec![REGION]),
        Request::MeasureOverhead { regions: vec![REGION], window: TOOK, no_split: false },
        Request::Promote(
            sites
                .map(|site| PromotionRequest {
                    region: REGION,
                    max_holes: 2,
                    may_reclaim: true,
                    may_move_charge: false,
                    site,
                })
                .into(),
        ),
        Request::CountZeroes(vec![REGION]),
        Request::Demote(vec![REGION]),
        Request::Place(vec![Placement { region: REGION, block: Block(7) }]),
        Request::Attach(REGION),
        Request::Detach(REGION),
        Request::Locate { from: REGION, limit: 8 },
        Request::Move(MoveRequest { regions: vec![(REGION, Block(8))], displaces_own: true }),
        Request::CountTables(TableCursor(9)),
        Request::MigrateTables(
            levels.map(|level| TableMove { address: VirtAddr(4096), level, to: Node(1) }).into(),
        ),
    ];
    all.extend(faults.map(|fault| {
        Request::OverrideThp(ThpOverride {
            excludes_khugepaged: true,
            fault: Some(fault),
            pools_tables: false,
            fault_limit: None,
        })
    }));
    all
}

fn replies() -> Vec<Reply> {
    let sample = |access| RegionSample {
        shared: 1,
        merged: true,
        swapped: 2,
        edges: 3,
        exclusion: Some(VmaExclusion::Stack),
        node: Some(Node(4)),
        heads_gigabyte: true,
        ..RegionSample::private(REGION, 500, access)
    };
    let footprint = Footprint {
        anonymous: Bytes(1),
        file: Bytes(2),
        shared_memory: Bytes(3),
        hugetlb: Bytes(4),
        cpu_time: TOOK,
        thp_disabled: true,
        real_time: false,
        running_on: NodeSet::from_iter([Node(1)]),
        memory_allowed: NodeSet::from_iter([Node(2)]),
        vcpus: 0,
        ..Footprint::default()
    };
    let result = |outcome| ActionResult { region: REGION, outcome, took: TOOK };
    let mut runs = RunLengths::default();
    (1..4).for_each(|n| runs.push(Run { page: n * 10, frame: Frame(n * 100), pages: n }));
    let layout = RegionLayout {
        region: REGION,
        mapping: SPAN,
        private: 5,
        home: Some((Block(6), 7)),
        node: Some(Node(8)),
        gigantic: true,
    };
    let moved = MoveResult {
        region: REGION,
        moved: 1,
        exchanged: 9,
        displaced: 3,
        evicted: 4,
        pinned: 5,
        unmovable: 6,
        busy: 7,
        shared: 8,
        occupied: 2,
    };
    let table = Table {
        address: VirtAddr(4096),
        level: Level::Pte,
        node: Node(1),
        count: 2,
        children: 9,
        children_here: 4,
        most: (Node(3), 5),
        is_pooled: false,
    };
    vec![
        Reply::Scanned(ScanResult {
            span: SPAN,
            regions: vec![sample(Access::NotRead)],
            footprint,
            guest_ram: Vec::new(),
        }),
        Reply::Cleared(vec![REGION]),
        Reply::Read(vec![sample(Access::Touched(40))]),
        Reply::Read(vec![sample(Access::Unknowable)]),
        Reply::Measured(Measurement::Counted { unit: WalkUnit::Cycles, walks: 1, cycles: 2 }),
        Reply::Measured(Measurement::Counted { unit: WalkUnit::Walks, walks: 1, cycles: 2 }),
        Reply::Measured(Measurement::Probed(vec![ProbeSample {
            window: TOOK,
            resident: 3,
            touched: 2,
            edges: 1,
        }])),
        Reply::Promoted(refusals().map(|refusal| result(Err(refusal))).into()),
        Reply::Zeroes(vec![ZeroCount { region: REGION, pages: Ok(11) }]),
        Reply::Demoted(vec![result(Ok(12))]),
        Reply::Placed(vec![result(Ok(0))]),
        Reply::Attached(result(Ok(0))),
        Reply::Detached(result(Ok(0))),
        Reply::Located(Some(LayoutSlice { next: REGION, runs, regions: vec![layout] })),
        Reply::Moved(vec![moved]),
        Reply::Tables(TableCensus { tables: vec![table], next: Some(TableCursor(6)) }),
        Reply::TablesMoved(TablesMoved { tables: 7, refusals: vec![Refusal::Pinned] }),
        Reply::ThpOverridden,
        Reply::Failed(Failure::Denied),
        Reply::Failed(Failure::Gone),
    ]
}

fn refusals() -> [Refusal; 22] {
    use Refusal::*;
    [
        AlreadyHuge,
        NotHuge,
        Unmapped,
        TooSparse,
        Shared,
        Swapped,
        Pinned,
        Locked,
        Unreadable,
        Excluded(VmaExclusion::NoHugePage),
        Excluded(VmaExclusion::Stack),
        Excluded(VmaExclusion::Userfaultfd),
        Excluded(VmaExclusion::ReadOnly),
        ThpDisabled,
        NoHugePageFree,
        CgroupFull,
        Scattered,
        NotHeld,
        Unmovable,
        WrongNode,
        Cancelled,
        Unexplained,
    ]
}

fn frames() -> Vec<Entry> {
    let gigabyte = Gigabyte {
        node: Some(Node(1)),
        free: Bytes(2),
        movable: Bytes(3),
        unmovable: Bytes(4),
        held: Bytes(5),
        clean: Bytes(6),
        is_mapped: true,
        unmovable_blocks: [7; 8],
    };
    let zones = vec![NodeRange { node: Node(1), blocks: Block(2)..Block(3) }];
    let step = EvacuationStep {
        source: GigabyteId(1),
        blocks: 2..3,
        targets: vec![GigabyteId(4)],
        max_copied: Bytes(5),
        drop_cache: true,
        trade: false,
    };
    let requests = [
        FrameRequest::Count,
        FrameRequest::Evacuate(step),
        FrameRequest::Zero { gigabyte: GigabyteId(1), blocks: 2 },
        FrameRequest::Release(GigabyteId(1)),
        FrameRequest::ReserveBlocks { node: Node(1), blocks: 2, zero: 3 },
    ];
    let replies = [
        FrameReply::Counted(Census { gigabytes: vec![gigabyte], zones }),
        FrameReply::Evacuated(StepResult {
            copied: Bytes(1),
            dropped: Bytes(2),
            held: 3,
            obstacle: None,
        }),
        FrameReply::Reserved(ReservedBlocks { held: 2, zeroed: 1 }),
        FrameReply::Failed(Failure::Other("why".into())),
    ];
    requests.map(Entry::AskedFrames).into_iter().chain(replies.map(Entry::FramesReplied)).collect()
}

pub fn original_entries() -> Vec<Entry> {
    let info = ProcessInfo {
        comm: "java".into(),
        exe: "/usr/bin/java".into(),
        cmdline: "java -jar search.jar".into(),
        uid: 120,
        user: Some("app".into()),
        cgroup: "/system.slice/search.service".into(),
        pod_names: Some(PodNames { pod: "prod/search".into(), container: "server".into() }),
        env: Default::default(),
    };
    let seen =
        |scope| RecordedProcess { id: ID, info: info.clone(), scope, cgroups: vec![DomainId(1)] };
    let usages =
        [Usage::Limited { used: Bytes(1), limit: Bytes(2) }, Usage::Unlimited, Usage::Unreadable];
    let mut all = vec![
        Entry::Configured("version = 1".into()),
        Entry::Process(seen(Scope::Service)),
        Entry::Process(seen(Scope::Named)),
        Entry::Renamed(seen(Scope::Descendant)),
        Entry::Tick,
        Entry::Host(Host {
            can_promote: true,
            can_override_thp: true,
            can_move: true,
            thp_never: true,
            ..Host::default()
        }),
        Entry::Memory(
            usages
                .map(|usage| MemoryReading {
                    domain: DomainId(1),
                    usage,
                    stalled: Some(Share(5)),
                    is_swapping: false,
                    is_reclaiming: false,
                })
                .into(),
        ),
        Entry::Resized(ID),
        Entry::Gone(ID),
        Entry::StartCompaction(CompactionRequest {
            gigabytes: Some(2),
            node: Some(Node(1)),
            drop_cache: true,
            dry_run: false,
        }),
        Entry::CancelJob,
        Entry::EstimateBenefit(vec![ID]),
    ];
    all.extend([Pause::No, Pause::Until(Time(TOOK)), Pause::UntilResumed].map(Entry::Paused));
    all.extend([JobKind::Promote, JobKind::Demote, JobKind::SplitUnderused].map(|kind| {
        Entry::StartJob(JobRequest { kind, processes: vec![ID], max: Bytes(1), dry_run: true })
    }));
    all.extend(
        [Action::Promote, Action::Demote, Action::Move, Action::Attach, Action::Detach].map(
            |action| {
                Entry::Decided(Decision { process: ID, region: REGION, action, is_done: true })
            },
        ),
    );
    all.extend(requests().into_iter().map(|request| Entry::Asked(ID, request)));
    all.extend(replies().into_iter().map(|reply| Entry::Replied(ID, reply)));
    all.extend(frames());
    all
}

pub fn header() -> Header {
    Header {
        release: "0.1.0".into(),
        started_at: 1_798_200_000,
        backend: "shim".into(),
        sampler: "bpf".into(),
        dry_run: false,
        is_from_start: true,
    }
}

fn later_requests() -> Vec<Request> {
    let placements =
        [TablePlacement::Anywhere, TablePlacement::On(Node(1)), TablePlacement::Replicated];
    let replicas = [
        ReplicaRequest::Query,
        ReplicaRequest::Start {
            layout: ReplicaLayout::Nodes(NodeSet::from_iter([Node(0), Node(5), Node(63)])),
            max_tables: 1,
        },
        ReplicaRequest::Start {
            layout: ReplicaLayout::Groups(vec![vec![Cpu(2), Cpu(3)]]),
            max_tables: 1,
        },
        ReplicaRequest::Fill { from: VirtAddr(4096), max_tables: 2 },
        ReplicaRequest::Stop,
    ];
    let mut all = vec![
        Request::ClearAccessedNoSplit(vec![REGION]),
        Request::MeasureOverhead { regions: vec![REGION], window: TOOK, no_split: true },
        Request::StopCounting,
        Request::CountAllZeroes(vec![REGION]),
        Request::FindPartial(vec![REGION]),
        Request::SplitPartial(vec![REGION]),
        Request::OverrideThp(ThpOverride {
            pools_tables: true,
            fault_limit: Some(3),
            ..ThpOverride::default()
        }),
        Request::PoolTables(vec![TableMove {
            address: VirtAddr(4096),
            level: Level::Pte,
            to: Node(1),
        }]),
        Request::Trade(vec![Placement { region: REGION, block: Block(7) }]),
        Request::LocateVcpus,
        Request::MigrateToNode(vec![(REGION, Node(1))]),
    ];
    all.extend(placements.map(|placement| {
        Request::Guest(GuestRequest { placement: Some(placement), credit: Some(Bytes(2)) })
    }));
    all.extend(replicas.map(Request::Replicate));
    all
}

fn later_replies() -> Vec<Reply> {
    let base = RegionSample::private(REGION, 500, Access::NotRead);
    let samples = [
        RegionSample { huge: true, ..base },
        RegionSample { merged: true, ..base },
        RegionSample { locked: true, ..base },
        RegionSample { gigantic: true, ..base },
        RegionSample { lazy_free: 6, ..base },
    ];
    let refusals =
        [Refusal::Excluded(VmaExclusion::NotAdvised), Refusal::LazyFree, Refusal::NodeFull];
    let replica_refusals = [
        ReplicaRefusal::WrongNode,
        ReplicaRefusal::NoMemory,
        ReplicaRefusal::CgroupFull,
        ReplicaRefusal::Unsuitable,
        ReplicaRefusal::Busy,
        ReplicaRefusal::Unexplained,
    ];
    let table = Table {
        address: VirtAddr(4096),
        level: Level::Pmd,
        node: Node(1),
        count: 2,
        children: 9,
        children_here: 4,
        most: (Node(3), 5),
        is_pooled: true,
    };
    let result = |refusal| ActionResult { region: REGION, outcome: Err(refusal), took: TOOK };
    let mut all = vec![
        Reply::Scanned(ScanResult {
            span: SPAN,
            regions: Vec::new(),
            footprint: Footprint { vcpus: 2, is_unadvisable: true, ..Footprint::default() },
            guest_ram: vec![SPAN],
        }),
        Reply::Tables(TableCensus { tables: vec![table], next: None }),
        Reply::Guest(Some(GuestCensus {
            placement: TablePlacement::Replicated,
            shares: vec![NodeShare { node: Node(1), tables: 2, roots: 3, vcpus: 4 }],
            trades: Trades { done: 5, refused: 6, throttled: 7, malformed: 8 },
        })),
        Reply::Vcpus(vec![Some(Node(1)), None]),
        Reply::MigratedToNode(MigratedToNode { moved: 1, misplaced: 2 }),
        Reply::FaultsGranted(3),
        Reply::Partial(vec![PartialPages { region: REGION, stranded: 4, shared: true }]),
        Reply::PartialSplit(refusals.map(result).into()),
        Reply::CountingStopped,
    ];
    all.extend(samples.map(|sample| Reply::Read(vec![sample])));
    all.extend(replica_refusals.map(|refusal| {
        Reply::Replicas(ReplicaCensus {
            replicas: vec![Replica { tables: 1, faults: 2, flushes: 3, borrowed: 4 }],
            refusal: Some(refusal),
            next: Some(VirtAddr(4096)),
            running_on: vec![Cpu(5)],
        })
    }));
    all
}

fn later_frames() -> Vec<Entry> {
    let requests = [
        FrameRequest::Evacuate(EvacuationStep {
            source: GigabyteId(1),
            blocks: 2..3,
            targets: Vec::new(),
            max_copied: Bytes(5),
            drop_cache: false,
            trade: true,
        }),
        FrameRequest::PoolTables(Some((Node(1), 2))),
        FrameRequest::ZeroFreePages { from: Block(1), blocks: 2 },
        FrameRequest::PoolGroups(Some(GroupResize {
            group: Group(1),
            blocks: 2,
            writers: vec![Cpu(3)],
        })),
        FrameRequest::ListCpus,
        FrameRequest::TimeTransfers(vec![[Cpu(1), Cpu(2)]]),
    ];
    let replies = [
        FrameReply::TablePool(vec![PooledBlock { block: Block(1), node: Node(2), free_pages: 3 }]),
        FrameReply::FreePagesZeroed(FreePagesZeroed {
            next: Some(Block(1)),
            examined: Bytes(2),
            cleared: Bytes(3),
        }),
        FrameReply::GroupPool(vec![GroupBlock { block: Block(1), group: Group(2), free_pages: 3 }]),
        FrameReply::Cpus(vec![Cpu(1)]),
        FrameReply::Transfers(vec![Transfer { between: [Cpu(1), Cpu(2)], time: Some(TOOK) }]),
    ];
    requests.map(Entry::AskedFrames).into_iter().chain(replies.map(Entry::FramesReplied)).collect()
}

pub fn extended_entries() -> Vec<Entry> {
    // One flag at a time, so that two flags cannot swap places unnoticed.
    let host = |flag| Host {
        can_promote: flag == 0,
        splitting_frees: flag == 1,
        can_override_thp: flag == 2,
        can_reserve: flag == 3,
        can_move: flag == 4,
        can_migrate_tables: flag == 5,
        has_gigantic_pages: flag == 6,
        thp_never: flag == 7,
        can_prefault: false,
        clearing_is_harmful: flag == 8,
        has_guest_calls: flag == 9,
        can_pool_tables: flag == 10,
        can_zero_free_pages: flag == 11,
        can_replicate: flag == 12,
        clearing_deactivates: flag == 13,
    };
    let mut all = original_entries();
    all.extend((0..14).map(host).map(Entry::Host));
    all.extend([
        Entry::Memory(vec![MemoryReading {
            domain: DomainId(1),
            usage: Usage::Unlimited,
            stalled: None,
            is_swapping: true,
            is_reclaiming: false,
        }]),
        Entry::GuestTables(ID, vec![GuestBlock(1)]),
        Entry::GuestHomes(ID, vec![(GuestBlock(1), Node(2))]),
        Entry::VcpuNodes(vec![None, Some(Node(1))]),
    ]);
    all.extend(later_requests().into_iter().map(|request| Entry::Asked(ID, request)));
    all.extend(later_replies().into_iter().map(|reply| Entry::Replied(ID, reply)));
    all.extend(later_frames());
    all
}

/// The entry without what 500a106 lacked.
pub fn as_released(mut entry: Entry) -> Option<Entry> {
    use Reply::{CountingStopped, FaultsGranted, Partial, PartialSplit};
    use Request::{ClearAccessedNoSplit, CountAllZeroes, FindPartial, SplitPartial, StopCounting};
    match &mut entry {
        Entry::Asked(_, ClearAccessedNoSplit(_) | CountAllZeroes(_) | StopCounting)
        | Entry::Asked(_, FindPartial(_) | SplitPartial(_))
        | Entry::Replied(_, CountingStopped | FaultsGranted(_) | Partial(_) | PartialSplit(_)) => {
            return None;
        }
        Entry::Asked(_, Request::MeasureOverhead { no_split, .. }) => *no_split = false,
        Entry::Asked(_, Request::OverrideThp(thp)) => thp.fault_limit = None,
        Entry::Replied(_, Reply::Scanned(scan)) => scan.footprint.is_unadvisable = false,
        Entry::Replied(_, Reply::Read(samples)) => samples[0].lazy_free = 0,
        Entry::Memory(readings) => readings[0].is_swapping = false,
        Entry::Host(host) => host.clearing_deactivates = false,
        _ => {}
    }
    Some(entry)
}

pub fn object_entries() -> Vec<Entry> {
    let object = ID.object(1);
    let scan = |kind| {
        let sample = RegionSample::private(REGION, 512, Access::NotRead);
        Reply::Scanned(ScanResult {
            span: SPAN,
            regions: vec![RegionSample { is_pte_mapped: true, ..sample }],
            footprint: Footprint {
                page_tables: Bytes(9),
                object: Some(kind),
                ..Footprint::default()
            },
            guest_ram: Vec::new(),
        })
    };
    let refusals = [
        Refusal::NotCached,
        Refusal::Dirty,
        Refusal::OtherMapper,
        Refusal::OtherCgroup,
        Refusal::Excluded(VmaExclusion::Misaligned),
        Refusal::Excluded(VmaExclusion::WritableFile),
    ];
    let results = refusals.map(|it| ActionResult { region: REGION, outcome: Err(it), took: TOOK });
    let replies = [
        scan(ObjectKind::SharedMemory),
        scan(ObjectKind::File),
        Reply::Promoted(results.into()),
        Reply::Remapped(5),
    ];
    let promotion = PromotionRequest {
        region: REGION,
        max_holes: 0,
        may_reclaim: false,
        site: Destination::Anywhere,
        may_move_charge: true,
    };
    let requests = [Request::Promote(vec![promotion]), Request::Remap(vec![REGION])];
    let mut entries = extended_entries();
    entries.extend(requests.map(|request| Entry::Asked(object, request)));
    entries.extend(replies.map(|reply| Entry::Replied(object, reply)));
    entries.push(Entry::Memory(vec![MemoryReading {
        domain: DomainId::HOST,
        usage: Usage::Unlimited,
        stalled: None,
        is_swapping: false,
        is_reclaiming: true,
    }]));
    entries
}

pub fn growth_entries() -> Vec<Entry> {
    let sample = GrowthSample {
        region: REGION,
        huge: true,
        resident: 512,
        is_touched: false,
        zeroes: Some(32),
    };
    let occupied = ActionResult { region: REGION, outcome: Err(Refusal::Occupied), took: TOOK };
    let mut entries = object_entries();
    entries.extend([
        Entry::Host(Host { can_prefault: true, ..Host::default() }),
        Entry::Asked(ID, Request::WatchGrowth(vec![REGION])),
        Entry::Replied(ID, Reply::Growth(vec![sample])),
        Entry::Asked(ID, Request::Prefault(vec![REGION])),
        Entry::Replied(ID, Reply::Promoted(vec![occupied])),
        Entry::Idle(ID, true),
        Entry::CpuUsed(TOOK),
    ]);
    entries
}

pub fn anchor_entries() -> Vec<Entry> {
    vec![
        Entry::AskedFrames(FrameRequest::Anchor(vec![Block(2)..Block(5), Block(9)..Block(10)])),
        Entry::FramesReplied(FrameReply::Anchored),
    ]
}
