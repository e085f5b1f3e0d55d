//! Where pages lie, by `pagemap`.

use hugepaged_types::{PAGES_PER_REGION, RegionSample, Run};

use crate::locate::{Locating, Piece};
use crate::pagemap::Entry;
use crate::{Result, Target};

pub(crate) struct Locator;

impl Locating for Locator {
    fn pieces(&self, target: &Target, sample: &RegionSample) -> Result<Option<Vec<Piece>>> {
        let start = sample.region.start();
        let (entries, pages) = if sample.huge {
            (vec![target.pagemap.entry(start)?], PAGES_PER_REGION.into())
        } else {
            (target.pagemap.region(sample.region)?.into(), 1)
        };
        // Where nothing is shared, only the zero page is not exclusive.
        let is_resident =
            |entry: &Entry| entry.is_present() && (entry.is_exclusive() || sample.shared > 0);
        let piece = |(page, entry): (u64, Entry)| {
            let run = Run { page, frame: entry.frame()?, pages };
            Some(Piece { run, is_shared: !entry.is_exclusive(), node: None })
        };
        let numbered = (start.page_number()..).zip(entries);
        Ok(numbered.filter(|(_, entry)| is_resident(entry)).map(piece).collect())
    }
}
