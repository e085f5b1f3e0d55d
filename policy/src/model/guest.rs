//! A process that runs a virtual machine.

use std::collections::BTreeSet;

use hugepaged_types::{Bytes, GuestBlock, Region, Span};

use crate::time::Time;

#[derive(Debug, Default)]
pub(crate) struct Guest {
    /// The guest's RAM, in the order of its own physical addresses.
    pub ram: Vec<Span>,
    /// The regions where the guest says that its page tables are.
    pub table_blocks: BTreeSet<Region>,
    /// The blocks that it has newly named since `counting_since`.
    pub new_blocks: u64,
    pub counting_since: Time,
}

impl Guest {
    pub fn ram_size(&self) -> Bytes {
        self.ram.iter().map(|span| Bytes::regions(span.length())).sum()
    }

    pub fn region_of(&self, block: GuestBlock) -> Option<Region> {
        let mut offset = u64::from(block.0);
        for span in &self.ram {
            if offset < span.length() {
                return Some(Region(span.start.0 + offset));
            }
            offset -= span.length();
        }
        None
    }
}
