//! Requests that concern physical memory rather than a process.

use std::path::Path;

use hugepaged_types::{
    Census, EvacuationStep, FrameReply, FrameRequest, Gigabyte, GigabyteId, Node, ReservedBlocks,
    StepResult,
};

use crate::backend::needs_shim;
use crate::{Backend, Result, host, transfer};

pub(crate) trait Frames: Send + Sync {
    fn gigabytes(&self) -> Result<Vec<Gigabyte>>;
}

/// What is held goes back to the kernel under pressure, and when the backend is dropped.
pub(crate) trait Reserving: Send + Sync {
    fn evacuate(&self, step: &EvacuationStep) -> Result<StepResult>;

    fn zero(&self, gigabyte: GigabyteId, blocks: u16) -> Result<ReservedBlocks>;

    fn release(&self, gigabyte: GigabyteId) -> Result<ReservedBlocks>;

    fn stock(&self, node: Node, blocks: u16, zero: u16) -> Result<ReservedBlocks>;
}

impl Backend {
    /// Blocks while the kernel looks at every frame.
    pub fn gigabytes(&self) -> Result<Vec<Gigabyte>> {
        self.frames.gigabytes()
    }

    /// Blocks for as long as the kernel does.
    pub fn execute_on_frames(&self, request: &FrameRequest) -> FrameReply {
        self.try_on_frames(request).unwrap_or_else(|error| FrameReply::Failed(error.into()))
    }

    fn try_on_frames(&self, request: &FrameRequest) -> Result<FrameReply> {
        let reserve = || self.reserving.as_deref().ok_or_else(needs_shim);
        Ok(match *request {
            FrameRequest::Count => FrameReply::Counted(Census {
                gigabytes: self.gigabytes()?,
                zones: host::read_node_ranges(Path::new("/"))?,
            }),
            FrameRequest::Evacuate(ref step) => FrameReply::Evacuated(reserve()?.evacuate(step)?),
            FrameRequest::Zero { gigabyte, blocks } => {
                FrameReply::Reserved(reserve()?.zero(gigabyte, blocks)?)
            }
            FrameRequest::Release(gigabyte) => FrameReply::Reserved(reserve()?.release(gigabyte)?),
            FrameRequest::ReserveBlocks { node, blocks, zero } => {
                FrameReply::Reserved(reserve()?.stock(node, blocks, zero)?)
            }
            FrameRequest::PoolTables(size) => FrameReply::TablePool(self.pool_tables(size)?),
            FrameRequest::ZeroFreePages { from, blocks } => {
                FrameReply::FreePagesZeroed(self.scrub(from, blocks)?)
            }
            FrameRequest::PoolGroups(ref resize) => {
                FrameReply::GroupPool(self.pool_groups(resize.as_ref())?)
            }
            FrameRequest::ListCpus => FrameReply::Cpus(host::online_cpus(Path::new("/"))?),
            FrameRequest::TimeTransfers(ref pairs) => {
                FrameReply::Transfers(transfer::time_transfers(pairs))
            }
        })
    }
}
