//! The calls by which a kernel collapses and splits huge pages.

use hugepaged_types::{PromotionRequest, Region};

use crate::{Outcome, Process, Result};

/// The pages that an action filled or freed, if the kernel tells.
pub(crate) type ReportedPages = Outcome<Option<u16>>;

pub(crate) trait ThpMechanism: Send + Sync {
    fn collapse(&self, process: &Process, request: PromotionRequest) -> Result<ReportedPages>;

    /// Whether a collapse picks its NUMA node without regard to the memory policy.
    fn ignores_mempolicy(&self) -> bool;

    fn split(&self, process: &Process, region: Region) -> Result<ReportedPages>;

    /// Counts the zero-filled pages of a private huge page, perhaps by a sample unless `is_exact`.
    fn count_zeroes(&self, process: &Process, region: Region, is_exact: bool) -> Result<Outcome>;
}
