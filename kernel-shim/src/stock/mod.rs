//! The backend for an unpatched kernel.

mod bpf;
mod bpf_sampler;
mod census;
mod lazy_free;
mod locator;
mod madvise;
mod page_idle;
mod pagemap_sampler;
mod residency;
mod spread;
mod zeroes;

use bpf_sampler::BpfSampler;
use census::Census;
pub(crate) use locator::Locator;
use madvise::Madvise;
use page_idle::PageIdle;
use pagemap_sampler::PagemapSampler;
pub(crate) use spread::NodeDebts;

use crate::host::{IsolatedCpus, Topology};
use crate::paging::Paging;
use crate::sampling::Sampling;
use crate::{Backend, Capability, Result, SamplerChoice, Target};

pub(crate) fn probe(choice: SamplerChoice) -> Result<Backend> {
    let ourselves = Target::ourselves()?;
    let mut capabilities = Vec::new();
    let sampling = best_sampler(&ourselves, choice, &mut capabilities);
    let paging = Madvise::probe(&ourselves);
    capabilities.push(Capability::probed("promote", &paging));
    let freeing = paging.as_ref().ok().map(|paging| paging.probe_freeing(&ourselves));
    capabilities.extend(freeing.iter().map(|result| Capability::probed("free zero pages", result)));
    Ok(Backend {
        splitting_frees: matches!(freeing, Some(Ok(()))),
        frames: Box::new(Census { root: "/".into() }),
        reserving: None,
        placing: None,
        locating: Box::new(Locator),
        moving: None,
        tables: None,
        replicating: None,
        guests: None,
        table_pool: None,
        scrubbing: None,
        topology: Topology::default(),
        isolated: IsolatedCpus::default(),
        needs_main_thread: true,
        has_gigantic_pages: false,
        governing: None,
        pmu: None,
        name: "stock",
        sampling,
        paging: paging.ok().map(|paging| Box::new(paging) as Box<dyn Paging>),
        capabilities,
    })
}

fn best_sampler(
    ourselves: &Target,
    choice: SamplerChoice,
    tried: &mut Vec<Capability>,
) -> Box<dyn Sampling> {
    if matches!(choice, SamplerChoice::Auto | SamplerChoice::Bpf) {
        let sampler = BpfSampler::probe(ourselves);
        tried.push(Capability::probed("bpf", &sampler));
        if let Ok(sampler) = sampler {
            return Box::new(sampler);
        }
    }
    let page_idle = (choice != SamplerChoice::Residency).then(|| PageIdle::probe(ourselves));
    tried.extend(page_idle.iter().map(|result| Capability::probed("page_idle", result)));
    Box::new(PagemapSampler::new(ourselves, page_idle.and_then(Result::ok)))
}
