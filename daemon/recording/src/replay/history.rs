//! What a recording shows of each process, with the recorded daemon's own actions taken out.

use std::collections::BTreeMap;
use std::time::Duration;

use hugepaged_policy::Time;
use hugepaged_types::{
    Access, ActionResult, Footprint, Measurement, PAGES_PER_REGION, ProcessId, Refusal, Region,
    RegionSample, Reply, ScanResult, Span,
};

use crate::Entry;

#[derive(Debug, smart_default::SmartDefault)]
pub(super) struct Timeline<T>(Vec<(Time, T)>);

impl<T: PartialEq> Timeline<T> {
    fn push(&mut self, time: Time, value: T) {
        if self.last() != Some(&value) {
            self.0.push((time, value));
        }
    }

    fn last(&self) -> Option<&T> {
        self.0.last().map(|(_, value)| value)
    }

    /// The last value at or before `time`.
    pub fn at(&self, time: Time) -> Option<&T> {
        self.0[..self.0.partition_point(|(since, _)| *since <= time)].last().map(|(_, value)| value)
    }

    /// As `at`, but the first value also stands for the time before it.
    pub fn around(&self, time: Time) -> Option<&T> {
        self.at(time).or(self.0.first().map(|(_, value)| value))
    }
}

/// The pages that one window found touched, and how long after clearing it read their bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Heat {
    pub touched: u16,
    pub after: Duration,
}

impl Heat {
    /// The pages touched, extrapolated to `length` if this window was read sooner than that.
    fn projected(self, length: Duration) -> u128 {
        let after = self.after.as_micros().max(1);
        u128::from(self.touched) * length.as_micros().max(after) / after
    }
}

