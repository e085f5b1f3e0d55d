//! Reads the PMU, or else probes which pages are touched within milliseconds of clearing their
//! accessed bits.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use hugepaged_types::{Access, Measurement, ProbeSample, Region};

use super::pmu::{CounterCache, Pmu};
use crate::Result;
use crate::access::sampler::Detail;
use crate::access::scanner::Scanner;
use crate::batch::Cancel;
use crate::process::Process;

/// Regions are probed a few at a time, so that clearing them takes only a part of the window.
const WINDOW_PER_REGION: Duration = Duration::from_micros(500);
const MAX_GROUP: usize = 16;

pub(crate) struct OverheadMeter {
    pub pmu: Option<Pmu>,
    pub scanner: Arc<Scanner>,
}

impl OverheadMeter {
    pub fn measure(
        &self,
        process: &Process,
        counters: &CounterCache,
        regions: &[Region],
        window: Duration,
        no_split: bool,
        cancel: &Cancel,
    ) -> Result<Measurement> {
        if let Some(counted) = self.pmu.as_ref().and_then(|pmu| pmu.measure(process, counters)) {
            return Ok(counted);
        }
        let sampler = &self.scanner.sampler;
        let map = self.scanner.recent_vma_map(process)?;
        let mut regions = regions.to_vec();
        regions
            .retain(|&it| map.range_of(it).is_some_and(|range| sampler.sees_accesses(&map, range)));
        if no_split {
            regions.retain(|&it| matches!(sampler.clearing_would_split(process, it), Ok(false)));
        }
        let fitting = window.as_nanos() / WINDOW_PER_REGION.as_nanos();
        let group_size = usize::try_from(fitting).unwrap_or(MAX_GROUP).clamp(1, MAX_GROUP);
        let mut samples = Vec::new();
        for group in regions.chunks(group_size).take_while(|_| !cancel.is_cancelled()) {
            samples.extend(self.probe_group(process, group, window)?);
        }
        Ok(Measurement::Probed(samples))
    }

    fn probe_group(
        &self,
        process: &Process,
        regions: &[Region],
        window: Duration,
    ) -> Result<Vec<ProbeSample>> {
        process.ensure_alive()?;
        let mut cleared = Vec::new();
        for &region in regions {
            if self.scanner.sampler.clear_accessed(process, region)? {
                cleared.push((region, Instant::now()));
            }
        }
        let Some(&(_, first_cleared_at)) = cleared.first() else { return Ok(Vec::new()) };
        thread::sleep(window.saturating_sub(first_cleared_at.elapsed()));
        let mut samples = Vec::new();
        // Regions are read one by one, since a sampler may take longer over one than the window lasts.
        for (region, cleared_at) in cleared {
            if let Some(sample) = self.scanner.read(process, &[region], Detail::Access)?.pop()
                && !sample.huge
                && let Access::Touched(touched) = sample.access
            {
                samples.push(ProbeSample {
                    window: cleared_at.elapsed(),
                    resident: sample.resident,
                    touched,
                    edges: sample.edges,
                });
            }
        }
        Ok(samples)
    }
}
