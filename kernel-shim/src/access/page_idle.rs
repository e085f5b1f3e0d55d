//! Idle page tracking: one bit a frame, which is safe for reclaim and sees KVM guests.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use hugepaged_types::{Frame, PAGES_PER_REGION};

use crate::process::kpageflags::KPageFlags;
use crate::process::pagemap::Entries;
use crate::scratch::Scratch;
use crate::{Error, Process, Result};

const BITMAP: &str = "/sys/kernel/mm/page_idle/bitmap";

pub(crate) struct PageIdle {
    bitmap: File,
    flags: KPageFlags,
}

/// For each page that is private or a file's, the frame whose bit tracks it.
type Heads = [Option<Frame>; PAGES_PER_REGION as usize];

/// A frame's word in the bitmap, as a file offset, and its bit in that word.
fn bit_position(frame: Frame) -> (u64, u64) {
    (frame.0 / 64 * 8, 1 << (frame.0 % 64))
}

/// The bits of these frames, by word.
fn words(heads: &Heads) -> BTreeMap<u64, u64> {
    let mut words = BTreeMap::new();
    for &frame in heads.iter().flatten() {
        let (offset, bit) = bit_position(frame);
        *words.entry(offset).or_default() |= bit;
    }
    words
}

impl PageIdle {
    pub fn probe(ourselves: &Process) -> Result<Self> {
        let opened = File::options().read(true).write(true).open(BITMAP);
        let page_idle = match opened.map_err(Error::file(BITMAP)) {
            Err(error) if error.is_not_found() => {
                return Err(Error::Unsupported(
                    "the kernel lacks CONFIG_IDLE_PAGE_TRACKING".into(),
                ));
            }
            opened => Self { bitmap: opened?, flags: KPageFlags::open() },
        };
        let scratch = Scratch::new(PAGES_PER_REGION, 1)?;
        let entries = ourselves.pagemap.region(scratch.region())?;
        page_idle.mark_idle(&entries)?;
        let touched = page_idle.touched(&entries)?.iter().filter(|&&page| page).count();
        if entries[0].frame().is_none() || touched > entries.len() / 2 {
            return Err(Error::Unsupported(
                "our own pages do not become idle; this needs CAP_SYS_ADMIN".into(),
            ));
        }
        Ok(page_idle)
    }

    /// Only the head of a large folio has a bit. Those of its tails always read as touched.
    fn heads(&self, entries: &Entries) -> Heads {
        let folios = self.flags.large_folios(entries);
        entries.map(|entry| {
            let own = if entry.is_exclusive() || entry.is_file() { entry.frame() } else { None };
            let folio = folios.iter().find(|folio| folio.contains(own));
            folio.map(|folio| Frame(folio.0.start)).or(own)
        })
    }

    pub fn mark_idle(&self, entries: &Entries) -> Result<()> {
        words(&self.heads(entries)).into_iter().try_for_each(|(offset, bits)| {
            // The kernel counts no bytes for a word that memory ends in.
            self.bitmap.write_at(&bits.to_ne_bytes(), offset).map(drop).map_err(Error::file(BITMAP))
        })
    }

    /// For each page, whether it was touched since it was marked.
    pub fn touched(&self, entries: &Entries) -> Result<[bool; PAGES_PER_REGION as usize]> {
        let heads = self.heads(entries);
        let mut idle = words(&heads);
        for (offset, bits) in &mut idle {
            // A word that memory ends in cannot be read, so its frames count as idle.
            let mut word = [u8::MAX; 8];
            self.bitmap.read_at(&mut word, *offset).map_err(Error::file(BITMAP))?;
            *bits = u64::from_ne_bytes(word);
        }
        Ok(heads.map(|head| {
            head.map(bit_position).is_some_and(|(offset, bit)| idle[&offset] & bit == 0)
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn frames_in_the_bitmaps_last_part_of_a_word_read_as_untouched() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[0; 7 * 8]).unwrap();
        let (present, exclusive) = (1 << 63, 1 << 56);
        let entries =
            std::array::from_fn(|index| bytemuck::cast(present | exclusive | (64 + index as u64)));
        let touched =
            PageIdle { bitmap: file, flags: KPageFlags::fixture([]) }.touched(&entries).unwrap();
        assert_eq!(touched, std::array::from_fn(|index| index < 6 * 64));
    }
}
