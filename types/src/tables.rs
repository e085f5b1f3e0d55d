//! Page tables, and the NUMA nodes that they lie on.

use crate::{Node, Refusal, VirtAddr};

/// A set of NUMA nodes. Nodes from 63 up count as one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeSet(u64);

impl NodeSet {
    pub const fn count(self) -> u32 {
        self.0.count_ones()
    }

    pub fn contains(self, node: Node) -> bool {
        self.0 & Self::from_iter([node]).0 != 0
    }

    pub fn insert(&mut self, node: Node) {
        self.0 |= Self::from_iter([node]).0;
    }

    pub fn nodes(self) -> impl Iterator<Item = Node> {
        (0..64).map(Node).filter(move |&node| self.contains(node))
    }
}

impl FromIterator<Node> for NodeSet {
    fn from_iter<I: IntoIterator<Item = Node>>(nodes: I) -> Self {
        Self(nodes.into_iter().fold(0, |set, node| set | 1 << node.0.min(63)))
    }
}

/// Page-table levels, from the leaves up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// The PTE tables deposited with a PMD table, for splitting its huge pages.
    Deposit,
    Pte,
    Pmd,
    Pud,
}

/// A table that can migrate, or the deposits that one PMD table has on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Table {
    pub address: VirtAddr,
    pub level: Level,
    pub node: Node,
    pub count: u16,
    /// The pages and tables that this table points to.
    pub children: u16,
    pub children_here: u16,
    /// The node with the most children, and how many it has.
    pub most: (Node, u16),
    pub is_pooled: bool,
}

/// A position in a walk of the page tables. The default is the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TableCursor(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableCensus {
    /// Each table comes after its children.
    pub tables: Vec<Table>,
    /// The position to resume from, or `None` after the last slice.
    pub next: Option<TableCursor>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableMove {
    pub address: VirtAddr,
    pub level: Level,
    pub to: Node,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TablesMoved {
    pub tables: u64,
    pub refusals: Vec<Refusal>,
}
