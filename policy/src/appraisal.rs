//! What a process would gain from huge pages, and what splitting its own would free. This is
//! sampled only while somebody asks, since it costs more than observing should.

use std::time::Duration;

use hugepaged_types::{Bytes, Region, Request, Share, ZeroCount};

use crate::guards::Conditions;
use crate::process::Process;
use crate::regions::RegionTable;
use crate::{OverheadSource, State, Time, recovery};

/// Enough for the meter's first readings.
pub const BENEFIT_ESTIMATE_TIME: Duration = Duration::from_secs(3);
/// Asking again sooner samples nothing.
const FRESH: Duration = Duration::from_secs(30);
const SEARCHED_PAGES: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct Appraisal {
    started_at: Option<Time>,
    search: Search,
    /// Of its huge pages.
    bloat: Option<Share>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Search {
    #[default]
    Idle,
    Due,
    Asked,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BenefitEstimate {
    /// Hot and fit for promotion, and still on base pages.
    pub hot: Bytes,
    /// The share of its CPU time that promoting all that would save.
    pub gain: Option<Share>,
    /// The CPU time that it uses in a second.
    pub busy: Duration,
    /// What bloat recovery would free.
    pub bloat: Option<Bytes>,
}

impl Appraisal {
    pub fn start(&mut self, now: Time) {
        if self.started_at.is_none_or(|at| now.since(at) >= FRESH) {
            (self.started_at, self.search) = (Some(now), Search::Due);
        }
    }

    /// The huge pages that are left are not like those that were searched.
    pub fn forget_bloat(&mut self) {
        (self.started_at, self.bloat) = (None, None);
    }

    pub fn is_running(&self, now: Time) -> bool {
        self.started_at.is_some_and(|at| now.since(at) < BENEFIT_ESTIMATE_TIME)
    }

    pub fn request(&mut self, regions: &RegionTable, now: Time) -> Option<Request> {
        if self.search != Search::Due || regions.len() == 0 {
            return None;
        }
        let mut random = fastrand::Rng::with_seed(now.0.as_secs());
        let drawn: Vec<Region> = regions.draw_splittable(SEARCHED_PAGES, &mut random);
        (self.search, self.bloat) = if drawn.is_empty() {
            (Search::Idle, Some(Share::NONE))
        } else {
            (Search::Asked, self.bloat)
        };
        (!drawn.is_empty()).then_some(Request::CountZeroes(drawn))
    }

    /// Whether the reply at hand is to our request.
    pub fn claims_reply(&mut self) -> bool {
        let is_ours = self.search == Search::Asked;
        if is_ours {
            self.search = Search::Idle;
        }
        is_ours
    }

    pub fn counted(&mut self, counts: &[ZeroCount], conditions: &Conditions) {
        let read = counts.iter().filter(|count| count.pages.is_ok()).count() as u64;
        let bloat: Bytes = counts.iter().filter_map(|c| recovery::bloat_of(c, conditions)).sum();
        self.bloat = (read > 0)
            .then(|| Share::from_fraction(bloat.0 as f64 / Bytes::regions(read).0 as f64));
    }
}

pub(crate) fn estimate(process: &Process, conditions: &Conditions) -> BenefitEstimate {
    let regions = &process.regions;
    let known_hot =
        if conditions.exclusion(process).is_some() { Bytes::ZERO } else { regions.demand() };
    // An observed process is sampled a share at a time, and the rest is taken to be like that.
    let judged = known_hot + regions.bytes_in(State::Cold);
    let scale = 1.0 + regions.bytes_in(State::Measuring).0 as f64 / judged.0.max(1) as f64;
    let gain = process.meter.overhead().map(|overhead| match overhead.source {
        OverheadSource::Estimated => {
            Share::from_fraction((overhead.current.fraction() * scale).min(0.9))
        }
        _ => overhead.current,
    });
    BenefitEstimate {
        hot: Share::from_fraction(known_hot.0 as f64 / judged.0.max(1) as f64)
            .of(regions.bytes_in(State::Measuring))
            + known_hot,
        gain: gain.filter(|_| known_hot > Bytes::ZERO),
        busy: process.meter.busy(),
        bloat: process.appraisal.bloat.map(|share| share.of(regions.splittable())),
    }
}
