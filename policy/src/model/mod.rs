//! What the engine knows about the host and each process. Tasks read and update it; it asks for nothing.

mod added_rss;
mod cpu_budget;
mod front;
mod gigabytes;
mod growth;
mod guest;
mod headroom;
mod host;
mod layout;
mod lead;
mod mmu;
mod numa;
mod pace;
mod payoff;
mod process;
mod queue;
mod regions;
mod reuse;
mod vcpu_groups;
mod windows;

pub(crate) use guest::Guest;
pub(crate) use host::HostState;
pub use layout::Contiguity;
pub(crate) use layout::{Anchor, GIGABYTE, Layout, Mapping, Offset};
pub(crate) use mmu::MmuLoad;
pub use mmu::{Overhead, OverheadSource};
pub(crate) use numa::{NumaPlacement, TableHomes};
pub(crate) use process::{ProcessState, Processes, SCAN_LIMIT};
pub(crate) use queue::InFlight;
pub(crate) use regions::{
    Allowance, Criteria, Hotness, RegionRecord, RegionTable, Slot, Stage, TOP_BUCKET, bucket_of,
};
pub use vcpu_groups::VcpuGroup;
pub(crate) use vcpu_groups::VcpuGroups;
pub(crate) use windows::{OpenWindow, SampleWindows};
