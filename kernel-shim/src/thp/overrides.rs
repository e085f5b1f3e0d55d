//! Overrides the host's THP settings for one process: the page size at first touch, khugepaged, and
//! the alignment of shared memory.

use hugepaged_mmshim::abi;
use hugepaged_types::{FaultSize, ThpOverride};

use crate::{Context, Process, Result, Shim};

/// Under a limit on huge faults, returns how many have been granted.
pub(crate) fn apply(cx: &Context<'_>, settings: ThpOverride) -> Result<Option<u32>> {
    let fault = match settings.fault {
        None => 0,
        Some(FaultSize::Base) => abi::GOVERN_FAULT_BASE,
        Some(FaultSize::Huge) => abi::GOVERN_FAULT_HUGE,
        Some(FaultSize::Gigantic) => abi::GOVERN_FAULT_GIGANTIC,
    };
    let takeover = abi::GOVERN_NO_KHUGEPAGED | abi::GOVERN_ALIGN_SHMEM;
    let takeover = if settings.excludes_khugepaged { takeover } else { 0 };
    let pool = if settings.pools_tables { abi::GOVERN_POOL_TABLES } else { 0 };
    let flags = fault | takeover | pool;
    cx.ioctl("MMSHIM_IOC_GOVERN", |device, fd| match settings.fault_limit {
        Some(limit) => device.govern_limited(fd, flags, limit).map(Some),
        None => device.govern(fd, flags).map(|()| None),
    })
}

/// Holds through `fork` and `exec`, unlike the other overrides.
pub(crate) fn align_shared_memory(shim: &Shim, process: &Process) -> Result<()> {
    shim.call("MMSHIM_IOC_GOVERN", process, |device, fd| device.govern(fd, abi::GOVERN_ALIGN_SHMEM))
}
