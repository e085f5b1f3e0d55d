//! The capabilities of our own process.

use crate::parse::{read_text, text_field};
use crate::{Error, Result};

/// `process_madvise` on our own memory needs no capability, so no probe would find it missing.
pub(crate) fn require_cap_sys_nice() -> Result<()> {
    const CAP_SYS_NICE: u32 = 23;
    let status = read_text("/proc/self/status")?;
    match u64::from_str_radix(text_field(&status, "CapEff"), 16) {
        Ok(bits) if (bits >> CAP_SYS_NICE) & 1 == 1 => Ok(()),
        _ => Err(Error::Unsupported("needs root (CAP_SYS_NICE)".into())),
    }
}
