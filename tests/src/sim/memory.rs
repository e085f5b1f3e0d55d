//! Physical memory, block by block. It counts other people's pages, and ours once they are placed.

use std::time::Duration;

use hugepaged_types::{
    Block, Bytes, Census, EvacuationStep, FrameReply, FrameRequest, FreePagesZeroed, Gigabyte,
    GigabyteId, Node, NodeRange, PAGES_PER_REGION, REGIONS_PER_GIGABYTE, Refusal, ReservedBlocks,
    StepResult,
};

const BLOCKS: usize = REGIONS_PER_GIGABYTE as usize;

#[derive(Clone, Copy, Debug, Default)]
pub struct SimBlock {
    pub movable: u16,
    pub unmovable: u16,
    /// It looks movable, and is not.
    pub pinned: bool,
    pub held: bool,
    pub zeroed: bool,
}

impl SimBlock {
    fn free(&self) -> u16 {
        if self.held { 0 } else { PAGES_PER_REGION - self.movable - self.unmovable }
    }
}

#[derive(Debug, Default)]
pub struct Memory {
    pub blocks: Vec<SimBlock>,
    pub loose: ReservedBlocks,
    pub copied: Bytes,
    pub zeroed: Bytes,
    /// What proactive compaction passes by.
    pub anchored: Vec<std::ops::Range<Block>>,
}

pub(super) fn block_at(block: Block) -> usize {
    block.0.try_into().unwrap()
}

impl Memory {
    /// From the movable pages in each block of each gigabyte.
    pub fn new(occupancy: &[u16]) -> Self {
        let gigabyte = |&movable| [SimBlock { movable, ..SimBlock::default() }; BLOCKS];
        Self { blocks: occupancy.iter().flat_map(gigabyte).collect(), ..Self::default() }
    }

    pub fn gigabyte(&mut self, id: GigabyteId) -> &mut [SimBlock] {
        &mut self.blocks[block_at(id.block(0))..][..BLOCKS]
    }

    pub fn held(&self) -> Bytes {
        let placed = self.blocks.iter().filter(|block| block.held).count();
        Bytes::regions(placed as u64 + u64::from(self.loose.held))
    }

    /// Gives a held block to a process.
    pub(super) fn hand_out(&mut self, block: Block) -> Result<(), Refusal> {
        let block = Some(&mut self.blocks[block_at(block)]).filter(|block| block.held);
        *block.ok_or(Refusal::NotHeld)? =
            SimBlock { movable: PAGES_PER_REGION, ..SimBlock::default() };
        self.copied += Bytes::REGION;
        Ok(())
    }

    pub(super) fn execute(&mut self, request: &FrameRequest) -> (FrameReply, Duration) {
        let work = self.copied + self.zeroed;
        let reply = match *request {
            FrameRequest::Count => FrameReply::Counted(Census {
                gigabytes: self.blocks.chunks(BLOCKS).map(count).collect(),
                zones: vec![NodeRange {
                    node: Node(0),
                    blocks: Block(0)..Block(self.blocks.len() as u64),
                }],
            }),
            FrameRequest::Evacuate(ref step) => FrameReply::Evacuated(self.evacuate(step)),
            FrameRequest::Zero { gigabyte, blocks } => {
                let dirty = self.gigabyte(gigabyte).iter_mut().filter(|b| b.held && !b.zeroed);
                let zeroed = dirty.take(blocks.into()).map(|block| block.zeroed = true).count();
                self.zeroed += Bytes::regions(zeroed as u64);
                let sum = |of: fn(&SimBlock) -> bool, blocks: &[SimBlock]| {
                    blocks.iter().map(|b| u16::from(of(b))).sum()
                };
                let blocks = self.gigabyte(gigabyte);
                FrameReply::Reserved(ReservedBlocks {
                    held: sum(|b| b.held, blocks),
                    zeroed: sum(|b| b.zeroed, blocks),
                })
            }
            FrameRequest::Release(gigabyte) => {
                self.gigabyte(gigabyte)
                    .iter_mut()
                    .for_each(|b| (b.held, b.zeroed) = (false, false));
                FrameReply::Reserved(ReservedBlocks::default())
            }
            FrameRequest::Anchor(ref blocks) => {
                self.anchored.clone_from(blocks);
                FrameReply::Anchored
            }
            FrameRequest::PoolTables(_) => FrameReply::TablePool(Vec::new()),
            FrameRequest::PoolGroups(_)
            | FrameRequest::ListCpus
            | FrameRequest::TimeTransfers(_) => unreachable!("the kernel answers these"),
            FrameRequest::ZeroFreePages { from, blocks } => {
                let end = self.blocks.len().min(block_at(from) + usize::from(blocks));
                let examined = Bytes::regions((end - block_at(from)) as u64);
                self.zeroed += examined;
                let next = (end < self.blocks.len()).then_some(Block(end as u64));
                FrameReply::FreePagesZeroed(FreePagesZeroed { next, examined, cleared: examined })
            }
            FrameRequest::ReserveBlocks { blocks, zero, .. } => {
                let zeroed = blocks.min(self.loose.zeroed + zero);
                self.zeroed += Bytes::regions(zeroed.saturating_sub(self.loose.zeroed));
                self.loose = ReservedBlocks { held: blocks, zeroed };
                FrameReply::Reserved(self.loose)
            }
        };
        let work = (self.copied + self.zeroed).saturating_sub(work);
        (reply, Duration::from_micros(100 + work.whole_pages()))
    }

    fn evacuate(&mut self, step: &EvacuationStep) -> StepResult {
        let mut result = StepResult::default();
        for index in step.blocks.clone().map(usize::from) {
            let block = self.gigabyte(step.source)[index];
            if block.unmovable > 0 {
                result.obstacle = Some(Refusal::Unmovable);
            } else if block.movable > 0 && step.max_copied == Bytes::ZERO {
            } else if block.pinned {
                result.obstacle = Some(Refusal::Pinned);
            } else {
                let movable = self.spread(block.movable, &step.targets);
                result.copied += Bytes::pages(block.movable - movable);
                self.gigabyte(step.source)[index] =
                    SimBlock { movable, held: movable == 0, ..block };
                result.held += u16::from(movable == 0);
                result.obstacle =
                    result.obstacle.or((movable > 0).then_some(Refusal::NoHugePageFree));
            }
        }
        self.copied += result.copied;
        result
    }

    /// Returns the pages that found no room.
    fn spread(&mut self, mut pages: u16, targets: &[GigabyteId]) -> u16 {
        for &target in targets {
            for block in self.gigabyte(target) {
                let part = pages.min(block.free());
                (block.movable, pages) = (block.movable + part, pages - part);
            }
        }
        pages
    }
}

fn count(blocks: &[SimBlock]) -> Gigabyte {
    let sum =
        |pages: fn(&SimBlock) -> u16| blocks.iter().map(|block| Bytes::pages(pages(block))).sum();
    Gigabyte {
        node: Some(Node(0)),
        free: sum(SimBlock::free),
        movable: sum(|block| block.movable),
        unmovable: sum(|block| block.unmovable),
        held: sum(|block| if block.held { PAGES_PER_REGION } else { 0 }),
        unmovable_blocks: std::array::from_fn(|word| {
            (0..64).map(|bit| u64::from(blocks[word * 64 + bit].unmovable > 0) << bit).sum()
        }),
        ..Gigabyte::default()
    }
}
