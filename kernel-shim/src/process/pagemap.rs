//! `/proc/PID/pagemap`, a region at a time.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytemuck::{Pod, Zeroable};
use hugepaged_types::{Block, Frame, PAGES_PER_REGION, Region, Span, VirtAddr};
use nix::errno::Errno;

use crate::{Error, Result, sys};

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Entry(u64);

impl Entry {
    pub fn is_present(self) -> bool {
        self.0 >> 63 == 1
    }

    /// Migration entries and PTE markers count as swapped too.
    pub fn is_swapped(self) -> bool {
        (self.0 >> 62) & 1 == 1
    }

    /// Whether the page belongs to a file or to shared anonymous memory.
    pub fn is_file(self) -> bool {
        (self.0 >> 61) & 1 == 1
    }

    pub fn is_exclusive(self) -> bool {
        (self.0 >> 56) & 1 == 1
    }

    /// The PFN, which is hidden from a reader without CAP_SYS_ADMIN.
    pub fn frame(self) -> Option<Frame> {
        let number = self.0 & ((1 << 55) - 1);
        (self.is_present() && number != 0).then_some(Frame(number))
    }

    /// A region whose first pages are private and lie in these frames.
    #[cfg(test)]
    pub fn fixture(frames: &[u64]) -> Entries {
        std::array::from_fn(|index| Self(frames.get(index).map_or(0, |it| 1 << 63 | 1 << 56 | it)))
    }
}

pub(crate) type Entries = [Entry; PAGES_PER_REGION as usize];

/// Whether the entries map all of one aligned 2 MiB block, in order.
pub(crate) fn maps_whole_block(entries: &Entries) -> bool {
    entries[0].frame().is_some_and(|first| {
        first == Block::containing(first).start()
            && (first.0..).zip(entries).all(|(frame, entry)| entry.frame() == Some(Frame(frame)))
    })
}

pub(crate) enum NextOccupied {
    Found {
        region: Region,
        huge: bool,
    },
    Nothing,
    /// This kernel lacks `PAGEMAP_SCAN`, and so cannot skip holes.
    Unsupported,
}

#[derive(Debug)]
pub(crate) struct Pagemap(File);

impl Pagemap {
    pub fn open(tid: i32) -> Result<Self> {
        let path = format!("/proc/{tid}/pagemap");
        File::open(&path).map(Self).map_err(Error::file(path))
    }

    fn read(&self, start: VirtAddr, entries: &mut [Entry]) -> Result<()> {
        let bytes = bytemuck::cast_slice_mut(entries);
        let offset = start.page_number() * size_of::<Entry>() as u64;
        match self.0.read_at(bytes, offset).map_err(Error::call("reading pagemap"))? {
            length if length == bytes.len() => Ok(()),
            _ => Err(Error::Gone),
        }
    }

    pub fn entry(&self, page: VirtAddr) -> Result<Entry> {
        let mut entry = [Entry(0)];
        self.read(page, &mut entry)?;
        Ok(entry[0])
    }

    pub fn region(&self, region: Region) -> Result<Entries> {
        self.entries_from(region.start())
    }

    pub fn entries_from(&self, page: VirtAddr) -> Result<Entries> {
        let mut entries = [Entry(0); PAGES_PER_REGION as usize];
        self.read(page, &mut entries)?;
        Ok(entries)
    }

    pub fn next_occupied(&self, span: Span) -> Result<NextOccupied> {
        match sys::first_occupied_page(&self.0, span.start.start(), span.end.start()) {
            Ok(Some((page, huge))) => {
                Ok(NextOccupied::Found { region: Region::containing(page), huge })
            }
            Ok(None) => Ok(NextOccupied::Nothing),
            Err(Errno::ENOTTY | Errno::EINVAL) => Ok(NextOccupied::Unsupported),
            Err(errno) => Err(Error::call("PAGEMAP_SCAN")(errno)),
        }
    }
}
