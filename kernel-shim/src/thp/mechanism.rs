//! The calls by which a kernel collapses and splits huge pages.

use hugepaged_types::{PromotionRequest, Region};

use crate::Result;
use crate::batch::Outcome;
use crate::process::Process;

pub(crate) trait ThpMechanism: Send + Sync {
    /// Returns the holes that were filled, if the kernel tells.
    fn collapse(
        &self,
        process: &Process,
        request: PromotionRequest,
    ) -> Result<Outcome<Option<u16>>>;

    /// Whether a collapse picks its NUMA node without regard to the memory policy.
    fn ignores_mempolicy(&self) -> bool;

    /// Returns the zero-filled pages that were freed, if the kernel tells.
    fn split(&self, process: &Process, region: Region) -> Result<Outcome<Option<u16>>>;

    /// Counts the zero-filled pages of a private huge page, perhaps by a sample unless `is_exact`.
    fn count_zeroes(&self, process: &Process, region: Region, is_exact: bool) -> Result<Outcome>;
}
