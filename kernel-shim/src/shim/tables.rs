//! Page tables on the patched kernel.

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::{self, Status};
use hugepaged_types::{
    Level, Node, Region, Table, TableCensus, TableCursor, TableMove, TablesMoved, VirtAddr,
};

use super::{Shim, check, failure};
use crate::tables::Tables;
use crate::{Result, Target};

const LEVELS: [(u8, Level); 4] = [
    (abi::LEVEL_DEPOSIT, Level::Deposit),
    (abi::LEVEL_PTE, Level::Pte),
    (abi::LEVEL_PMD, Level::Pmd),
    (abi::LEVEL_PUD, Level::Pud),
];

fn table_of((table, children): (&abi::Table, &[u16])) -> Option<Table> {
    let node = Node(table.node.try_into().ok()?);
    let by_node = (0..).map(Node).zip(children.iter().copied());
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

impl Tables for Shim {
    fn census(&self, target: &Target, from: TableCursor, node_limit: u16) -> Result<TableCensus> {
        let end = Region::END.start().0;
        let census = (self.0.census(target.pidfd(), from.0..end, node_limit, usize::MAX))
            .map_err(failure("MMSHIM_IOC_CENSUS"))?;
        Ok(TableCensus {
            tables: census.tables().filter_map(table_of).collect(),
            next: (census.next != end).then_some(TableCursor(census.next)),
        })
    }

    fn migrate(&self, target: &Target, moves: &[TableMove], to_pool: bool) -> Result<TablesMoved> {
        let item = |order: &TableMove| abi::Migration {
            addr: order.address.0,
            level: LEVELS[order.level as usize].0,
            node: order.to.0.cast_signed(),
            ..Default::default()
        };
        let mut items: Vec<_> = moves.iter().map(item).collect();
        let migrate = if to_pool { Device::pool_tables } else { Device::migrate_tables };
        migrate(&self.0, target.pidfd(), &mut items)
            .map_err(failure("MMSHIM_IOC_MIGRATE_TABLES"))?;
        let tried = items.iter().filter(|item| Status::from(item.status) != Status::AlreadyThere);
        Ok(TablesMoved {
            tables: items.iter().map(|item| u64::from(item.moved)).sum(),
            refusals: tried.filter_map(|item| check(item.status).err()).collect(),
        })
    }
}
