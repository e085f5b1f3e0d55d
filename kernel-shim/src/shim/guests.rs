//! Virtual machines on the patched kernel.

use hugepaged_mmshim::abi;
use hugepaged_types::{
    Block, Bytes, Frame, FreePagesZeroed, GuestCensus, GuestRequest, Node, NodeShare, PooledBlock,
    TablePlacement, Trades,
};

use super::{Shim, failure};
use crate::guests::{Guests, Scrubbing, TablePool};
use crate::{Error, Result, Target};

impl Guests for Shim {
    fn visit(&self, target: &Target, order: GuestRequest) -> Result<Option<GuestCensus>> {
        let placement = order.placement.map(|placement| match placement {
            TablePlacement::Anywhere => abi::GUEST_ANYWHERE,
            TablePlacement::On(node) => node.0.into(),
            TablePlacement::Replicated => abi::GUEST_REPLICATED,
        });
        let most = i32::MAX.cast_unsigned();
        let credit = order.credit.map(|it| it.whole_regions().try_into().unwrap_or(most).min(most));
        let (guest, shares) = match self.0.guest(target.pidfd(), placement, credit) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return Ok(None),
            result => result.map_err(failure("MMSHIM_IOC_GUEST"))?,
        };
        let shares = (0..).map(Node).zip(shares).filter(|(_, it)| *it != abi::Share::default());
        Ok(Some(GuestCensus {
            placement: match guest.placement {
                abi::GUEST_REPLICATED => TablePlacement::Replicated,
                node => node.try_into().map(Node).map(TablePlacement::On).unwrap_or_default(),
            },
            shares: shares
                .map(|(node, abi::Share { tables, roots, vcpus })| NodeShare {
                    node,
                    tables,
                    roots,
                    vcpus,
                })
                .collect(),
            trades: Trades {
                done: guest.traded,
                refused: guest.refused,
                throttled: guest.throttled,
                malformed: guest.malformed,
            },
        }))
    }
}

impl TablePool for Shim {
    fn resize(&self, node: Node, blocks: u32) -> Result<()> {
        let done = self.0.resize_pool(node.0.into(), blocks);
        done.map(drop).map_err(Error::call("MMSHIM_IOC_RESIZE_POOL"))
    }

    fn blocks(&self) -> Result<Vec<PooledBlock>> {
        let block = |pooled: &abi::Pooled| {
            Some(PooledBlock {
                block: Block::containing(Frame(pooled.frame)),
                node: Node(pooled.node.try_into().ok()?),
                free_pages: pooled.free.try_into().ok()?,
            })
        };
        let all = self.0.pool().map_err(Error::call("MMSHIM_IOC_LIST_POOL"))?;
        Ok(all.iter().filter_map(block).collect())
    }
}

impl Scrubbing for Shim {
    fn scrub(&self, from: Block, blocks: u16) -> Result<FreePagesZeroed> {
        let done = self.0.scrub(from.start().0, blocks.into());
        let done = done.map_err(Error::call("MMSHIM_IOC_SCRUB"))?;
        Ok(FreePagesZeroed {
            next: (done.next > 0).then_some(Block::containing(Frame(done.next))),
            examined: Bytes::regions(done.blocks),
            cleared: Bytes::pages(done.cleared),
        })
    }
}
