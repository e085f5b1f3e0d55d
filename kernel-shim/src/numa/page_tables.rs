//! Counts a process's page tables by NUMA node, and migrates them.

use hugepaged_mmshim::abi::{self, Status};
use hugepaged_types::{
    Level, Node, Region, Table, TableCensus, TableCursor, TableMove, TablesMoved, VirtAddr,
};

use crate::shim::outcome_of;
use crate::{Context, Result};

const LEVELS: [(u8, Level); 4] = [
    (abi::LEVEL_DEPOSIT, Level::Deposit),
    (abi::LEVEL_PTE, Level::Pte),
    (abi::LEVEL_PMD, Level::Pmd),
    (abi::LEVEL_PUD, Level::Pud),
];

fn table_of(table: &abi::Table, children: &[u16], homes: &[Node]) -> Option<Table> {
    let node = Node(table.node.try_into().ok()?);
    let by_node = homes.iter().filter_map(|&it| Some((it, *children.get(usize::from(it.0))?)));
    (table.flags & abi::TABLE_UNMOVABLE == 0).then_some(Table {
        address: VirtAddr(table.addr),
        level: LEVELS.into_iter().find(|(code, _)| *code == table.level)?.1,
        node,
        count: table.count,
        children: table.children,
        children_here: *children.get(usize::from(node.0))?,
        most: by_node.max_by_key(|&(_, children)| children)?,
        is_pooled: table.flags & abi::TABLE_POOLED != 0,
    })
}

pub(crate) fn count(cx: &Context<'_>, from: TableCursor) -> Result<TableCensus> {
    let (end, nodes) = (Region::END.start().0, cx.topology.node_limit());
    let census =
        cx.ioctl("MMSHIM_IOC_CENSUS", |it, fd| it.census(fd, from.0..end, nodes, usize::MAX))?;
    // A node without CPUs, such as CXL memory, is remote to every walk.
    let homes = cx.topology.nodes_with_cpus();
    Ok(TableCensus {
        tables: census.tables().filter_map(|(it, row)| table_of(it, row, &homes)).collect(),
        next: (census.next != end).then_some(TableCursor(census.next)),
    })
}

pub(crate) fn migrate(cx: &Context<'_>, moves: &[TableMove], to_pool: bool) -> Result<TablesMoved> {
    let item = |table: &TableMove| abi::Migration {
        addr: table.address.0,
        level: LEVELS[table.level as usize].0,
        node: table.to.0.cast_signed(),
        ..Default::default()
    };
    let mut items: Vec<_> = moves.iter().map(item).collect();
    let flags = if to_pool { abi::MIGRATE_TO_POOL } else { 0 };
    cx.ioctl("MMSHIM_IOC_MIGRATE_TABLES", |it, fd| it.migrate_tables(fd, &mut items, flags))?;
    let tried = items.iter().filter(|item| Status::from(item.status) != Status::AlreadyThere);
    Ok(TablesMoved {
        tables: items.iter().map(|item| u64::from(item.moved)).sum(),
        refusals: tried.filter_map(|item| outcome_of(item.status).err()).collect(),
    })
}
