//! Scans a process, and finds its hot regions by their accessed bits.
//!
//! Reading page tables is nearly free, while each cleared bit costs the process a slow access. So a
//! pass scans everything, then opens a window on just the regions whose hotness is in doubt, plus a
//! small random share of the rest.

use std::mem;

use hugepaged_types::{Access, RegionSample, ScanResult};
use smart_default::SmartDefault;

use crate::admission::SamplingDepth;
use crate::interface::Sampling;
use crate::model::{
    Criteria, Hotness, OpenWindow, RegionRecord, SCAN_LIMIT, SampleWindows, TOP_BUCKET, bucket_of,
};
use crate::prelude::*;

/// Regions in one window. This bounds the work of a step.
const WINDOW_LIMIT: usize = 2048;
/// A pass samples one in this many of the regions whose hotness is known, and at least a few.
const ROUTINE_SHARE: usize = 16;
const ROUTINE_MINIMUM: usize = 8;
/// The CPU budget's debt thins that share: to a half at this debt, to a third at twice as much.
/// Regions in doubt are spared, or a wrong verdict would stand for as long as the debt.
const DEBT_STEP_SECONDS: u64 = 4;
/// A region is not sampled again by routine sooner than this many windows.
const FRESH_WINDOWS: u32 = 5;
/// A window that differs from the average by this many pages shows a change of phase.
const PHASE_CHANGE: u16 = 128;
/// Counts only rise, so a region that is clearly hot need not wait for the window's end.
const READS_PER_WINDOW: u32 = 5;

const FAST_INTERVAL: Duration = Duration::from_millis(100);
/// Past this age, a process that keeps changing is scanned less often.
const YOUTH: Duration = Duration::from_secs(30);
/// Scans use at most 10% of a core while a process changes and the CPU budget has credit.
const FAST_DUTY: DutyCycle = DutyCycle(10);
/// A process with no region, such as a mere mapper of a segment, is woken when its RSS changes.
const EMPTY_SLOWDOWN: u32 = 8;
/// A scan that took longer was blocked, not busy.
const MAX_SCAN_COST: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Idle,
    Scan,
    Clear,
    Read { opened: Time },
}

#[derive(Debug, SmartDefault)]
pub(crate) struct Sampler {
    /// The passes that have ended, and whether they now come at their slowest.
    pub passes: u64,
    pub is_steady: bool,
    #[default(Phase::Idle)]
    phase: Phase,
    due: Time,
    cursor: Region,
    #[default(FAST_INTERVAL)]
    interval: Duration,
    /// This pass has seen a change, so the next one comes soon.
    has_seen_change: bool,
    /// Passes that sample every huge page, since one was found unused.
    alert_passes: u8,
    idle_since: Time,
    /// What the scans of this pass have taken, or those of the last pass while idle.
    cost: Duration,
    born: Time,
    #[default(fastrand::Rng::with_seed(0))]
    random: fastrand::Rng,
}

impl ProcessTask for Sampler {
    fn due(&self, _: &ProcessState, _: &HostState) -> Option<Time> {
        Some(self.due)
    }

    fn poll(&mut self, cx: &mut ProcessContext<'_>) -> Option<Request> {
        let ProcessContext { process, host, .. } = cx;
        if self.phase == Phase::Clear && host.sampling_depth(process) == SamplingDepth::ScanOnly {
            process.windows = SampleWindows::default();
            self.cursor = Region::FIRST;
            self.phase = Phase::Scan;
        }
        if self.phase == Phase::Idle {
            self.cost = Duration::ZERO;
            self.phase = Phase::Scan;
        }
        let window = || process.windows.current.clone();
        Some(match self.phase {
            Phase::Idle | Phase::Scan => Request::Scan { from: self.cursor, limit: SCAN_LIMIT },
            Phase::Clear if host.splits(process) => Request::ClearAccessed(window()),
            Phase::Clear => Request::ClearAccessedNoSplit(window()),
            Phase::Read { .. } => Request::ReadAccessed(window()),
        })
    }

    fn on_reply(&mut self, done: &Completion<'_>, cx: &mut ProcessContext<'_>) {
        let ProcessContext { process, host, .. } = cx;
        match done.reply {
            Reply::Scanned(scan) => {
                self.cost += done.took.min(MAX_SCAN_COST);
                self.scanned(scan, process, host);
                if self.cursor != Region::END && process.windows.current.len() < WINDOW_LIMIT {
                    return;
                }
            }
            Reply::Cleared(regions) => {
                process.regions.note_cleared(regions, &host.criteria(process));
                process.windows.current.clear();
                keep_open(host.now, regions.clone(), process, host);
            }
            Reply::Read(samples) => self.read(samples, process, host),
            // A failure abandons the pass.
            _ => {
                process.windows = SampleWindows::default();
                self.has_seen_change = false;
                self.cursor = Region::END;
            }
        }
        self.advance(process, host);
    }

