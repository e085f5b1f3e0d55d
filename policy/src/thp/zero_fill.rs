//! Counts the zero pages in a process's huge pages, to learn how many are filled holes.
//!
//! This runs only while `max_added_rss` holds something back, or has been overrun because the
//! process has shrunk. Then the emptiest huge pages are split.

use crate::admission::admit_split;
use crate::model::SCAN_LIMIT;
use crate::prelude::*;

/// Huge pages counted by one request, and split by one.
const BATCH: usize = 32;
/// A smaller overrun is not worth a huge page.
const TOLERANCE: Bytes = Bytes::mib(1);
/// Counting uses 5% of a core unless it is urgent, and 0.2% while it keeps finding nothing new.
const DUTY: DutyCycle = DutyCycle(20);
const IDLE_DUTY: DutyCycle = DutyCycle(500);
/// A count that took longer was blocked, not busy.
const MAX_COST: Duration = Duration::from_millis(50);
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const MAX_INTERVAL: Duration = Duration::from_secs(60);

/// One pass over the huge pages that may hold filled holes.
#[derive(Debug, Default)]
struct Pass {
    cursor: Region,
    cost: Duration,
    worst_before: Bytes,
    holes: Vec<(u16, Region)>,
}

#[derive(Debug, Default)]
pub(crate) struct ZeroFillCheck {
    pass: Option<Box<Pass>>,
    next_request: Time,
    /// The next pass waits for this, unless there is more to count or to give back than after the last.
    next_pass: Time,
    interval: Duration,
    unchecked_after_pass: Bytes,
    overrun_after_pass: Bytes,
    /// The huge pages with holes that the last pass found, the emptiest last.
    to_split: Vec<(u16, Region)>,
}

fn overrun_of(process: &ProcessState) -> Bytes {
    process.added.overrun(&process.holdings())
}

fn can_give_back(process: &ProcessState, host: &HostState) -> bool {
    host.splits(process) && host.kernel.splitting_frees
}

fn is_wanted(process: &ProcessState, host: &HostState) -> bool {
    let cap_holds_back = process.regions.bytes_in(State::AddedRss) > Bytes::ZERO
        || process.thp_override.fault_limit.is_some();
    (cap_holds_back && host.inactive_reason(process).is_none())
        || (can_give_back(process, host) && overrun_of(process) > TOLERANCE)
        || (process.added.is_check_awaited && !host.is_paused())
}

impl ProcessTask for ZeroFillCheck {
    fn due(&self, process: &ProcessState, host: &HostState) -> Option<Time> {
        let has_work = self.pass.is_some() || process.holdings().at_worst() > Bytes::ZERO;
        if !(has_work
            && host.kernel.can_promote
            && !process.unreachable
            && !process.is_racing()
            && is_wanted(process, host))
        {
            return None;
        }
        let is_urgent = self.pass.is_some()
            || process.added.is_check_awaited
            || process.regions.totals.unchecked > self.unchecked_after_pass
            || overrun_of(process) > self.overrun_after_pass + TOLERANCE;
        Some(if is_urgent { self.next_request } else { self.next_request.max(self.next_pass) })
    }

    fn poll(&mut self, cx: &mut ProcessContext<'_>) -> Option<Request> {
        let (regions, holdings) = (&cx.process.regions, cx.process.holdings());
        // Past this, more zero pages would change no decision.
        let wants_unchecked =
            regions.totals.added <= holdings.cap(Bytes::ZERO).max(cx.process.added.filled());
        let pass = self.pass.get_or_insert_with(|| {
            Box::new(Pass { worst_before: holdings.at_worst(), ..Pass::default() })
        });
        let mut records = regions.iter_from(pass.cursor).map(|(_, record)| record);
        let due = records.by_ref().take(SCAN_LIMIT).filter(|record| {
            record.is_huge()
                && !record.shared
                && !cx.process.lead.as_ref().is_some_and(|lead| lead.holds(record.region))
                && (record.added > 0 || (wants_unchecked && record.is_unchecked()))
        });
        let batch = due.take(BATCH).map(|record| record.region).collect();
        pass.cursor = records.next().map_or(Region::END, |record| record.region);
        Some(Request::CountAllZeroes(batch))
    }

    fn on_reply(&mut self, done: &Completion<'_>, cx: &mut ProcessContext<'_>) {
        let ProcessContext { process, host, out } = cx;
        let Some(mut pass) = self.pass.take() else { return };
        let mut renews_lead = false;
        if let Reply::Zeroes(counts) = done.reply {
            let criteria = host.criteria(process);
            let before = (process.regions.totals.unchecked, process.holdings().at_worst());
            for count in counts {
                process
                    .regions
                    .update_region(count.region, &criteria, |it| it.note_zeroes(count.pages));
                if let Ok(zeroes @ 1..) = count.pages {
                    pass.holes.push((zeroes, count.region));
                }
            }
            let proved = process.added.faults_checked(before, &process.regions);
            // Each page that proves full makes room for a fault, which saves more than a count costs.
            renews_lead = proved * 2 > Bytes::regions(counts.len() as u64);
        }
        let cost = done.took.min(MAX_COST);
        pass.cost += cost;
        let is_urgent = renews_lead
            || overrun_of(process) > TOLERANCE + process.added.lead_allowance
            || process.added.is_check_awaited;
        self.next_request = host.now + if is_urgent { cost } else { DUTY.idle_after(cost) };
        if pass.cursor != Region::END {
            self.pass = Some(pass);
            return;
        }
        self.end_pass(*pass, process, host.now);
        if process.room_for_holes() > Bytes::ZERO {
            out.announce(Change::Regions(process.id));
        }
    }

    /// Splits the next huge pages for an overrun that the last pass has confirmed.
    fn observe(&mut self, _: &Reply, cx: &mut ProcessContext<'_>) {
        let ProcessContext { process, host, .. } = cx;
        if !can_give_back(process, host) || process.requests.has(|cause| cause == Cause::AddedRss) {
            return;
        }
        let filled = process.added.filled();
        let confirmed = filled.min(process.regions.totals.added);
        let mut overrun = confirmed.saturating_sub(process.holdings().cap(filled));
        let mut splits = 0;
        while overrun > TOLERANCE
            && splits < BATCH
            && let Some((zeroes, region)) = self.to_split.pop()
        {
            overrun = overrun.saturating_sub(Bytes::pages(zeroes));
            admit_split(Cause::AddedRss, region, process, host);
            splits += 1;
        }
        if splits == 0 {
            self.to_split = Vec::new();
            self.overrun_after_pass = self.overrun_after_pass.min(overrun_of(process));
        }
    }
}

impl ZeroFillCheck {
    fn end_pass(&mut self, mut pass: Pass, process: &mut ProcessState, now: Time) {
        let has_made_room = process.holdings().at_worst() + Bytes::REGION <= pass.worst_before;
        self.interval = if has_made_room {
            MIN_INTERVAL
        } else {
            (self.interval * 2)
                .clamp(MIN_INTERVAL, MAX_INTERVAL)
                .max(IDLE_DUTY.idle_after(pass.cost))
        };
        self.next_pass = now + self.interval;
        self.unchecked_after_pass = process.regions.totals.unchecked;
        self.overrun_after_pass = overrun_of(process);
        process.added.is_check_awaited = false;
        pass.holes.sort_unstable();
        self.to_split = pass.holes;
    }
}
