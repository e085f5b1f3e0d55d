//! A simulated process's page tables: one for each region, and one above them.

use hugepaged_types::{
    GuestCensus, GuestRequest, Level, Node, Refusal, Region, Table, TableCensus, TableMove,
    TablePlacement, TablesMoved, VirtAddr,
};

use super::kernel::index;
use super::process::SimProcess;

fn table(address: VirtAddr, level: Level, node: Node, children: &[(Node, u16)]) -> Table {
    let on = |node| children.iter().filter(|(at, _)| *at == node).map(|(_, count)| count).sum();
    Table {
        address,
        level,
        node,
        count: 1,
        children: children.iter().map(|(_, count)| count).sum(),
        children_here: on(node),
        most: (0..4).map(|node| (Node(node), on(Node(node)))).max_by_key(|most| most.1).unwrap(),
        is_pooled: false,
    }
}

impl SimProcess {
    /// The guest faults all its tables in again at once.
    pub(super) fn visit_guest(&mut self, order: GuestRequest) -> Option<GuestCensus> {
        let (guest, tables) = (self.guest.as_mut()?, self.regions.len().try_into().unwrap());
        self.credit = order.credit.unwrap_or(self.credit);
        if let Some(placement) = order.placement {
            guest.placement = placement;
            for share in &mut guest.shares {
                let has_tables = match placement {
                    TablePlacement::On(node) => share.node == node,
                    TablePlacement::Replicated => share.vcpus > 0,
                    TablePlacement::Anywhere => share.node == Node(0),
                };
                (share.tables, share.roots) = if has_tables { (tables, 1) } else { (0, 0) };
            }
        }
        Some(guest.clone())
    }

    pub(super) fn count_tables(&self) -> TableCensus {
        let leaves = (0..).map(Region).zip(&self.regions).map(|(region, model)| {
            let children = [
                (model.node, model.resident - model.strays),
                (Node(model.node.0 + 1), model.strays),
            ];
            table(region.start(), Level::Pte, model.table_node, &children)
        });
        let children: Vec<_> = self.regions.iter().map(|model| (model.table_node, 1)).collect();
        let upper = table(VirtAddr(0), Level::Pmd, self.upper_table_node, &children);
        TableCensus { tables: leaves.chain([upper]).collect(), next: None }
    }

    pub(super) fn migrate_tables(&mut self, moves: &[TableMove]) -> TablesMoved {
        let mut result = TablesMoved::default();
        for order in moves {
            match (order.level, &mut self.regions[index(Region::containing(order.address))]) {
                (Level::Pte, model) if model.pinned => result.refusals.push(Refusal::Pinned),
                (Level::Pte, model) => model.table_node = order.to,
                _ => self.upper_table_node = order.to,
            }
        }
        result.tables = (moves.len() - result.refusals.len()) as u64;
        result
    }
}
