//! When to look at a process, and whose accessed bits to clear.
//!
//! Reading page tables is nearly free, while each cleared bit costs the process a slow access. So a
//! pass scans everything, then opens a window on just the regions whose heat is in doubt, plus a
//! small random share of the rest.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use hugepaged_types::{Access, Region, RegionSample, Request, ScanResult};

use crate::regions::{Criteria, Record, RegionTable, TOP_BUCKET, bucket_of};
use crate::{Sampling, Time};

/// Regions in one scan, and in one window. These bound the work of a step.
pub(crate) const SCAN_LIMIT: usize = 4096;
const WINDOW_LIMIT: usize = 2048;
/// A pass samples one in this many of the regions whose heat is known, and at least a few.
const ROUTINE_SHARE: usize = 16;
const ROUTINE_MINIMUM: usize = 8;
/// A region is not sampled again by routine sooner than this many windows.
const FRESH_WINDOWS: u32 = 5;
/// A window that differs this much from the average shows a change of phase.
const SURPRISE: u16 = 128;
/// Regions whose verdict is clear early need not wait for the window's end: counts only rise.
const READS_PER_WINDOW: u32 = 5;

const FAST_INTERVAL: Duration = Duration::from_millis(100);
/// Past this age a process that keeps changing is looked at less eagerly.
const YOUTH: Duration = Duration::from_secs(30);
/// Rests last at least this many times as long as the pass's scans took.
const FAST_REST_FACTOR: u32 = 10;
const STEADY_REST_FACTOR: u32 = 200;
/// A scan that took longer was blocked, not busy.
const MAX_SCAN_COST: Duration = Duration::from_millis(100);

/// How far accessed bits may be disturbed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Depth {
    ScanOnly,
    RandomShare,
    Full,
}

pub(crate) struct Context<'a> {
    pub settings: &'a Sampling,
    pub criteria: Criteria,
    pub depth: Depth,
    /// The process is only watched, so clearing must split nothing.
    pub no_split: bool,
    /// The longest rest, stretched on hosts with many processes.
    pub steady_interval: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Resting,
    ScanResult,
    Clear,
    Read { opened: Time },
}

/// What a window has left in doubt so far.
#[derive(Debug)]
struct OpenWindow {
    opened: Time,
    next_read: Time,
    regions: Vec<Region>,
}

#[derive(Debug)]
pub(crate) struct Sampler {
    phase: Phase,
    due: Time,
    cursor: Region,
    /// The regions of the window being gathered or sampled, in address order.
    window: Vec<Region>,
    /// Confirmations do not wait for these.
    still_open: VecDeque<OpenWindow>,
    interval: Duration,
    changed: bool,
    /// Passes for which every huge page is sampled, since one was found unused.
    alert_passes: u8,
    rested_at: Time,
    /// What the scans of this pass have taken, or those of the last while resting.
    cost: Duration,
    born: Time,
    random: fastrand::Rng,
}

/// Whether the count after that share of a window is hot already, and on course to repeat the last.
fn confirms_early(record: &Record, pages: u16, share: f64, hot_pages: u16) -> bool {
    let awaits_confirmation = record.warmth.is_some() && record.is_hot().is_none();
    let is_on_course = f64::from(pages) >= f64::from(record.coverage) * share;
    awaits_confirmation && pages >= hot_pages && is_on_course
}

