//! Finds the mechanisms that this kernel offers, by trying each on our own memory.

use std::collections::BTreeMap;

use hugepaged_types::{Host, SamplerChoice};

use crate::access::bpf::BpfSampler;
use crate::access::page_idle::PageIdle;
use crate::access::pagemap::PagemapSampler;
use crate::access::sampler::Sampler;
use crate::thp::actions::Thp;
use crate::thp::madvise::Madvise;
use crate::thp::prefault;
use crate::{Error, Process, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Probe {
    Bpf,
    PageIdle,
    Promote,
    #[strum(serialize = "free zero pages")]
    FreeZeroPages,
    Prefault,
    Shim,
    Pmu,
}

/// The probes that have run, each with why it failed, if it did.
#[derive(Debug, Default)]
pub struct Probes(pub BTreeMap<Probe, Option<String>>);

impl Probes {
    /// `None` also if the probe was not needed.
    pub fn failure(&self, probe: Probe) -> Option<&str> {
        self.0.get(&probe)?.as_deref()
    }

    pub(crate) fn record<T>(&mut self, probe: Probe, result: Result<T>) -> Option<T> {
        self.0.insert(probe, result.as_ref().err().map(Error::to_string));
        result.ok()
    }

    pub(crate) fn stock_sampler(
        &mut self,
        us: &Process,
        choice: SamplerChoice,
    ) -> Box<dyn Sampler> {
        if matches!(choice, SamplerChoice::Auto | SamplerChoice::Bpf)
            && let Some(sampler) = self.record(Probe::Bpf, BpfSampler::probe(us))
        {
            return Box::new(sampler);
        }
        let page_idle = match choice {
            SamplerChoice::Residency => None,
            _ => self.record(Probe::PageIdle, PageIdle::probe(us)),
        };
        Box::new(PagemapSampler::new(us, page_idle))
    }

    /// For objects beside the shim. `page_idle` comes first, as it too leaves reclaim's view alone.
    pub(crate) fn object_sampler(us: &Process) -> Box<dyn Sampler> {
        match PageIdle::probe(us) {
            Ok(page_idle) => Box::new(PagemapSampler::new(us, Some(page_idle))),
            Err(_) => Self::default().stock_sampler(us, SamplerChoice::Bpf),
        }
    }

    /// Growth is followed by cheap accessed bits, and what was made in vain must be freed again.
    pub(crate) fn can_prefault(&mut self, us: &Process, features: &Host, is_numa: bool) -> bool {
        let lacks = |what: &str| Err(Error::Unsupported(what.into()));
        let result = if !(features.splitting_frees && features.clearing_deactivates) {
            lacks("it needs the bpf sampler, and splits that free zero pages")
        } else if is_numa {
            lacks("the kernel would take each huge page from the first NUMA node")
        } else {
            prefault::probe(us)
        };
        self.record(Probe::Prefault, result).is_some()
    }

    /// Also returns whether read-only anonymous memory can be collapsed.
    pub(crate) fn stock_thp(&mut self, us: &Process) -> (Thp, bool) {
        let Some(collapses_read_only) = self.record(Probe::Promote, Madvise::probe(us)) else {
            return (Thp(None), false);
        };
        self.record(Probe::FreeZeroPages, Madvise.probe_freeing(us));
        (Thp(Some(Box::new(Madvise))), collapses_read_only)
    }
}
