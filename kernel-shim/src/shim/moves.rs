//! Runs and moves on the patched kernel.

use hugepaged_mmshim::abi;
use hugepaged_types::{
    Block, Frame, MoveResult, Node, PAGES_PER_REGION, Region, RegionSample, Run, VirtAddr,
};

use super::{Shim, failure};
use crate::locate::{Locating, Moving, Piece};
use crate::{Result, Target};

impl Locating for Shim {
    fn pieces(&self, target: &Target, sample: &RegionSample) -> Result<Option<Vec<Piece>>> {
        let (mut cursor, end) = (sample.region.start(), sample.region.next().start());
        let limit = if sample.huge { 1 } else { PAGES_PER_REGION.into() };
        let mut pieces = Vec::new();
        while cursor < end {
            let (runs, next) = self
                .0
                .runs(target.pidfd(), cursor..end, limit)
                .map_err(failure("MMSHIM_IOC_RUNS"))?;
            pieces.extend(runs.iter().map(|run| Piece {
                run: Run {
                    page: VirtAddr(run.addr).page_number(),
                    frame: Frame(run.frame),
                    pages: run.pages.into(),
                },
                is_shared: run.flags & abi::RUN_SHARED != 0,
                node: run.node.try_into().ok().map(Node),
            }));
            cursor = next;
        }
        Ok(Some(pieces))
    }
}

impl Moving for Shim {
    fn move_region(
        &self,
        target: &Target,
        region: Region,
        block: Block,
        displaces_own: bool,
    ) -> Result<MoveResult> {
        let mut items = [abi::Move {
            addr: region.start().0,
            frame: block.start().0,
            nr_pages: PAGES_PER_REGION,
            ..Default::default()
        }];
        let own = if displaces_own { abi::MOVE_EXCHANGE_OWN } else { 0 };
        let flags = abi::MOVE_EXCHANGE | abi::MOVE_EVICT | own;
        self.0.move_pages(target.pidfd(), &mut items, flags).map_err(failure("MMSHIM_IOC_MOVE"))?;
        let [
            abi::Move {
                moved,
                exchanged,
                displaced,
                evicted,
                pinned,
                unmovable,
                busy,
                shared,
                occupied,
                ..
            },
        ] = items;
        Ok(MoveResult {
            region,
            moved,
            exchanged,
            displaced,
            evicted,
            pinned,
            unmovable,
            busy,
            shared,
            occupied,
        })
    }
}
