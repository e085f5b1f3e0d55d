//! What a host does for a process that runs a virtual machine.

mod block_homes;
mod second_level;
mod table_blocks;

use std::collections::BTreeMap;

use hugepaged_types::{
    Bytes, GuestBlock, GuestCensus, GuestRequest, Node, ProcessId, Region, Reply, ScanResult, Span,
};

use block_homes::BlockHomes;
use second_level::SecondLevel;
pub use table_blocks::GuestRefusal;
use table_blocks::TableBlocks;

use crate::process::Process;
use crate::{Command, Engine, Notice};

#[derive(Debug, Default)]
pub(crate) struct Guest {
    /// In the order of the guest's own addresses.
    ram: Vec<Span>,
    pub table_blocks: TableBlocks,
    pub second_level: SecondLevel,
    pub block_homes: BlockHomes,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GuestReport {
    pub vcpus: u16,
    pub ram: Bytes,
    /// Where the guest says that its page tables are, and the part of that on huge pages.
    pub table_blocks: Bytes,
    pub huge_table_blocks: Bytes,
    /// Only on the patched kernel.
    pub census: Option<GuestCensus>,
}

impl Guest {
    pub fn note(&mut self, scan: &ScanResult) {
        if self.ram != scan.guest_ram {
            self.ram.clone_from(&scan.guest_ram);
        }
    }

    fn ram_size(&self) -> Bytes {
        self.ram.iter().map(|span| Bytes::regions(span.length())).sum()
    }

    /// Only what it has named as page tables can have a home, so the same quota holds.
    fn ask(&mut self, homes: &[(GuestBlock, Node)]) -> Result<(), GuestRefusal> {
        let home = |&(block, node)| Some((table_blocks::region_of(block, &self.ram)?, node));
        let homes: Option<BTreeMap<_, _>> = homes.iter().map(home).collect();
        let mut homes = homes.ok_or(GuestRefusal::OutOfRange)?;
        let named = homes.len();
        homes.retain(|region, _| self.table_blocks.regions.contains(region));
        let is_whole = homes.len() == named;
        self.block_homes.ask(homes);
        is_whole.then_some(()).ok_or(GuestRefusal::OverQuota)
    }

    pub fn report(&self, process: &Process) -> GuestReport {
        let regions = &self.table_blocks.regions;
        let records = regions.iter().filter_map(|&region| process.regions.find(region));
        let huge = records.filter(|&slot| process.regions.get(slot).huge).count();
        GuestReport {
            vcpus: process.footprint.vcpus,
            ram: self.ram_size(),
            table_blocks: Bytes::regions(regions.len() as u64),
            huge_table_blocks: Bytes::regions(huge as u64),
            census: self.second_level.census.clone(),
        }
    }
}

impl Engine {
    pub fn is_guest(&self, id: ProcessId) -> bool {
        self.processes.get(&id).is_some_and(|process| process.guest.is_some())
    }

    pub(crate) fn take_guest_tables(&mut self, id: ProcessId, blocks: &[GuestBlock]) {
        let Some(process) = self.processes.get_mut(&id) else { return };
        if let Err(refusal) = table_blocks::replace(process, blocks, &self.conditions) {
            self.commands.push(Command::Emit(Notice::GuestRefused(id, refusal)));
        }
        self.back_guest_tables(id, Span { start: Region::FIRST, end: Region::END });
        self.attend(id);
    }

    pub(crate) fn take_guest_homes(&mut self, id: ProcessId, homes: &[(GuestBlock, Node)]) {
        let Some(process) = self.processes.get_mut(&id) else { return };
        let guest = process.guest.as_mut().ok_or(GuestRefusal::Stranger);
        if let Err(refusal) = guest.and_then(|guest| guest.ask(homes)) {
            self.commands.push(Command::Emit(Notice::GuestRefused(id, refusal)));
        }
        self.attend(id);
    }

    /// Takes the reply to a request of [`BlockHomes`].
    pub(crate) fn take_block_homes(&mut self, id: ProcessId, reply: &Reply) {
        let Self { conditions, processes, commands, .. } = self;
        let Some(process) = processes.get_mut(&id) else { return };
        let Some(homes) = process.guest.as_mut().map(|it| &mut it.block_homes) else { return };
        match reply {
            Reply::Vcpus(nodes) => {
                let in_use = nodes.iter().flatten().copied().collect();
                homes.located(in_use, process.footprint.memory_allowed, conditions.now);
                commands.push(Command::Emit(Notice::VcpusLocated(id, nodes.clone())));
            }
            &Reply::MigratedToNode(result) => {
                homes.rehomed(Some(result), conditions.now);
                let tried = Bytes::pages(result.moved) + Bytes::pages(result.misplaced);
                conditions.table_rate.spend(tried, conditions.now);
                let notice = Notice::MigratedToNode { process: id, result };
                commands.extend((tried > Bytes::ZERO).then_some(Command::Emit(notice)));
            }
            _ => homes.rehomed(None, conditions.now),
        }
    }

    /// Each scan and each message is a chance to mend what was split.
    pub(crate) fn back_guest_tables(&mut self, id: ProcessId, span: Span) {
        let Some(process) = self.processes.get_mut(&id) else { return };
        if table_blocks::review(process, span, &self.conditions) {
            table_blocks::promote(id, &mut self.processes, &mut self.conditions);
        }
    }

    pub(crate) fn take_guest(&mut self, id: ProcessId, order: GuestRequest, reply: &Reply) {
        let Some(process) = self.processes.get_mut(&id) else { return };
        let Some(mut guest) = process.guest.take() else { return };
        let census = if let Reply::Guest(census) = reply { census.as_ref() } else { None };
        if let Some((before, after)) = guest.second_level.census.as_ref().zip(census) {
            let dropped = before.shares.iter().map(|share| Bytes::pages(share.tables)).sum();
            let placed = |placement| Notice::SecondLevelPlaced { process: id, placement, dropped };
            let trades = after.trades.since(before.trades).map(Notice::Traded);
            self.commands
                .extend(order.placement.map(placed).into_iter().chain(trades).map(Command::Emit));
        }
        guest.second_level.take(order, census, process, &self.conditions);
        process.guest = Some(guest);
    }
}
