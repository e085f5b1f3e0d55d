//! Overrides the host's THP settings for one process: the page size at first touch, and khugepaged.

use hugepaged_mmshim::abi;
use hugepaged_types::{FaultSize, ThpOverride};

use crate::shim::process_error;
use crate::{Process, Result, Shim};

/// Under a limit on huge faults, returns how many have been granted.
pub(crate) fn apply(shim: &Shim, process: &Process, settings: ThpOverride) -> Result<Option<u32>> {
    process.ensure_alive()?;
    let device = shim.device()?;
    let fault = match settings.fault {
        None => 0,
        Some(FaultSize::Base) => abi::GOVERN_FAULT_BASE,
        Some(FaultSize::Huge) => abi::GOVERN_FAULT_HUGE,
        Some(FaultSize::Gigantic) => abi::GOVERN_FAULT_GIGANTIC,
    };
    let khugepaged = if settings.excludes_khugepaged { abi::GOVERN_NO_KHUGEPAGED } else { 0 };
    let pool = if settings.pools_tables { abi::GOVERN_POOL_TABLES } else { 0 };
    let flags = fault | khugepaged | pool;
    let granted = match settings.fault_limit {
        Some(limit) => device.govern_limited(process.pidfd(), flags, limit).map(Some),
        None => device.govern(process.pidfd(), flags).map(|()| None),
    };
    granted.map_err(process_error("MMSHIM_IOC_GOVERN"))
}
