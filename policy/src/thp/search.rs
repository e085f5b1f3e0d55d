//! Scans a process while it grows, to find its fronts, its newly filled regions and the huge faults
//! that it has taken. The sampler's next scan may be a window away.

use hugepaged_types::ScanResult;

use super::prefault::{RETRY, is_busy};
use crate::admission::{SamplingDepth, may_lead_by_faults, may_prefault};
use crate::model::SCAN_LIMIT;
use crate::prelude::*;

/// Each region that a search finds too late costs the program 512 faults. So searches use up to 5%
/// of a core while the CPU budget has plenty saved up, and a quarter of the budget otherwise.
const QUICK_DUTY: DutyCycle = DutyCycle(20);
/// A scan holds up the program's `mmap` and `brk`, so searches that bring it nothing get far less.
const FUTILE_DUTY: DutyCycle = DutyCycle(400);
const BUDGET_DIVISOR: u32 = 4;
const MIN_INTERVAL: Duration = Duration::from_millis(10);
/// A scan that took longer was blocked, not busy.
const MAX_SCAN_COST: Duration = Duration::from_millis(20);
/// Searches go on until this many in a row have found nothing new, each waiting twice as long.
const MAX_MISSES: u32 = 4;

#[derive(Debug, Default)]
pub(super) struct Search {
    cursor: Region,
    /// `None` until a search has found growth.
    misses: Option<u32>,
    is_wanted: bool,
    sent_at: Time,
    not_before: Time,
}

fn is_useful(process: &ProcessState, host: &HostState) -> bool {
    let is_backing_off = process.lead.as_ref().is_some_and(|it| it.wasted.is_waiting(host.now));
    let may_lead = (may_prefault(process, host) && !is_backing_off)
        || (may_lead_by_faults(process, host) && !process.growth.is_distrusted(host.now));
    (may_lead && process.added.has_baseline())
        || (process.reuse.has_credit() && host.sampling_depth(process) == SamplingDepth::Full)
}

impl Search {
    /// The process's RSS has changed.
    pub fn start(&mut self) {
        self.is_wanted = true;
    }

    /// Returns when to poll again, or `None` if the search can be forgotten.
    pub fn poll(&mut self, cx: &mut ProcessContext<'_>) -> Option<Time> {
        let ProcessContext { process, host, out } = cx;
        if host.now < self.not_before {
            return Some(self.not_before);
        }
        if !(self.is_wanted && is_useful(process, host)) {
            return None;
        }
        if !is_busy(process) {
            self.sent_at = host.now;
            let scan = Request::Scan { from: self.cursor, limit: SCAN_LIMIT };
            process.requests.push(scan, Cause::Growth);
            out.dispatch(process.id);
        }
        Some(host.now + RETRY)
    }

    pub fn scanned(
        &mut self,
        scan: &ScanResult,
        has_grown: bool,
        process: &mut ProcessState,
        host: &HostState,
    ) {
        let is_whole = scan.span.end == Region::END;
        self.cursor = if is_whole { Region::FIRST } else { scan.span.end };
        self.misses = if has_grown { Some(0) } else { self.misses.map(|it| it + 1) };
        self.misses.take_if(|misses| *misses >= MAX_MISSES || !host.cpu.has_spare());
        self.is_wanted = !is_whole || self.misses.is_some();

        let cost = host.now.since(self.sent_at).min(MAX_SCAN_COST);
        let wait = match self.misses {
            Some(misses) => QUICK_DUTY.idle_after(cost).max(MIN_INTERVAL) * (1 << misses),
            None if host.cpu.has_spare() => QUICK_DUTY.idle_after(cost),
            None => (host.cpu.time_to_earn(cost * BUDGET_DIVISOR))
                .max(host.cpu.debt())
                .max(host.cpu.crowded_interval(false)),
        };
        process.payoff.note_search(cost);
        let is_futile = !(process.payoff.searches_pay(host.now)
            || process.reuse.has_credit()
            || process.thp_override.grants_huge_faults());
        self.not_before =
            host.now + if is_futile { wait.max(FUTILE_DUTY.idle_after(cost)) } else { wait };
    }
}