impl Timeline<Heat> {
    /// Lowers each window that is hotter than both the previous and the next to the hotter of those.
    ///
    /// The model holds a window's heat until the next window, so a replay could sample a one-off
    /// burst twice and take it for lasting heat. The last window stays, as nothing contradicts it.
    fn flatten_bursts(&mut self) {
        let mut previous = None;
        for index in 1..self.0.len() {
            let next = self.0[index].1;
            let heat = &mut self.0[index - 1].1;
            let seen = *heat;
            let hotter = previous
                .filter(|previous: &Heat| {
                    previous.projected(seen.after) > next.projected(seen.after)
                })
                .unwrap_or(next);
            if hotter.projected(seen.after) < u128::from(seen.touched) {
                *heat = hotter;
            }
            previous = Some(seen);
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct RegionHistory {
    /// `None` while the region is empty.
    pub pages: Timeline<Option<RegionSample>>,
    /// One value for each window, even if it repeats the last: a repeat shows that heat lasted.
    pub heat: Timeline<Heat>,
    /// The zero-filled base pages of the region's huge page.
    pub zeroes: Option<u16>,
    /// The outcomes of the recorded promotions.
    pub outcomes: Timeline<Result<(), Refusal>>,
    /// When the latest window opened. `None` if that was before the recording began.
    cleared_at: Option<Time>,
    /// `Some(true)` if the recorded daemon promoted the region, and `Some(false)` if it split it.
    altered: Option<bool>,
}

impl RegionHistory {
    fn see(&mut self, time: Time, sample: &RegionSample) {
        let access =
            if sample.access == Access::Unknowable { sample.access } else { Access::NotRead };
        let mut sample = RegionSample { access, edges: 0, gigantic: false, ..*sample };
        self.altered = self.altered.filter(|&huge| huge == sample.huge);
        if let (Some(_), Some(Some(natural))) = (self.altered, self.pages.last()) {
            (sample.huge, sample.resident) = (natural.huge, natural.resident);
        }
        self.pages.push(time, Some(sample));
    }

    fn read(&mut self, time: Time, sample: &RegionSample) {
        let (Access::Touched(touched), Some(cleared_at)) = (sample.access, self.cleared_at) else {
            return;
        };
        let heat = match self.heat.last() {
            // A huge page's one accessed bit can only confirm what its base pages showed.
            Some(&last) if sample.huge && touched > 0 && last.touched > 0 => last,
            _ => Heat { touched: touched.min(PAGES_PER_REGION), after: time.since(cleared_at) },
        };
        self.heat.0.pop_if(|(window, _)| *window == cleared_at);
        self.heat.0.push((cleared_at, heat));
    }

    /// An action that undoes an earlier one brings the region back to what it would be.
    fn alter(&mut self, huge: bool) {
        self.altered = self.altered.is_none().then_some(huge);
    }
}

#[derive(Debug, Default)]
pub(super) struct ProcessHistory {
    pub regions: BTreeMap<Region, RegionHistory>,
    pub footprints: Timeline<Footprint>,
    pub measurements: Timeline<Measurement>,
    /// When the first whole scan ended. What that scan found is taken to have been there before.
    pub seen_whole_at: Option<Time>,
    pub guest_ram: Vec<Span>,
    /// Whether scans report accessed bits. Some samplers read them only for a window.
    pub scans_read_bits: bool,
}

impl ProcessHistory {
    fn take(&mut self, time: Time, reply: Reply) {
        match reply {
            Reply::Scanned(scan) => self.scan(time, &scan),
            Reply::Cleared(regions) => {
                regions.into_iter().for_each(|region| self.of(region).cleared_at = Some(time))
            }
            Reply::Read(samples) => samples.iter().for_each(|s| self.of(s.region).read(time, s)),
            Reply::Measured(measurement) => self.measurements.push(time, measurement),
            Reply::Zeroes(counts) => {
                counts.iter().for_each(|count| self.of(count.region).zeroes = count.pages.ok())
            }
            Reply::Promoted(results) => {
                for ActionResult { region, outcome, .. } in results {
                    let history = self.of(region);
                    if outcome != Err(Refusal::Cancelled) {
                        history.outcomes.push(time, outcome.map(drop));
                    }
                    outcome.iter().for_each(|_| history.alter(true));
                }
            }
            Reply::Demoted(results) => {
                for ActionResult { region, outcome, .. } in results {
                    let Ok(freed) = outcome else { continue };
                    self.of(region).zeroes = Some(freed);
                    self.of(region).alter(false);
                }
            }
            _ => {}
        }
    }

    fn of(&mut self, region: Region) -> &mut RegionHistory {
        self.regions.entry(region).or_default()
    }

    fn scan(&mut self, time: Time, scan: &ScanResult) {
        self.footprints.push(time, scan.footprint);
        self.guest_ram.clone_from(&scan.guest_ram);
        self.scans_read_bits |=
            scan.regions.iter().any(|sample| matches!(sample.access, Access::Touched(_)));
        for (region, history) in self.regions.range_mut(scan.span.start..scan.span.end) {
            if scan.regions.binary_search_by_key(region, |sample| sample.region).is_err() {
                history.altered = None;
                history.pages.push(time, None);
            }
        }
        scan.regions.iter().for_each(|sample| self.of(sample.region).see(time, sample));
        if scan.span.end == Region::END {
            self.seen_whole_at.get_or_insert(time);
        }
    }
}

pub(super) fn gather(
    entries: impl Iterator<Item = (Time, Entry)>,
) -> BTreeMap<ProcessId, ProcessHistory> {
    let mut processes = BTreeMap::<_, ProcessHistory>::new();
    for (time, entry) in entries {
        if let Entry::Replied(id, reply) = entry {
            processes.entry(id).or_default().take(time, reply);
        }
    }
    for region in processes.values_mut().flat_map(|process| process.regions.values_mut()) {
        region.heat.flatten_bursts();
    }
    processes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_whose_window_opened_before_the_recording_tells_nothing() {
        let sample = RegionSample::private(Region(1), 512, Access::Touched(512));
        let (mut history, time) = (RegionHistory::default(), Time(Duration::from_secs(3600)));
        history.read(time, &sample);
        assert_eq!(history.heat.around(time), None);
    }
}
