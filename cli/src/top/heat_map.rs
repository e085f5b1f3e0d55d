//! An address space as a sequence of cells. Empty stretches take no room.

use hugepaged_api::RegionRun;
use hugepaged_types::{Bytes, PAGES_PER_REGION};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Huge,
    /// Hot, and not huge yet.
    Hot,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    pub address: u64,
    /// The kind of most of the cell's regions.
    pub kind: Kind,
    /// The mean number of pages touched in a region, where that is known.
    pub coverage: Option<u64>,
}

impl Cell {
    pub fn symbol(self) -> char {
        const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
        match self.coverage {
            None => '?',
            Some(0) => '·',
            Some(pages) => {
                BARS[usize::try_from((pages - 1) * 8 / u64::from(PAGES_PER_REGION))
                    .map_or(7, |bar| bar.min(7))]
            }
        }
    }
}

fn kind_of(run: &RegionRun) -> Kind {
    match run.state.as_str() {
        "huge" => Kind::Huge,
        "waiting" | "would-promote" | "observed" | "paused" | "policy-off" | "max-huge"
        | "rule-max-huge" | "low-overhead" | "memory-pressure" | "fragmented" | "max-added-rss" => {
            Kind::Hot
        }
        _ => Kind::Other,
    }
}

/// At most `room` cells, and the regions in each.
pub fn cells(runs: &[RegionRun], room: usize) -> (Vec<Cell>, u64) {
    let length = |run: &RegionRun| Bytes(run.end.saturating_sub(run.start)).whole_regions();
    let per_cell = runs.iter().map(length).sum::<u64>().div_ceil(room.max(1) as u64).max(1);
    let mut pieces: Vec<Vec<(u64, &RegionRun, u64)>> = Vec::new();
    let mut free = 0;
    for run in runs {
        let mut done = 0;
        while done < length(run) {
            if free == 0 {
                pieces.push(Vec::new());
                free = per_cell;
            }
            let regions = free.min(length(run) - done);
            if let Some(cell) = pieces.last_mut() {
                cell.push((run.start + Bytes::regions(done).0, run, regions));
            }
            done += regions;
            free -= regions;
        }
    }
    (pieces.iter().map(|pieces| blend(pieces)).collect(), per_cell)
}

/// Each piece is an address, its run, and a number of regions.
fn blend(pieces: &[(u64, &RegionRun, u64)]) -> Cell {
    let share = |kind: &Kind| -> u64 {
        pieces.iter().filter(|piece| kind_of(piece.1) == *kind).map(|piece| piece.2).sum()
    };
    let known =
        pieces.iter().filter_map(|&(_, run, regions)| Some((run.coverage? * regions, regions)));
    let (pages, regions) = known.fold((0, 0), |sum, piece| (sum.0 + piece.0, sum.1 + piece.1));
    Cell {
        address: pieces[0].0,
        kind: [Kind::Other, Kind::Hot, Kind::Huge]
            .into_iter()
            .max_by_key(share)
            .unwrap_or(Kind::Other),
        coverage: (regions > 0).then(|| pages.div_ceil(regions)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_skip_holes_and_blend_what_they_cover() {
        let run = |regions: std::ops::Range<u64>, state: &str, coverage| RegionRun {
            start: Bytes::regions(regions.start).0,
            end: Bytes::regions(regions.end).0,
            state: state.into(),
            coverage,
            ..RegionRun::default()
        };
        let runs = [
            run(0..7, "huge", Some(512)),
            run(9000..9005, "cold", Some(0)),
            run(9005..9007, "measuring", None),
        ];
        let (cells, per_cell) = cells(&runs, 4);
        assert_eq!(
            (cells.iter().map(|cell| cell.symbol()).collect::<String>(), per_cell),
            ("█▆·?".into(), 4)
        );
        assert!(cells.iter().map(|cell| cell.kind).eq([
            Kind::Huge,
            Kind::Huge,
            Kind::Other,
            Kind::Other
        ]));
        assert_eq!(cells[2].address, Bytes::regions(9001u64).0);
    }
}