impl Sampler {
    pub fn new(seed: u64, now: Time) -> Self {
        Self {
            phase: Phase::Resting,
            due: now,
            cursor: Region::FIRST,
            window: Vec::new(),
            still_open: VecDeque::new(),
            interval: FAST_INTERVAL,
            changed: false,
            alert_passes: 0,
            rested_at: now,
            cost: Duration::ZERO,
            born: now,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn due(&self) -> Time {
        self.due
    }

    /// Whether the region's accessed bits are in use by a window.
    pub fn is_watching(&self, region: Region) -> bool {
        let others = self.still_open.iter().map(|open| &open.regions);
        others.chain([&self.window]).any(|regions| regions.binary_search(&region).is_ok())
    }

    /// Something has changed, so end a long rest early.
    pub fn hasten(&mut self, context: &Context<'_>) {
        if self.phase == Phase::Resting {
            self.interval = self.fast_interval(context);
            self.due = self.due.min(self.rested_at + self.interval);
        } else {
            self.changed = true;
        }
    }

    /// To be called when due.
    pub fn request(&mut self, context: &Context<'_>) -> Request {
        if self.phase == Phase::Clear && context.depth == Depth::ScanOnly {
            self.window.clear();
            self.still_open.clear();
            self.cursor = Region::FIRST;
            self.phase = Phase::ScanResult;
        }
        if self.phase == Phase::Resting {
            self.cost = Duration::ZERO;
        }
        match self.phase {
            Phase::Resting | Phase::ScanResult => {
                self.phase = Phase::ScanResult;
                Request::Scan { from: self.cursor, limit: SCAN_LIMIT }
            }
            Phase::Clear if context.no_split => Request::ClearAccessedNoSplit(self.window.clone()),
            Phase::Clear => Request::ClearAccessed(self.window.clone()),
            Phase::Read { .. } => Request::ReadAccessed(self.window.clone()),
        }
    }

    pub fn scanned(
        &mut self,
        scan: &ScanResult,
        took: Duration,
        regions: &mut RegionTable,
        context: &Context<'_>,
    ) {
        self.cost += took.min(MAX_SCAN_COST);
        self.changed |= regions.merge(scan.span, &scan.regions, &context.criteria);
        self.cursor = scan.span.end;
        for sample in &scan.regions {
            let Some(slot) = regions.find(sample.region) else { continue };
            if sample.access == Access::Touched(0) {
                let now = context.criteria.now;
                regions.update(slot, &context.criteria, |record| record.cleared_at = now.into());
            }
            if self.wants_window(regions.get(slot), sample.access, regions.len(), context) {
                self.window.push(sample.region);
                if self.window.len() == WINDOW_LIMIT {
                    self.cursor = sample.region.next();
                    break;
                }
            }
        }
        if self.cursor == Region::END || self.window.len() == WINDOW_LIMIT {
            self.advance(context);
        }
    }

    fn wants_window(
        &mut self,
        record: &Record,
        access: Access,
        total: usize,
        context: &Context<'_>,
    ) -> bool {
        if context.depth == Depth::ScanOnly || !record.is_worth_sampling(&context.criteria) {
            return false;
        }
        let Sampling { window, hot_pages, .. } = *context.settings;
        let age = context.criteria.now.since(record.cleared_at.time());
        let in_doubt = match (record.is_hot(), access) {
            (None, _) => true,
            _ if record.lacks_proof(&context.criteria) => true,
            // Bits only accumulate, so they bound what any window since would have shown.
            (Some(false), Access::Touched(pages)) if pages < hot_pages => return false,
            (Some(false), Access::Touched(pages)) => {
                let hot_by_now = f64::from(hot_pages) * age.div_duration_f64(window);
                f64::from(pages) >= hot_by_now.min(0.9 * f64::from(record.resident))
            }
            (Some(true), Access::Touched(pages)) => pages < hot_pages,
            (Some(_), _) => false,
        };
        if in_doubt && context.depth == Depth::Full {
            return true;
        }
        let is_stale = record.warmth.is_none() || age >= window * FRESH_WINDOWS;
        let one_in = (total / ROUTINE_MINIMUM).clamp(1, ROUTINE_SHARE);
        is_stale && (self.random.usize(..one_in) == 0 || (record.huge && self.alert_passes > 0))
    }

    pub fn cleared(
        &mut self,
        cleared: Vec<Region>,
        regions: &mut RegionTable,
        context: &Context<'_>,
    ) {
        let now = context.criteria.now;
        for &region in &cleared {
            regions
                .update_region(region, &context.criteria, |record| record.cleared_at = now.into());
        }
        self.window.clear();
        self.keep_open(now, cleared, context);
        self.advance(context);
    }

    fn keep_open(&mut self, opened: Time, regions: Vec<Region>, context: &Context<'_>) {
        if !regions.is_empty() {
            let window = context.settings.window;
            let next_read = (context.criteria.now + window / READS_PER_WINDOW).min(opened + window);
            self.still_open.push_back(OpenWindow { opened, next_read, regions });
        }
    }

    pub fn read(
        &mut self,
        samples: &[RegionSample],
        regions: &mut RegionTable,
        context: &Context<'_>,
    ) {
        let Phase::Read { opened } = self.phase else { return };
        let now = context.criteria.now;
        let closes = opened + context.settings.window;
        let share = now.since(opened).div_duration_f64(context.settings.window);
        let mut in_doubt = Vec::new();
        self.window.clear();
        for sample in samples {
            let Some(slot) = regions.find(sample.region) else { continue };
            regions.update(slot, &context.criteria, |record| {
                record.observe(sample, now);
                let Access::Touched(mut pages) = sample.access else { return };
                if now < closes && bucket_of(pages) < TOP_BUCKET {
                    if !confirms_early(record, pages, share, context.settings.hot_pages) {
                        return in_doubt.push(sample.region);
                    }
                    pages = pages.max(record.coverage);
                }
                let is_surprise = if record.huge {
                    record.is_hot() == Some(pages == 0)
                } else {
                    record.warmth.is_some() && record.coverage.abs_diff(pages) >= SURPRISE
                };
                self.changed |= is_surprise;
                if is_surprise && record.huge {
                    self.alert_passes = 2;
                }
                record.count_window(pages, context.settings.hot_pages);
                // Cold takes one window and hot two, so a share that is not confirmed looks cold.
                if record.is_hot().is_none() {
                    self.window.push(sample.region);
                }
            });
        }
        self.keep_open(opened, in_doubt, context);
        self.advance(context);
    }

    /// Abandons the pass.
    pub fn failed(&mut self, context: &Context<'_>) {
        self.window.clear();
        self.still_open.clear();
        self.changed = false;
        self.cursor = Region::END;
        self.advance(context);
    }

    fn advance(&mut self, context: &Context<'_>) {
        let now = context.criteria.now;
        self.due = now;
        if !self.window.is_empty() {
            self.phase = Phase::Clear;
        } else if let Some(open) = self.still_open.pop_front() {
            self.window = open.regions;
            self.phase = Phase::Read { opened: open.opened };
            self.due = now.max(open.next_read);
        } else if self.cursor != Region::END {
            self.phase = Phase::ScanResult;
        } else {
            let fast = self.fast_interval(context);
            let steady = context.steady_interval.max(fast).max(self.cost * STEADY_REST_FACTOR);
            let next = if mem::take(&mut self.changed) { fast } else { self.interval * 2 };
            self.interval = next.clamp(fast, steady);
            self.alert_passes = self.alert_passes.saturating_sub(1);
            self.phase = Phase::Resting;
            self.cursor = Region::FIRST;
            (self.window, self.still_open) = Default::default();
            self.rested_at = now;
            self.due = now + self.interval;
        }
    }

    fn fast_interval(&self, context: &Context<'_>) -> Duration {
        let is_young = context.criteria.now.since(self.born) < YOUTH;
        let floor = match context.depth {
            Depth::Full if is_young => FAST_INTERVAL,
            Depth::Full => FAST_INTERVAL * 5,
            Depth::RandomShare => context.steady_interval / 2,
            Depth::ScanOnly => context.steady_interval / 8,
        };
        floor.max(self.cost * FAST_REST_FACTOR)
    }
}
