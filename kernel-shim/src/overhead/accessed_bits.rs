//! MMU overhead without a PMU: the pages touched within milliseconds of clearing their bits.

use std::thread;
use std::time::{Duration, Instant};

use hugepaged_types::{Access, Measurement, ProbeSample, Region, RegionSample};

use crate::access::sampler::Detail;
use crate::{Cancel, Context, Result};

/// Regions are probed a few at a time, so that clearing them takes only a part of the window.
const WINDOW_PER_REGION: Duration = Duration::from_micros(500);
const MAX_GROUP: usize = 16;

pub(crate) fn measure(
    cx: &Context<'_>,
    regions: &[Region],
    window: Duration,
    no_split: bool,
) -> Result<Measurement> {
    let sampler = &cx.scanner.sampler;
    let map = cx.scanner.recent_vma_map(cx.process)?;
    let mut regions = regions.to_vec();
    regions.retain(|&it| map.range_of(it).is_some_and(|range| sampler.sees_accesses(&map, range)));
    if no_split {
        regions.retain(|&it| matches!(sampler.clearing_would_split(cx.process, it), Ok(false)));
    }
    let clear = |region| {
        cx.process.ensure_alive().and_then(|()| sampler.clear_accessed(cx.process, region))
    };
    let read = |region| Ok(cx.scanner.read(cx.process, &[region], Detail::Access)?.pop());
    probe(&regions, window, cx.cancel, &clear, &read)
}

/// `clear` returns false for a region whose bits it cannot clear.
pub(crate) fn probe(
    regions: &[Region],
    window: Duration,
    cancel: &Cancel,
    clear: &dyn Fn(Region) -> Result<bool>,
    read: &dyn Fn(Region) -> Result<Option<RegionSample>>,
) -> Result<Measurement> {
    let fitting = window.as_nanos() / WINDOW_PER_REGION.as_nanos();
    let group_size = usize::try_from(fitting).unwrap_or(MAX_GROUP).clamp(1, MAX_GROUP);
    let mut samples = Vec::new();
    for group in regions.chunks(group_size).take_while(|_| !cancel.is_cancelled()) {
        samples.extend(probe_group(group, window, clear, read)?);
    }
    Ok(Measurement::Probed(samples))
}

fn probe_group(
    regions: &[Region],
    window: Duration,
    clear: &dyn Fn(Region) -> Result<bool>,
    read: &dyn Fn(Region) -> Result<Option<RegionSample>>,
) -> Result<Vec<ProbeSample>> {
    let mut cleared = Vec::new();
    for &region in regions {
        if clear(region)? {
            cleared.push((region, Instant::now()));
        }
    }
    let Some(&(_, first_cleared_at)) = cleared.first() else { return Ok(Vec::new()) };
    thread::sleep(window.saturating_sub(first_cleared_at.elapsed()));
    let mut samples = Vec::new();
    // Regions are read one by one, since a sampler may take longer over one than the window lasts.
    for (region, cleared_at) in cleared {
        if let Some(sample) = read(region)?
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