    fn wake(&mut self, process: &ProcessState, host: &HostState) {
        self.is_steady = false;
        if self.phase == Phase::Idle {
            self.interval = self.fast_interval(process, host);
            self.due = self.due.min(self.idle_since + self.interval);
        } else {
            self.has_seen_change = true;
        }
    }
}

impl Sampler {
    pub fn new(seed: u64, now: Time) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { due: now, idle_since: now, born: now, random, ..Self::default() }
    }

    /// Merges the scan, and gathers the regions for the next window.
    fn scanned(&mut self, scan: &ScanResult, process: &mut ProcessState, host: &HostState) {
        let (criteria, depth) = (host.criteria(process), host.sampling_depth(process));
        self.has_seen_change |= process.merge_scan(scan, &criteria);
        let ProcessState { regions, windows, .. } = process;
        self.cursor = scan.span.end;
        for sample in &scan.regions {
            let Some(slot) = regions.find(sample.region) else { continue };
            if sample.access == Access::Touched(0) {
                regions.update(slot, &criteria, |record| record.cleared_at = host.now.into());
            }
            let record = regions.get(slot);
            if depth == SamplingDepth::ScanOnly || !record.is_worth_sampling(&criteria) {
                continue;
            }
            let is_wanted = match need(record, sample.access, &criteria, &host.settings.sampling) {
                Need::None => false,
                Need::InDoubt if depth == SamplingDepth::Full => true,
                need => self.draws(record, need, regions.len(), host),
            };
            if is_wanted {
                windows.current.push(sample.region);
                if windows.current.len() == WINDOW_LIMIT {
                    self.cursor = sample.region.next();
                    break;
                }
            }
        }
    }

    /// Whether the region is in this pass's random share.
    fn draws(&mut self, record: &RegionRecord, need: Need, total: usize, host: &HostState) -> bool {
        let age = host.now.since(record.cleared_at.time());
        let is_stale =
            record.hotness.is_none() || age >= host.settings.sampling.window * FRESH_WINDOWS;
        let mut one_in = (total / ROUTINE_MINIMUM).clamp(1, ROUTINE_SHARE) as u64;
        if need == Need::Routine {
            one_in *= 1 + host.cpu.debt().as_secs() / DEBT_STEP_SECONDS;
        }
        is_stale && (self.random.u64(..one_in) == 0 || (record.is_huge() && self.alert_passes > 0))
    }

    /// Counts a window for each region whose result is clear. This is where a region is found hot.
    fn read(&mut self, samples: &[RegionSample], process: &mut ProcessState, host: &HostState) {
        let Phase::Read { opened } = self.phase else { return };
        let (now, criteria) = (host.now, host.criteria(process));
        let Sampling { window, hot_pages, .. } = host.settings.sampling;
        let share = now.since(opened).div_duration_f64(window);
        // What the first pass finds has not been seen to grow.
        let follows_growth = self.passes > 0 && process.is_managed() && !process.id.is_object();
        let (mut in_doubt, mut to_confirm) = (Vec::new(), Vec::new());
        for sample in samples {
            process.regions.update_region(sample.region, &criteria, |record| {
                record.observe(sample, now);
                let Access::Touched(mut pages) = sample.access else { return };
                if now < opened + window && bucket_of(pages) < TOP_BUCKET {
                    if !confirms_early(record, pages, share, hot_pages) {
                        return in_doubt.push(sample.region);
                    }
                    pages = pages.max(record.coverage);
                }
                let is_phase_change = if record.is_huge() {
                    record.is_hot() == Some(pages == 0)
                } else {
                    record.hotness.is_some() && record.coverage.abs_diff(pages) >= PHASE_CHANGE
                };
                self.has_seen_change |= is_phase_change;
                if is_phase_change && record.is_huge() {
                    self.alert_passes = 2;
                }
                let was_undecided = record.is_hot().is_none();
                record.count_window(pages, hot_pages);
                if let Some(is_hot) = record.is_hot().filter(|_| was_undecided && follows_growth) {
                    process.reuse.note_verdict(is_hot);
                }
                // Cold takes one window and hot two, so a share that is not confirmed looks cold.
                if record.is_hot().is_none() {
                    to_confirm.push(sample.region);
                }
            });
        }
        process.windows.current = to_confirm;
        keep_open(opened, in_doubt, process, host);
    }

    fn advance(&mut self, process: &mut ProcessState, host: &HostState) {
        self.due = host.now;
        if !process.windows.current.is_empty() {
            self.phase = Phase::Clear;
        } else if let Some(open) = process.windows.open.pop_front() {
            process.windows.current = open.regions;
            self.phase = Phase::Read { opened: open.opened };
            self.due = host.now.max(open.next_read);
        } else if self.cursor != Region::END {
            self.phase = Phase::Scan;
        } else {
            self.end_pass(process, host);
        }
    }

    fn end_pass(&mut self, process: &mut ProcessState, host: &HostState) {
        let fast = self.fast_interval(process, host);
        let is_empty = process.regions.len() == 0 && !process.id.is_object();
        let floor = match (process.is_idle, is_empty) {
            (true, _) => host.cpu.idle_interval(),
            (false, true) => host.cpu.crowded_interval(false) * EMPTY_SLOWDOWN,
            (false, false) => Duration::ZERO,
        };
        let fast = fast.max(floor);
        // One process's scans take at most half of the CPU budget.
        let steady =
            host.steady_interval(process).max(host.cpu.time_to_earn(self.cost * 2)).max(fast);
        let next = if mem::take(&mut self.has_seen_change) { fast } else { self.interval * 2 };
        self.interval = next.clamp(fast, steady);
        self.is_steady = self.interval == steady;
        self.passes += 1;
        process.reuse.end_pass();
        self.alert_passes = self.alert_passes.saturating_sub(1);
        self.phase = Phase::Idle;
        self.cursor = Region::FIRST;
        self.idle_since = host.now;
        self.due = host.now + self.interval;
        // This frees the buffers, which would count at 10,000 processes.
        process.windows = SampleWindows::default();
    }

    /// A debt slows a changing process down to the steady interval, and a young one less.
    fn fast_interval(&self, process: &ProcessState, host: &HostState) -> Duration {
        let is_young = host.now.since(self.born) < YOUTH;
        let floor = match host.sampling_depth(process) {
            SamplingDepth::Full if is_young => FAST_INTERVAL,
            SamplingDepth::Full => FAST_INTERVAL * 5,
            SamplingDepth::RandomShare => host.steady_interval(process) / 2,
            SamplingDepth::ScanOnly => host.steady_interval(process) / 8,
        };
        let in_debt =
            if is_young { host.cpu.crowded_interval(false) } else { host.steady_interval(process) };
        floor.max(FAST_DUTY.idle_after(self.cost)).max(in_debt.min(host.cpu.debt()))
    }
}

