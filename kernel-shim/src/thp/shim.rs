//! The patched kernel's mechanism, which can collapse into a chosen block and without reclaim.

use hugepaged_mmshim::abi;
use hugepaged_types::{Destination, PromotionRequest, Refusal, Region, Span};

use super::mechanism::{ReportedPages, ThpMechanism};
use crate::shim::{item_at, outcome_of};
use crate::{Outcome, Process, Result, Shim};

fn pages_of(item: abi::Item) -> ReportedPages {
    outcome_of(item.status).map(|()| Some(item.pages))
}

impl ThpMechanism for Shim {
    fn collapse(&self, process: &Process, request: PromotionRequest) -> Result<ReportedPages> {
        let item = abi::Item { max_holes: request.max_holes, ..item_at(request.region) };
        let flags = if request.may_reclaim { 0 } else { abi::PROMOTE_NO_RECLAIM };
        match request.site {
            Destination::Anywhere => {}
            Destination::Held(block) => {
                return self.place(process, item, block, flags).map(pages_of);
            }
            Destination::Preferred(block) => {
                let placed =
                    pages_of(self.place(process, item, block, flags | abi::PLACE_CLAIM)?);
                if placed.is_ok() {
                    return Ok(placed);
                }
            }
        }
        let mut items = [item];
        self.call("MMSHIM_IOC_PROMOTE", process, |it, fd| it.promote(fd, &mut items, flags))?;
        Ok(pages_of(items[0]))
    }

    fn ignores_mempolicy(&self) -> bool {
        false
    }

    fn split(&self, process: &Process, region: Region) -> Result<ReportedPages> {
        let mut items = [item_at(region)];
        self.call("MMSHIM_IOC_DEMOTE", process, |device, fd| device.demote(fd, &mut items))?;
        Ok(pages_of(items[0]))
    }

    fn count_zeroes(&self, process: &Process, region: Region, _is_exact: bool) -> Result<Outcome> {
        let (reports, _) = self.scan_span(process, Span::single(region), abi::SCAN_ZEROES, 1)?;
        Ok(reports.first().map(|report| report.zero).ok_or(Refusal::Unmapped))
    }
}
