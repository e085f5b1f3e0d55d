//! Changing another process's pages with `process_madvise`.

use hugepaged_types::{Bytes, PAGES_PER_REGION, PromotionRequest, Refusal, Region};
use nix::errno::Errno;

use super::{spread, zeroes};
use crate::frame_flags::FrameFlags;
use crate::nodes::PagesByNode;
use crate::paging::Paging;
use crate::parse::read_text;
use crate::scratch::Scratch;
use crate::sys::{self, Advice};
use crate::{Error, Result, Target};

pub(super) struct Madvise;

/// Separates what concerns the whole process from the kernel's answer for this range.
fn advise(
    target: &Target,
    region: Region,
    length: Bytes,
    advice: Advice,
) -> Result<nix::Result<()>> {
    match sys::process_madvise(target.pidfd(), region.start(), length, advice) {
        Err(Errno::ESRCH) => Err(Error::Gone),
        Err(errno @ (Errno::EPERM | Errno::EACCES | Errno::ENOSYS)) => {
            Err(Error::call("process_madvise")(errno))
        }
        answer => Ok(answer),
    }
}

/// Clears the region's accessed bits. A huge mapping stays whole, as the advice covers all of it.
pub(super) fn mark_cold(target: &Target, region: Region) -> Result<bool> {
    Ok(advise(target, region, Bytes::REGION, Advice::Cold)?.is_ok())
}

/// Whether `MADV_COLD` spares a large folio that base entries map in full. Before Linux 6.10 it does
/// not. If no huge page can be had to try it on, the answer is the cautious one.
pub(super) fn cold_keeps_whole_folios(ourselves: &Target, flags: &FrameFlags) -> Result<bool> {
    let scratch = Scratch::new(PAGES_PER_REGION, 1)?;
    let region = scratch.region();
    let _ = advise(ourselves, region, Bytes::REGION, Advice::Collapse)?;
    scratch.map_by_base_entries()?;
    mark_cold(ourselves, region)?;
    let entries = ourselves.pagemap.region(region)?;
    Ok(flags.large_folios(&entries).iter().any(|folio| folio.is_whole_in(&entries)))
}

/// Advice on our own memory needs no capability, so no probe would show this one missing.
pub(super) fn require_cap_sys_nice() -> Result<()> {
    const CAP_SYS_NICE: u32 = 23;
    let status = read_text("/proc/self/status")?;
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    match effective.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok()) {
        Some(bits) if (bits >> CAP_SYS_NICE) & 1 == 1 => Ok(()),
        _ => Err(Error::Unsupported("needs root (CAP_SYS_NICE)".into())),
    }
}

impl Madvise {
    pub fn probe(ourselves: &Target) -> Result<Self> {
        require_cap_sys_nice()?;
        let scratch = Scratch::new(1, 1)?;
        match advise(ourselves, scratch.region(), Bytes::REGION, Advice::Collapse)? {
            Err(Errno::EINVAL) => Err(Error::Unsupported(
                "MADV_COLLAPSE is refused: it needs Linux 6.1 or later, with THP".into(),
            )),
            // A lack of memory just now says nothing against the call.
            _ => Ok(Self),
        }
    }

    /// If no huge page can be had to try it on, the engine finds out by itself.
    pub fn probe_freeing(&self, ourselves: &Target) -> Result<()> {
        let scratch = Scratch::new(1, 1)?;
        let region = scratch.region();
        let is_split = advise(ourselves, region, Bytes::REGION, Advice::Collapse)?.is_ok()
            && self.demote(ourselves, region)?.is_ok();
        if is_split && ourselves.pagemap.entry(region.page(1))?.is_exclusive() {
            return Err(Error::Unsupported(
                "this kernel splits huge pages without freeing them; that takes Linux 6.12".into(),
            ));
        }
        Ok(())
    }
}

impl Paging for Madvise {
    /// Advice on a part of a huge page makes the kernel split it.
    fn demote(&self, target: &Target, region: Region) -> Result<Result<Option<u16>, Refusal>> {
        Ok(advise(target, region, Bytes::PAGE, Advice::Cold)?.map(|()| None).map_err(|errno| {
            match errno {
                Errno::EINVAL => Refusal::Locked,
                Errno::ENOMEM => Refusal::Unmapped,
                _ => Refusal::Unexplained,
            }
        }))
    }

    fn count_zeroes(&self, target: &Target, region: Region) -> Result<Result<u16, Refusal>> {
        Ok(zeroes::estimate(target, region).ok_or(Refusal::Unreadable))
    }

    fn count_all_zeroes(&self, target: &Target, region: Region) -> Result<Result<u16, Refusal>> {
        Ok(zeroes::count(target, region).ok_or(Refusal::Unreadable))
    }

    fn promote(
        &self,
        target: &Target,
        order: PromotionRequest,
        pages: &PagesByNode,
    ) -> Result<Result<Option<u16>, Refusal>> {
        let region = order.region;
        Ok(spread::keeping_spread(target, region, pages, || collapse(target, region))?
            .map(|()| None))
    }
}

fn collapse(target: &Target, region: Region) -> Result<Result<(), Refusal>> {
    let Err(errno) = advise(target, region, Bytes::REGION, Advice::Collapse)? else {
        return Ok(Ok(()));
    };
    Ok(Err(match errno {
        // ENOMEM also stands for a range that is no longer mapped.
        Errno::ENOMEM if !target.pagemap.region(region)?.iter().any(|e| e.is_present()) => {
            Refusal::Unmapped
        }
        Errno::ENOMEM => Refusal::NoHugePageFree,
        Errno::EBUSY => Refusal::CgroupFull,
        Errno::EAGAIN => Refusal::Pinned,
        _ => Refusal::Unexplained,
    }))
}