/// How much a region needs a window, going by the accessed bits that a scan found.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    None,
    Routine,
    InDoubt,
}

fn need(record: &RegionRecord, access: Access, criteria: &Criteria, settings: &Sampling) -> Need {
    let Sampling { window, hot_pages, .. } = *settings;
    let age = criteria.now.since(record.cleared_at.time());
    let is_in_doubt = match (record.is_hot(), access) {
        (None, _) => true,
        _ if record.lacks_proof(criteria) || record.hotness == Some(Hotness::Presumed) => true,
        // Bits only accumulate, so they bound what any window since would have shown.
        (Some(false), Access::Touched(pages)) if pages < hot_pages => return Need::None,
        (Some(false), Access::Touched(pages)) => {
            let hot_by_now = f64::from(hot_pages) * age.div_duration_f64(window);
            f64::from(pages) >= hot_by_now.min(0.9 * f64::from(record.resident))
        }
        (Some(true), Access::Touched(pages)) => pages < hot_pages,
        // No scan will correct this verdict, so a later window confirms it.
        _ if record.hotness == Some(Hotness::ColdOnce) => age >= window * FRESH_WINDOWS,
        (Some(_), _) => false,
    };
    if is_in_doubt { Need::InDoubt } else { Need::Routine }
}

/// Whether the count after that share of a window is hot already, and on course to repeat the last.
fn confirms_early(record: &RegionRecord, pages: u16, share: f64, hot_pages: u16) -> bool {
    let awaits_confirmation = record.hotness.is_some() && record.is_hot().is_none();
    let is_on_course = f64::from(pages) >= f64::from(record.coverage) * share;
    awaits_confirmation && pages >= hot_pages && is_on_course
}

fn keep_open(opened: Time, regions: Vec<Region>, process: &mut ProcessState, host: &HostState) {
    if !regions.is_empty() {
        let window = host.settings.sampling.window;
        let next_read = (host.now + window / READS_PER_WINDOW).min(opened + window);
        process.windows.open.push_back(OpenWindow { opened, next_read, regions });
    }
}
