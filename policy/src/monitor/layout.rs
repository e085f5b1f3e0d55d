//! Reads where a process's pages lie in physical memory. A pass measures its contiguity, describes
//! its mappings for anchoring, and finds the regions that are not at their anchors.

use hugepaged_types::{RegionLayout, RunLengths};

use crate::model::{Contiguity, Layout, Mapping};
use crate::prelude::*;

/// Regions in one request: reading their frames costs ten times what a scan does.
const SLICE_LIMIT: usize = 512;
/// After a change, a pass waits this long for it to settle, and uses at most 2% of a core.
const SETTLE: Duration = Duration::from_secs(2);
const DUTY: DutyCycle = DutyCycle(50);
/// With no change in sight, a pass waits this many steady intervals, and uses at most 0.05%.
const STEADY_INTERVALS: u32 = 15;
const STEADY_DUTY: DutyCycle = DutyCycle(2000);

#[derive(Debug, Default)]
struct Pass {
    cursor: Region,
    runs: RunLengths,
    mappings: Vec<Mapping>,
    cost: Duration,
}

#[derive(Debug, Default)]
pub(crate) struct LayoutReader {
    pub contiguity: Option<Contiguity>,
    pass: Option<Box<Pass>>,
    /// When the last pass ended, what it took, and the process's sizes then.
    ended_at: Option<Time>,
    cost: Duration,
    sizes: [Bytes; 2],
}

/// The process's anonymous and huge memory.
fn sizes_of(process: &ProcessState) -> [Bytes; 2] {
    [process.footprint.anonymous, process.regions.bytes_in(State::Huge)]
}

impl ProcessTask for LayoutReader {
    fn due(&self, process: &ProcessState, host: &HostState) -> Option<Time> {
        let (layout, anonymous) = (&process.layout, process.footprint.anonymous);
        if !host.may_inspect(process) || !layout.misplaced.is_empty() || layout.mappings.is_some() {
            return None;
        }
        if self.pass.is_some() {
            return Some(Time::ALWAYS);
        }
        // Nothing reports an object's contiguity.
        if process.id.is_object() && !host.coalesces(process) {
            return None;
        }
        let Some(ended_at) = self.ended_at else {
            return (anonymous >= Bytes::REGION || process.id.is_object()).then_some(Time::ALWAYS);
        };
        let has_changed = (self.sizes.iter().zip(sizes_of(process)))
            .any(|(then, now)| then.0.abs_diff(now.0) >= Bytes::REGION.0.max(anonymous.0 / 64));
        let wait = if has_changed {
            SETTLE.max(host.steady_interval(process) / 2).max(DUTY.idle_after(self.cost))
        } else {
            (host.steady_interval(process) * STEADY_INTERVALS)
                .max(STEADY_DUTY.idle_after(self.cost))
        };
        layout.wanted_at.into_iter().chain([ended_at + wait]).min()
    }

    fn poll(&mut self, _: &mut ProcessContext<'_>) -> Option<Request> {
        Some(Request::Locate { from: self.pass.get_or_insert_default().cursor, limit: SLICE_LIMIT })
    }

    fn on_reply(&mut self, done: &Completion<'_>, cx: &mut ProcessContext<'_>) {
        let ProcessContext { process, host, out } = cx;
        let Some(mut pass) = self.pass.take() else { return };
        let coalesces = host.coalesces(process);
        if coalesces {
            out.announce(Change::Layout(process.id));
        }
        pass.cost += done.took.min(SETTLE);
        if let Reply::Located(Some(slice)) = done.reply {
            pass.runs.append(&slice.runs);
            pass.cursor = slice.next;
            for region in slice.regions.iter().filter(|region| coalesces && region.private > 0) {
                note_region(region, &mut pass.mappings, &mut process.layout);
            }
            if slice.next != Region::END {
                self.pass = Some(pass);
                return;
            }
            process.layout.mappings = coalesces.then_some(pass.mappings);
            self.contiguity = Some(Contiguity {
                runs: pass.runs.count(),
                resident: Bytes::pages(pass.runs.pages),
                in_longest_32: Bytes::pages(pass.runs.pages_in_longest(32)),
                in_longest_128: Bytes::pages(pass.runs.pages_in_longest(128)),
            });
        } else {
            self.contiguity = None;
        }
        self.ended_at = Some(host.now);
        self.cost = pass.cost;
        self.sizes = sizes_of(process);
        process.layout.wanted_at = None;
    }
}

fn note_region(found: &RegionLayout, mappings: &mut Vec<Mapping>, layout: &mut Layout) {
    // The mapping may have changed its bounds since the last slice.
    if !mappings.last().is_some_and(|last| last.span.contains(found.region)) {
        let end_of_last = mappings.last().map_or(Region::FIRST, |last| last.span.end);
        let span = found.mapping.from(end_of_last).unwrap_or(found.mapping);
        mappings.push(Mapping::new(span, found.region));
    }
    mappings.last_mut().expect("there is one now").add(found);

    // Pages on other nodes are there by a memory policy, or to be near their threads.
    let anchor = layout.anchor_of(found.region).filter(|anchor| Some(anchor.node) == found.node);
    if let Some(block) = anchor.map(|anchor| anchor.block(found.region))
        && !found.gigantic
        && found.home != Some((block, found.private))
    {
        layout.misplaced.insert(found.region, block);
    }
}
