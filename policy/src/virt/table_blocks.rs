//! Backs the blocks that hold a guest's page tables with huge pages (section IV of HugeGPT). The
//! guest names them, and is not trusted.

use std::collections::BTreeSet;

use hugepaged_types::{GuestBlock, Span};

use crate::admission::{Budgets, ROUND_LIMIT, Requester, admit_collapse};
use crate::interface::GuestRefusal;
use crate::model::Stage;
use crate::prelude::*;

/// A guest may name twice its quota of new blocks in this time, so it cannot get all its RAM
/// promoted by naming each block in turn.
const TURNOVER_PERIOD: Duration = Duration::from_secs(600);

/// Acts on a guest's messages and on scans, and so has no timer.
#[derive(Debug, Default)]
pub(crate) struct GuestTables;

impl HostTask for GuestTables {
    fn due(&self) -> Option<Time> {
        None
    }

    fn poll(&mut self, _: &mut HostContext<'_>) {}

    fn owns(&self, cause: Cause) -> bool {
        cause == Cause::GuestTables
    }

    fn on_reply(&mut self, _: Cause, _: &Reply, cx: &mut ProcessContext<'_>) {
        cx.out.announce(Change::BudgetUse);
    }

    /// Each scan is a chance to mend what was split.
    fn observe(&mut self, id: ProcessId, reply: &Reply, cx: &mut HostContext<'_>) {
        if let Reply::Scanned(scan) = reply {
            back_with_huge_pages(id, scan.span, cx);
        }
    }
}

impl GuestTables {
    /// Takes a guest's word on where its page tables are.
    pub fn name_blocks(id: ProcessId, blocks: &[GuestBlock], cx: &mut HostContext<'_>) {
        let Some(process) = cx.processes.get_mut(&id) else { return };
        if let Err(refusal) = replace_blocks(process, blocks, cx.host) {
            cx.out.emit(Notice::GuestRefused(id, refusal));
        }
        back_with_huge_pages(id, Span { start: Region::FIRST, end: Region::END }, cx);
        cx.out.dispatch(id);
    }
}

/// Past the quota, the blocks that the guest had before come first.
fn replace_blocks(
    process: &mut ProcessState,
    blocks: &[GuestBlock],
    host: &HostState,
) -> Result<(), GuestRefusal> {
    let criteria = host.criteria(process);
    let guest = process.guest.as_mut().ok_or(GuestRefusal::Stranger)?;
    let named: Option<BTreeSet<_>> = blocks.iter().map(|&block| guest.region_of(block)).collect();
    let named = named.ok_or(GuestRefusal::OutOfRange)?;
    let quota = host.settings.guests.table_quota.of(guest.ram_size()).whole_regions().max(1);

    if host.now.since(guest.counting_since) >= TURNOVER_PERIOD {
        guest.new_blocks = 0;
        guest.counting_since = host.now;
    }
    let turnover = usize::try_from((2 * quota).saturating_sub(guest.new_blocks)).unwrap_or(0);
    let new = named.difference(&guest.table_blocks).take(turnover);
    let accepted = named.intersection(&guest.table_blocks).chain(new);
    let accepted: BTreeSet<_> = accepted.take(quota.try_into().unwrap_or(0)).copied().collect();
    guest.new_blocks += accepted.difference(&guest.table_blocks).count() as u64;

    for region in accepted.symmetric_difference(&guest.table_blocks) {
        let holds_tables = accepted.contains(region);
        process.regions.update_region(*region, &criteria, |it| it.holds_tables = holds_tables);
    }
    guest.table_blocks = accepted;
    if guest.table_blocks.len() < named.len() { Err(GuestRefusal::OverQuota) } else { Ok(()) }
}

/// Marks the table blocks in `span`, which a scan may have added, and promotes those that wait.
fn back_with_huge_pages(id: ProcessId, span: Span, cx: &mut HostContext<'_>) {
    let Some(process) = cx.processes.get_mut(&id) else { return };
    let Some(guest) = &process.guest else { return };
    let criteria = cx.host.criteria(process);
    let mut has_base_pages = false;
    for &region in guest.table_blocks.range(span.start..span.end) {
        process.regions.update_region(region, &criteria, |record| {
            record.holds_tables = true;
            has_base_pages |= !record.is_huge();
        });
    }
    if !has_base_pages || !cx.host.is_acting() || process.is_collapsing_pud {
        return;
    }
    let slots = guest.table_blocks.iter().filter_map(|&region| process.regions.find(region));
    let queued: Vec<_> = slots
        .filter(|&slot| process.regions.get(slot).stage == Stage::Queued)
        .take(ROUND_LIMIT)
        .collect();
    let mut budgets = Budgets::tally(cx.processes, cx.host);
    let Some(mut cx) = cx.enter(id) else { return };
    for slot in queued {
        // A refused block is tried again after the next scan.
        let _ = admit_collapse(Requester::GuestTables, slot, &mut budgets, &mut cx);
    }
}
