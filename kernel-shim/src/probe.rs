//! Finds the mechanisms that this kernel offers, by trying each on our own memory.

use hugepaged_types::{CounterChoice, SamplerChoice};

use crate::access::bpf::BpfSampler;
use crate::access::page_idle::PageIdle;
use crate::access::pagemap::PagemapSampler;
use crate::access::sampler::Sampler;
use crate::overhead::pmu::Pmu;
use crate::thp::actions::Thp;
use crate::thp::madvise::Madvise;
use crate::{Error, Process, Result, Shim};

/// The result of one probe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capability {
    pub name: &'static str,
    /// Why the capability is unavailable, if it is.
    pub missing: Option<String>,
}

/// The probes that have run, in order.
#[derive(Default)]
pub(crate) struct Probes(pub Vec<Capability>);

pub(crate) struct Mechanisms {
    pub shim: Shim,
    pub sampler: Box<dyn Sampler>,
    pub thp: Thp,
}

impl Probes {
    fn record<T>(&mut self, name: &'static str, result: Result<T>) -> Option<T> {
        self.0.push(Capability { name, missing: result.as_ref().err().map(Error::to_string) });
        result.ok()
    }

    /// The shim's mechanisms if it is usable and `choice` allows, or else the stock kernel's.
    pub fn mechanisms(&mut self, choice: SamplerChoice) -> Result<Mechanisms> {
        let opened = if choice == SamplerChoice::Auto { Shim::open() } else { None };
        let mechanisms = match &opened {
            Some(Ok(shim)) => Mechanisms {
                shim: shim.clone(),
                sampler: Box::new(shim.clone()),
                thp: Thp { mechanism: Some(Box::new(shim.clone())), splitting_frees: true },
            },
            Some(Err(_)) | None => self.stock_mechanisms(choice)?,
        };
        if let Some(result) = opened {
            self.record("shim", result);
        }
        Ok(mechanisms)
    }

    fn stock_mechanisms(&mut self, choice: SamplerChoice) -> Result<Mechanisms> {
        let ourselves = Process::ourselves()?;
        let sampler = self.stock_sampler(&ourselves, choice);
        let mut thp = Thp::default();
        if let Some(madvise) = self.record("promote", Madvise::probe(&ourselves)) {
            let freeing = self.record("free zero pages", madvise.probe_freeing(&ourselves));
            thp.splitting_frees = freeing.is_some();
            thp.mechanism = Some(Box::new(madvise));
        }
        Ok(Mechanisms { shim: Shim::ABSENT, sampler, thp })
    }

    fn stock_sampler(&mut self, ourselves: &Process, choice: SamplerChoice) -> Box<dyn Sampler> {
        if matches!(choice, SamplerChoice::Auto | SamplerChoice::Bpf)
            && let Some(sampler) = self.record("bpf", BpfSampler::probe(ourselves))
        {
            return Box::new(sampler);
        }
        let page_idle = match choice {
            SamplerChoice::Residency => None,
            _ => self.record("page_idle", PageIdle::probe(ourselves)),
        };
        Box::new(PagemapSampler::new(ourselves, page_idle))
    }

    pub fn pmu(&mut self, choice: &CounterChoice) -> Option<Pmu> {
        let events = match choice {
            CounterChoice::Auto => None,
            CounterChoice::Events(events) => Some(events.clone()),
            CounterChoice::Off => return None,
        };
        self.record("pmu", Pmu::probe(events))
    }
}
