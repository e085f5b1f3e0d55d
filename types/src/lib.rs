//! Plain types that pass between the policies and a backend.
//!
//! Recordings store these types through `daemon/recording/src/wire/format.rs`, so a new field or
//! variant must also be listed there.

mod address;
mod guest;
mod layout;
mod memory;
mod options;
mod overhead;
mod physical;
mod replicas;
mod request;
mod sample;
mod size;
mod tables;

pub use address::{Frame, Region, Span, VirtAddr};
pub use guest::{
    FreePagesZeroed, GuestBlock, GuestCensus, GuestRequest, NodeShare, PooledBlock, TablePlacement,
    Trades,
};
pub use layout::{LayoutSlice, MoveRequest, MoveResult, RegionLayout, Run, RunLengths};
pub use memory::{DomainId, MemoryReading, Usage};
pub use options::{CounterChoice, Options, SamplerChoice};
pub use overhead::{Measurement, PerfEvent, ProbeSample, WalkEvents, WalkUnit};
pub use physical::{
    Block, Census, EvacuationStep, FrameReply, FrameRequest, Gigabyte, GigabyteId, Node, NodeRange,
    ReservedBlocks, StepResult,
};
pub use replicas::{
    Cpu, Group, GroupBlock, GroupResize, MAX_CPUS, MAX_GROUPS, MigratedToNode, Replica,
    ReplicaCensus, ReplicaLayout, ReplicaRefusal, ReplicaRequest, Transfer, VcpuNodes,
};
pub use request::{
    ActionResult, Destination, Failure, FaultSize, PartialPages, Placement, ProcessId,
    PromotionRequest, Refusal, Reply, Request, ThpOverride, ZeroCount,
};
pub use sample::{Access, Footprint, RegionSample, ScanResult, VmaExclusion};
pub use size::{Bytes, PAGES_PER_REGION, REGIONS_PER_GIGABYTE, Share};
pub use tables::{Level, NodeSet, Table, TableCensus, TableCursor, TableMove, TablesMoved};
