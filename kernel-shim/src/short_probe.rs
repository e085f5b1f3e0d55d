//! Overhead without a PMU: which pages are touched within milliseconds of clearing their bits.

use std::thread;
use std::time::{Duration, Instant};

use hugepaged_types::{Access, Measurement, ProbeSample, Region};

use crate::backend::LAYOUT_MAX_AGE;
use crate::sampling::Detail;
use crate::{Backend, Cancel, Result, Target};

/// Regions are probed a few at a time, so that clearing them takes only a part of the window.
const WINDOW_PER_REGION: Duration = Duration::from_micros(500);
const MAX_GROUP: usize = 16;

impl Backend {
    pub(crate) fn measure(
        &self,
        target: &Target,
        regions: &[Region],
        window: Duration,
        no_split: bool,
        cancel: &Cancel,
    ) -> Result<Measurement> {
        if let Some(counted) = self.pmu.as_ref().and_then(|pmu| pmu.measure(target)) {
            return Ok(counted);
        }
        let layout = self.layout(target, LAYOUT_MAX_AGE)?;
        let is_visible = |region: &Region| {
            layout.area_of(*region).is_some_and(|area| self.sampling.sees_accesses(&layout, area))
        };
        let mut regions: Vec<Region> = regions.iter().copied().filter(is_visible).collect();
        if no_split {
            regions
                .retain(|&it| matches!(self.sampling.clearing_would_split(target, it), Ok(false)));
        }
        let group =
            usize::try_from(window.as_nanos() / WINDOW_PER_REGION.as_nanos()).unwrap_or(MAX_GROUP);
        let mut samples = Vec::new();
        for group in
            regions.chunks(group.clamp(1, MAX_GROUP)).take_while(|_| !cancel.is_cancelled())
        {
            samples.extend(self.probe_group(target, group, window)?);
        }
        Ok(Measurement::Probed(samples))
    }

    fn probe_group(
        &self,
        target: &Target,
        regions: &[Region],
        window: Duration,
    ) -> Result<Vec<ProbeSample>> {
        target.ensure_alive()?;
        let mut cleared = Vec::new();
        for &region in regions {
            cleared.extend(
                self.sampling.clear_accessed(target, region)?.then(|| (region, Instant::now())),
            );
        }
        let Some(&(_, first_cleared_at)) = cleared.first() else { return Ok(Vec::new()) };
        thread::sleep(window.saturating_sub(first_cleared_at.elapsed()));
        let mut samples = Vec::new();
        // One by one, since a sampler may take longer over a region than the window lasts.
        for (region, cleared_at) in cleared {
            let Some(sample) = self.read(target, &[region], Detail::Access)?.pop() else {
                continue;
            };
            if let (Access::Touched(touched), false) = (sample.access, sample.huge) {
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
