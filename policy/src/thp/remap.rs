//! Gives an object's huge pages a PMD in each process that still maps them by PTEs.
//!
//! On Linux 6.1 a collapse may leave the other mappers their page tables, and on any kernel a fault
//! may race with it.

use crate::admission::{ROUND_LIMIT, may_remap};
use crate::prelude::*;

#[derive(Debug, Default)]
pub(crate) struct Remapper {
    /// The regions that the last scans found mapped by PTEs, in descending order.
    regions: Vec<Region>,
    refusals: Backoff,
}

impl ProcessTask for Remapper {
    fn due(&self, object: &ProcessState, host: &HostState) -> Option<Time> {
        (!self.regions.is_empty() && may_remap(object, host)).then(|| self.refusals.until())
    }

    fn poll(&mut self, _: &mut ProcessContext<'_>) -> Option<Request> {
        let batch = self.regions.drain(self.regions.len().saturating_sub(ROUND_LIMIT)..);
        Some(Request::Remap(batch.rev().collect()))
    }

    fn on_reply(&mut self, done: &Completion<'_>, cx: &mut ProcessContext<'_>) {
        if matches!(done.reply, Reply::Remapped(1..)) {
            self.refusals.succeed(cx.host.now);
            // A scan looks at a few of the mappers, so the next may find more.
            cx.out.announce(Change::Regions(cx.process.id));
        } else {
            self.refusals.fail(cx.host.now);
        }
    }

    fn observe(&mut self, reply: &Reply, cx: &mut ProcessContext<'_>) {
        if let Reply::Scanned(scan) = reply {
            self.regions.retain(|&region| !scan.span.contains(region));
            let found = scan.regions.iter().filter(|it| it.is_pte_mapped && it.exclusion.is_none());
            self.regions.extend(found.map(|sample| sample.region));
            self.regions.sort_unstable_by(|a, b| b.cmp(a));
        }
        // The kernel itself splits and frees a huge page that a hole is punched in.
        cx.process.regions.take_transitions();
    }
}
