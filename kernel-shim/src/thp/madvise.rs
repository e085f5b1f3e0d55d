//! The stock kernel's mechanism: `MADV_COLLAPSE` and `MADV_COLD`, through `process_madvise`.

use hugepaged_types::{Bytes, PromotionRequest, Refusal, Region};
use nix::errno::Errno;

use super::mechanism::{ReportedPages, ThpMechanism};
use super::zero_filled;
use crate::process::privileges;
use crate::scratch::Scratch;
use crate::sys::Advice;
use crate::{Error, Outcome, Process, Result};

pub(crate) struct Madvise;

impl Madvise {
    /// Returns whether the kernel also collapses memory that has no writable page.
    pub fn probe(ourselves: &Process) -> Result<bool> {
        privileges::require_cap_sys_nice()?;
        let collapse =
            |it: &Scratch| ourselves.madvise(it.region(), Bytes::REGION, Advice::Collapse);
        if collapse(&Scratch::new(1, 1)?.sealed()?)?.is_ok() {
            return Ok(true);
        }
        match collapse(&Scratch::new(1, 1)?)? {
            Err(Errno::EINVAL) => Err(Error::Unsupported(
                "MADV_COLLAPSE is refused: it needs Linux 6.1 or later, with THP".into(),
            )),
            // A lack of memory just now does not mean that the call is unsupported.
            _ => Ok(false),
        }
    }

    /// Fails if a split keeps zero-filled pages. If no huge page can be allocated to try it on, the
    /// probe passes, and the engine finds out by itself.
    pub fn probe_freeing(&self, ourselves: &Process) -> Result<()> {
        let scratch = Scratch::new(1, 1)?;
        let region = scratch.region();
        let is_split = ourselves.madvise(region, Bytes::REGION, Advice::Collapse)?.is_ok()
            && self.split(ourselves, region)?.is_ok();
        if is_split && ourselves.pagemap.entry(region.page(1))?.is_exclusive() {
            return Err(Error::Unsupported(
                "this kernel splits huge pages without freeing them; that takes Linux 6.12".into(),
            ));
        }
        Ok(())
    }
}

pub(crate) fn refusal_of_collapse(errno: Errno) -> Refusal {
    match errno {
        Errno::ENOMEM => Refusal::NoHugePageFree,
        Errno::EBUSY => Refusal::CgroupFull,
        Errno::EAGAIN => Refusal::Pinned,
        _ => Refusal::Unexplained,
    }
}

impl ThpMechanism for Madvise {
    fn collapse(&self, process: &Process, request: PromotionRequest) -> Result<ReportedPages> {
        let region = request.region;
        Ok(match process.madvise(region, Bytes::REGION, Advice::Collapse)? {
            Ok(()) => Ok(None),
            // ENOMEM also stands for a range that is no longer mapped.
            Err(Errno::ENOMEM)
                if !process.pagemap.region(region)?.iter().any(|it| it.is_present()) =>
            {
                Err(Refusal::Unmapped)
            }
            Err(errno) => Err(refusal_of_collapse(errno)),
        })
    }

    fn ignores_mempolicy(&self) -> bool {
        true
    }

    /// `MADV_COLD` on a part of a huge page makes the kernel split it.
    fn split(&self, process: &Process, region: Region) -> Result<ReportedPages> {
        Ok(match process.madvise(region, Bytes::PAGE, Advice::Cold)? {
            Ok(()) => Ok(None),
            Err(Errno::EINVAL) => Err(Refusal::Locked),
            Err(Errno::ENOMEM) => Err(Refusal::Unmapped),
            Err(_) => Err(Refusal::Unexplained),
        })
    }

    fn count_zeroes(&self, process: &Process, region: Region, is_exact: bool) -> Result<Outcome> {
        let count = if is_exact { zero_filled::count } else { zero_filled::estimate };
        Ok(count(process, region).ok_or(Refusal::Unreadable))
    }
}
