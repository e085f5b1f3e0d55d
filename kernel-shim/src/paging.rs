//! The ways in which a backend can change a process's page sizes.

use hugepaged_types::{Placement, PromotionRequest, Refusal, Region, ThpOverride};

use crate::nodes::PagesByNode;
use crate::{Result, Target};

/// On success, actions give the pages that they filled or freed, if the kernel tells.
pub(crate) trait Paging: Send + Sync {
    /// `pages` is empty on a host with one node.
    fn promote(
        &self,
        target: &Target,
        order: PromotionRequest,
        pages: &PagesByNode,
    ) -> Result<Result<Option<u16>, Refusal>>;

    fn demote(&self, target: &Target, region: Region) -> Result<Result<Option<u16>, Refusal>>;

    /// The region is a private huge page. The count may come from a sample.
    fn count_zeroes(&self, target: &Target, region: Region) -> Result<Result<u16, Refusal>>;

    fn count_all_zeroes(&self, target: &Target, region: Region) -> Result<Result<u16, Refusal>>;
}

/// Huge pages at chosen frames, and the 1 GiB pages that are made of them.
pub(crate) trait Placing: Send + Sync {
    fn place(&self, target: &Target, placement: Placement) -> Result<Result<(), Refusal>>;

    /// As `place`, in one batch. Each result is the pages that our host moved.
    fn trade(&self, target: &Target, placements: &[Placement])
    -> Result<Vec<Result<u16, Refusal>>>;

    fn attach(&self, target: &Target, head: Region) -> Result<Result<(), Refusal>>;

    fn detach(&self, target: &Target, head: Region) -> Result<Result<(), Refusal>>;
}

pub(crate) trait Governing: Send + Sync {
    /// Under a limit on faults, returns how many have been granted.
    fn govern(&self, target: &Target, governance: ThpOverride) -> Result<Option<u32>>;
}
