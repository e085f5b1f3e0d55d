//! The tasks that arrange physical memory. They share one plan of what each gigabyte holds.

mod anchors;
mod coalescing;
mod compaction;
mod evacuation;
mod gigantic;
mod phys_map;
mod plan;
mod reserve;
mod task;

pub(crate) use coalescing::Coalescer;
pub(crate) use compaction::Compactor;
pub(crate) use gigantic::{PudCollapser, note_gigabytes};
pub(crate) use plan::Plan;
pub(crate) use reserve::Reserve;
pub(crate) use task::{FrameCompletion, FrameContext, FrameTask};
