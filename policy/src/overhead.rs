//! The share of its time that a process loses to page walks, from counters or from a probe.

use std::time::Duration;

use hugepaged_types::{Bytes, Measurement, ProbeSample, Region, Request, Share, WalkUnit};

use crate::Time;
use crate::regions::RegionTable;

const PROBED_REGIONS: usize = 64;
const FIRST_WINDOW: Duration = Duration::from_millis(4);
const MIN_WINDOW: Duration = Duration::from_micros(250);
const MAX_WINDOW: Duration = Duration::from_millis(16);
/// The first few readings come quickly, to settle the average.
const QUICK_READINGS: u8 = 5;
const QUICK_INTERVAL: Duration = Duration::from_millis(500);

/// An estimate turns walks into time at this clock rate.
const NOMINAL_HERTZ: f64 = 3e9;
/// Pages that the TLB holds, and whose reuse therefore takes no walk.
const TLB_ENTRIES: f64 = 2048.0;
/// What a walk costs in sequential access, where prefetching hides it, against a random one.
const SEQUENTIAL_COST: f64 = 0.1;
/// A process that hardly runs does not suffer, however it spends that little time.
const MIN_CPUS: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverheadSource {
    MeasuredCycles,
    CountedWalks,
    Estimated,
}

impl OverheadSource {
    /// Part of the public interface.
    pub const fn name(self) -> &'static str {
        match self {
            Self::MeasuredCycles => "measured cycles",
            Self::CountedWalks => "counted walks",
            Self::Estimated => "estimated",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overhead {
    pub source: OverheadSource,
    /// As of the last reading.
    pub current: Share,
    /// What it had, or would have, on base pages alone. Unknown if it has only been seen on huge ones.
    pub without_huge: Option<Share>,
}

/// What a probe says about regions like the probed ones.
#[derive(Clone, Copy, Debug)]
struct Traffic {
    touched_share: f64,
    page_changes_per_region_second: f64,
    /// From 0, for sequential access, to 1.
    randomness: f64,
}

impl Traffic {
    fn of(samples: &[ProbeSample]) -> Option<Self> {
        let sum = |part: &dyn Fn(&ProbeSample) -> f64| samples.iter().map(part).sum::<f64>();
        let pages = Some(sum(&|sample| sample.resident.into())).filter(|pages| *pages > 0.0)?;
        let touched = sum(&|sample| sample.touched.min(sample.resident).into());
        let seconds = sum(&|sample| sample.window.as_secs_f64()).max(1e-6);
        // Were touches random, a share f of the pages would be touched after a time t at a rate of
        // -ln(1 - f) / t for each page, and 2 f (1 - f) of all neighbours would differ.
        let rate = -(1.0 - touched.min(pages - 0.5) / pages).ln() * pages / seconds;
        let random_edges = sum(&|sample| {
            let touched = f64::from(sample.touched.min(sample.resident));
            2.0 * touched * (1.0 - touched / f64::from(sample.resident.max(1)))
        });
        let randomness = match random_edges {
            edges if edges >= 1.0 => (sum(&|sample| sample.edges.into()) / edges).min(1.0),
            // Whole regions on and off is a sweep. All on is more than a probe can resolve.
            _ => (touched == pages).into(),
        };
        Some(Self {
            touched_share: touched / pages,
            page_changes_per_region_second: rate,
            randomness,
        })
    }
}

#[derive(Debug)]
pub(crate) struct Meter {
    overhead: Option<Overhead>,
    /// The average of what the readings imply for base pages alone.
    implied: Option<f64>,
    /// The last such average from while it was mostly on base pages, and its randomness then.
    baseline: Option<(f64, f64)>,
    randomness: f64,
    /// The backend holds PMU counters open for it.
    pub is_counting: bool,
    /// Readings so far, useless ones too.
    readings: u8,
    due: Time,
    window: Duration,
    cpus: f64,
    cpu_time_at: Option<(Duration, Time)>,
    random: fastrand::Rng,
}

fn blend(average: f64, value: f64) -> f64 {
    average + (value - average) / 3.0
}

impl Meter {
    pub fn new(seed: u64) -> Self {
        Self {
            overhead: None,
            implied: None,
            baseline: None,
            randomness: 1.0,
            is_counting: false,
            readings: 0,
            due: Time::default(),
            window: FIRST_WINDOW,
            cpus: 1.0,
            cpu_time_at: None,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn overhead(&self) -> Option<Overhead> {
        self.overhead
    }

    /// CPU time a second.
    pub fn busy(&self) -> Duration {
        Duration::from_secs_f64(self.cpus)
    }

    pub fn has_tried(&self) -> bool {
        self.readings > 0
    }

    /// A probe needs hot base pages. Counters, once they have worked, need nothing.
    pub fn due(&self, regions: &RegionTable) -> Option<Time> {
        let has_counters =
            self.overhead.is_some_and(|overhead| overhead.source != OverheadSource::Estimated);
        (has_counters || regions.demand() > Bytes::ZERO).then_some(self.due)
    }

    pub fn request(
        &mut self,
        regions: &RegionTable,
        no_split: bool,
        is_free: impl Fn(Region) -> bool,
    ) -> Request {
        Request::MeasureOverhead {
            regions: regions.draw_queued(PROBED_REGIONS, &mut self.random, is_free),
            window: self.window,
            no_split,
        }
    }

    pub fn note_cpu_time(&mut self, cpu_time: Duration, now: Time) {
        let (earlier, since) = *self.cpu_time_at.get_or_insert((cpu_time, now));
        // The kernel counts in hundredths of a second.
        if now.since(since) >= Duration::from_millis(500) {
            self.cpus = cpu_time.saturating_sub(earlier).div_duration_f64(now.since(since));
            self.cpu_time_at = Some((cpu_time, now));
        }
    }

    /// `None` stands for a failed request.
    pub fn record(
        &mut self,
        measurement: Option<&Measurement>,
        regions: &RegionTable,
        cycles_per_walk: u16,
        steady: Duration,
        now: Time,
    ) {
        let cycles_per_walk = f64::from(cycles_per_walk);
        self.is_counting |= matches!(measurement, Some(Measurement::Counted { .. }));
        match measurement {
            Some(&Measurement::Counted { unit, walks, cycles: cycles @ 1.. }) => {
                let (source, cost) = match unit {
                    WalkUnit::Cycles => (OverheadSource::MeasuredCycles, 1.0),
                    WalkUnit::Walks => (OverheadSource::CountedWalks, cycles_per_walk),
                };
                let activity = (self.cpus / MIN_CPUS).min(1.0);
                self.accept(source, walks as f64 * cost / cycles as f64 * activity, regions);
            }
            Some(Measurement::Probed(samples)) => {
                if let Some(traffic) = Traffic::of(samples) {
                    if traffic.touched_share > 0.9 && self.window > MIN_WINDOW {
                        // Too many bits were set to tell a rate, so try again at once.
                        return self.window = (self.window / 4).max(MIN_WINDOW);
                    }
                    if traffic.touched_share < 0.02 {
                        self.window = (self.window * 2).min(MAX_WINDOW);
                    }
                    let share = self.estimate(traffic, regions, cycles_per_walk);
                    self.accept(OverheadSource::Estimated, share, regions);
                }
            }
            Some(Measurement::Counted { .. }) | None => {}
        }
        self.readings = self.readings.saturating_add(1);
        self.due = now + if self.readings < QUICK_READINGS { QUICK_INTERVAL } else { steady };
    }

    fn estimate(&mut self, traffic: Traffic, regions: &RegionTable, cycles_per_walk: f64) -> f64 {
        // A probe that caught nothing has no pattern to show.
        if traffic.touched_share > 0.0 {
            self.randomness = traffic.randomness;
        }
        let hot_pages = (regions.demand() + regions.hot_huge()).whole_pages() as f64;
        let walks_per_second = traffic.page_changes_per_region_second
            * regions.demand().whole_regions() as f64
            * (1.0 - TLB_ENTRIES / hot_pages.max(TLB_ENTRIES));
        walks_per_second * cycles_per_walk * self.cost_factor()
            / NOMINAL_HERTZ
            / self.cpus.max(MIN_CPUS)
    }

    fn cost_factor(&self) -> f64 {
        SEQUENTIAL_COST + (1.0 - SEQUENTIAL_COST) * self.randomness
    }

    fn accept(&mut self, source: OverheadSource, current: f64, regions: &RegionTable) {
        let current = current.min(0.9);
        let (on_base, on_huge) = (regions.demand().0 as f64, regions.hot_huge().0 as f64);
        let base_share = if on_huge == 0.0 { 1.0 } else { on_base / (on_base + on_huge) };
        // Counters also see the walks for huge pages, which a small remainder would be blamed for.
        if base_share >= if source == OverheadSource::Estimated { f64::MIN_POSITIVE } else { 0.25 }
        {
            let walking = current / base_share;
            let implied = walking / (1.0 - current + walking);
            let implied = *self
                .implied
                .insert(self.implied.map_or(implied, |average| blend(average, implied)));
            if base_share >= 0.75 {
                self.baseline = Some((implied, self.cost_factor()));
            }
        }
        // The hottest regions are served first, so the rest understate the need. The baseline stands
        // for as long as the pattern of access does.
        let baseline =
            self.baseline.map_or(0.0, |(need, cost)| need * (self.cost_factor() / cost).min(1.0));
        self.overhead = Some(Overhead {
            source,
            current: Share::from_fraction(current),
            without_huge: self.implied.map(|implied| Share::from_fraction(implied.max(baseline))),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(touched: &[bool]) -> ProbeSample {
        let count = |count: usize| u16::try_from(count).unwrap();
        ProbeSample {
            window: FIRST_WINDOW,
            resident: 512,
            touched: count(touched.iter().filter(|&&page| page).count()),
            edges: count(touched.windows(2).filter(|pair| pair[0] != pair[1]).count()),
        }
    }

    fn traffic_of(accesses: impl Iterator<Item = usize>) -> Traffic {
        let mut touched = vec![false; 64 * 512];
        accesses.for_each(|page| touched[page] = true);
        Traffic::of(&touched.chunks(512).map(sample).collect::<Vec<_>>()).unwrap()
    }

    #[test]
    fn the_rate_of_random_accesses_is_recovered_although_many_hit_the_same_page() {
        let mut random = fastrand::Rng::with_seed(1);
        for accesses in [500, 10_000, 60_000] {
            let traffic = traffic_of((0..accesses).map(|_| random.usize(..64 * 512)));
            let true_rate = f64::from(accesses) / 64.0 / FIRST_WINDOW.as_secs_f64();
            assert!(
                (traffic.page_changes_per_region_second / true_rate - 1.0).abs() < 0.03,
                "{traffic:?}"
            );
            assert!(traffic.randomness > 0.95, "{traffic:?}");
        }
    }

    #[test]
    fn a_sweep_is_not_random_wherever_it_starts() {
        for sweep in [700..9000, 512..4096] {
            assert!(traffic_of(sweep).randomness < 0.02);
        }
    }
}
