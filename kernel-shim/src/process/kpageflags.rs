//! `/proc/kpageflags`: the flags and folios of the frames that a process maps.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use hugepaged_types::{Block, Frame, PAGES_PER_REGION};
use procfs::PhysicalPageFlags as Flags;

use super::pagemap::Entries;

const PAGES: usize = PAGES_PER_REGION as usize;
/// Frames up to this far apart are read in one call.
const MAX_GAP: u64 = 8;

/// A compound page of any size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Folio(pub Range<u64>);

impl Folio {
    pub fn contains(&self, frame: Option<Frame>) -> bool {
        frame.is_some_and(|frame| self.0.contains(&frame.0))
    }

    /// Whether the entries map the whole folio, in order.
    pub fn is_fully_mapped(&self, entries: &Entries) -> bool {
        let head = entries.iter().position(|entry| entry.frame() == Some(Frame(self.0.start)));
        let mut rest = entries[head.unwrap_or(PAGES)..].iter();
        self.0.clone().all(|frame| rest.next().is_some_and(|it| it.frame() == Some(Frame(frame))))
    }
}

/// Leaves the words of unreadable frames as they are.
fn read(file: Option<&File>, first: u64, words: &mut [u64]) {
    if let Some(file) = file {
        let _ = file.read_exact_at(bytemuck::cast_slice_mut(words), first * 8);
    }
}

/// Each entry's word in `kpageflags`, `kpagecount` or `kpagecgroup`, or else zero.
pub(crate) fn read_words(file: Option<&File>, entries: &Entries) -> [u64; PAGES] {
    let numbered = entries.iter().enumerate();
    let mut frames: Vec<(u64, usize)> =
        numbered.filter_map(|(index, entry)| Some((entry.frame()?.0, index))).collect();
    frames.sort_unstable();
    let mut all = [0; PAGES];
    let mut words = Vec::new();
    for near in frames.chunk_by(|a, b| b.0 - a.0 <= MAX_GAP) {
        let offset = |frame: u64| usize::try_from(frame - near[0].0).expect("they are near");
        words.clear();
        words.resize(offset(near[near.len() - 1].0) + 1, 0);
        read(file, near[0].0, &mut words);
        for &(frame, index) in near {
            all[index] = words[offset(frame)];
        }
    }
    all
}

#[derive(Debug)]
pub(crate) struct KPageFlags(Option<File>);

impl KPageFlags {
    /// Without root no frame has any flag, which makes callers take the cautious view.
    pub fn open() -> Self {
        Self(File::open("/proc/kpageflags").ok())
    }

    #[cfg(test)]
    pub fn fixture(frames: impl IntoIterator<Item = Flags>) -> Self {
        let bytes: Vec<u8> = frames.into_iter().flat_map(|it| it.bits().to_ne_bytes()).collect();
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&bytes, 0).unwrap();
        Self(Some(file))
    }

    /// A frame's flags, with those of its head page, which a tail does not show before Linux 6.10.
    pub fn of(&self, frame: Option<Frame>) -> Flags {
        let own = self.own(frame);
        match frame {
            Some(tail) if own.contains(Flags::COMPOUND_TAIL) => {
                own | self.head_flags(&self.folio_of(tail))
            }
            _ => own,
        }
    }

    fn head_flags(&self, folio: &Folio) -> Flags {
        self.own(Some(Frame(folio.0.start))) - Flags::COMPOUND_HEAD
    }

    fn own(&self, frame: Option<Frame>) -> Flags {
        let mut word = [0];
        if let Some(frame) = frame {
            read(self.0.as_ref(), frame.0, &mut word);
        }
        Flags::from_bits_truncate(word[0])
    }

    /// Tests a flag that each frame of a folio shows by itself, such as `THP` or `ZERO_PAGE`.
    pub fn has(&self, frame: Option<Frame>, flag: Flags) -> bool {
        self.own(frame).intersects(flag)
    }

    /// As [`Self::of`], for each entry's frame.
    pub fn of_all(&self, entries: &Entries) -> [Flags; PAGES] {
        let mut all = self.read_all(entries);
        for folio in self.folios_among(entries, &all) {
            let inherited = self.head_flags(&folio);
            for (entry, flags) in entries.iter().zip(&mut all) {
                if folio.contains(entry.frame()) {
                    *flags |= inherited;
                }
            }
        }
        all
    }

    /// The compound pages that the entries map some of.
    pub fn large_folios(&self, entries: &Entries) -> Vec<Folio> {
        self.folios_among(entries, &self.read_all(entries))
    }

    fn read_all(&self, entries: &Entries) -> [Flags; PAGES] {
        read_words(self.0.as_ref(), entries).map(Flags::from_bits_truncate)
    }

    /// Whether the frame is part of a folio of 2 MiB, the only kind whose middle frame is a tail.
    pub fn is_in_huge_page(&self, frame: Frame) -> bool {
        let middle = Frame(Block::containing(frame).start().0 + PAGES as u64 / 2);
        self.has(Some(middle), Flags::COMPOUND_TAIL)
    }

    fn folios_among(&self, entries: &Entries, flags: &[Flags; PAGES]) -> Vec<Folio> {
        let mut folios = Vec::<Folio>::new();
        for (entry, flags) in entries.iter().zip(flags) {
            if let Some(frame) = entry.frame()
                && flags.intersects(Flags::COMPOUND_HEAD | Flags::COMPOUND_TAIL)
                && !folios.iter().rev().any(|folio| folio.contains(Some(frame)))
            {
                folios.push(self.folio_of(frame));
            }
        }
        folios
    }

    /// A folio is aligned to its size, so it fills each aligned range whose middle is a tail.
    fn folio_of(&self, frame: Frame) -> Folio {
        let start = |pages: u64| frame.0 / pages * pages;
        let sizes = (1..=PAGES_PER_REGION.ilog2()).map(|order| 1u64 << order);
        let is_filled =
            |&pages: &u64| self.has(Some(Frame(start(pages) + pages / 2)), Flags::COMPOUND_TAIL);
        let pages = sizes.take_while(is_filled).last().unwrap_or(1);
        Folio(start(pages)..start(pages) + pages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::pagemap::Entry;

    #[test]
    fn folios_of_any_size_are_found_also_without_their_heads() {
        let mut frames = vec![Flags::empty(); 1024];
        for (head, pages) in [(16, 16), (32, 4), (512, 512)] {
            frames[head..head + pages].fill(Flags::COMPOUND_TAIL);
            frames[head] = Flags::COMPOUND_HEAD | Flags::SWAPBACKED;
        }
        let flags = KPageFlags::fixture(frames);
        let mapped: Vec<u64> = [7].into_iter().chain(16..32).chain([33, 34, 900]).collect();
        let entries = Entry::fixture(&mapped);
        let folios = flags.large_folios(&entries);
        assert_eq!(folios, [Folio(16..32), Folio(32..36), Folio(512..1024)]);
        assert_eq!(
            Vec::from_iter(folios.iter().map(|it| it.is_fully_mapped(&entries))),
            [true, false, false]
        );
        let inherited = flags.of_all(&entries).map(|flags| flags.contains(Flags::SWAPBACKED));
        assert_eq!(inherited, std::array::from_fn(|index| (1..mapped.len()).contains(&index)));
        assert!(flags.of(Some(Frame(900))).contains(Flags::SWAPBACKED));
    }
}
