//! The conditions that a region's state is judged under.

use hugepaged_types::Bytes;

use crate::interface::State;
use crate::time::Time;

/// What a region must meet to be promoted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Criteria {
    pub now: Time,
    pub min_resident: u16,
    pub needs_heat: bool,
    pub dry_run: bool,
    pub may_reclaim: bool,
    /// Budget or memory is short, so it matters which huge pages are still in use.
    pub watch_huge: bool,
    /// Huge pages may be copied into a 1 GiB page, so their heat must not be taken on trust.
    pub prove_huge: bool,
    /// Holes in guest RAM may be ballooned pages, so they are never filled.
    pub is_guest: bool,
    pub allowance: Allowance,
}

/// The most that promotions may add to a process, and the reason to give past that.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allowance {
    pub bytes: Bytes,
    pub reason: State,
}

impl Allowance {
    pub fn tighten(&mut self, bytes: Bytes, reason: State) {
        if bytes < self.bytes {
            *self = Self { bytes, reason };
        }
    }
}
