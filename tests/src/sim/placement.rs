//! Where a simulated process's regions lie. One that has no block is scattered, outside the model.

use hugepaged_types::{
    Block, Bytes, Frame, LayoutSlice, MoveResult, Region, RegionLayout, Run, RunLengths, Span,
};

use super::kernel::index;
use super::memory::{Memory, block_at};
use super::process::SimProcess;

impl SimProcess {
    /// Its one mapping ends with its last resident region.
    pub(super) fn locate(&self, from: Region, limit: usize) -> LayoutSlice {
        let end =
            self.regions.iter().rposition(|model| model.resident > 0).map_or(0, |last| last + 1);
        let mapping = Span { start: Region::FIRST, end: Region(end as u64) };
        let all = mapping.from(from).into_iter().flat_map(Span::regions);
        let (mut runs, mut regions) = (RunLengths::default(), Vec::new());
        for region in all.filter(|&region| self.regions[index(region)].resident > 0) {
            if regions.len() == limit {
                return LayoutSlice { next: region, runs, regions };
            }
            let model = self.regions[index(region)];
            let frame = model.block.map_or(Frame(1), Block::start);
            runs.push(Run {
                page: region.start().page_number(),
                frame,
                pages: model.resident.into(),
            });
            regions.push(RegionLayout {
                region,
                mapping,
                private: if model.shared { 0 } else { model.resident },
                home: model.block.map(|block| (block, model.resident)),
                node: Some(model.node),
                gigantic: model.gigantic,
            });
        }
        LayoutSlice { next: Region::END, runs, regions }
    }

    pub(super) fn move_to(
        &mut self,
        region: Region,
        block: Block,
        displaces_own: bool,
        memory: &mut Memory,
    ) -> MoveResult {
        let mut result = MoveResult { region, ..MoveResult::default() };
        let (model, target) = (self.regions[index(region)], memory.blocks[block_at(block)]);
        let own = self.regions.iter().position(|other| other.block == Some(block));
        match own {
            _ if model.block == Some(block) => {}
            _ if model.pinned => result.pinned = model.resident,
            _ if target.unmovable > 0 || target.held => result.unmovable = model.resident,
            Some(_) if !displaces_own => result.occupied = model.resident,
            None if target.movable == 0 => result.moved = model.resident,
            _ => result.exchanged = model.resident,
        }
        if result.moved + result.exchanged > 0 {
            result.displaced = own.map_or(0, |_| model.resident);
            own.into_iter().for_each(|own| self.regions[own].block = model.block);
            model.block.into_iter().for_each(|old| memory.blocks[block_at(old)] = target);
            memory.blocks[block_at(block)].movable = model.resident;
            memory.copied += Bytes::pages(model.resident + result.exchanged);
            self.regions[index(region)].block = Some(block);
        }
        result
    }
}
