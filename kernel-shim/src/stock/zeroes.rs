//! Tells, from outside, how many base pages of a huge page hold only zeroes.

use std::fs::File;
use std::os::unix::fs::FileExt;

use hugepaged_types::{PAGES_PER_REGION, Region};

use crate::Target;

/// A huge page costs this many reads, and three times as many more if they disagree.
const FIRST_SAMPLE: u16 = 16;

/// `process_vm_readv` would unshare pages after a fork. What is read is compared and dropped.
fn open_memory(target: &Target) -> Option<File> {
    let memory = File::open(target.path("mem")).ok()?;
    target.ensure_alive().ok().map(|()| memory)
}

/// `None` if the memory cannot be read.
pub(super) fn count(target: &Target, region: Region) -> Option<u16> {
    const AT_ONCE: u16 = 16;
    let memory = open_memory(target)?;
    let mut pages = vec![[0u8; 4096]; AT_ONCE.into()];
    (0..PAGES_PER_REGION).step_by(AT_ONCE.into()).try_fold(0, |zero, first| {
        memory.read_exact_at(pages.as_flattened_mut(), region.page(first).0).ok()?;
        Some(zero + pages.iter().map(|page| u16::from(*page == [0; 4096])).sum::<u16>())
    })
}

/// As [`count`], from a sample.
pub(super) fn estimate(target: &Target, region: Region) -> Option<u16> {
    let memory = open_memory(target)?;
    let mut random = fastrand::Rng::new();
    let mut page = [0u8; 4096];
    // One at random from each stretch, so that no regular pattern can hide.
    let mut count_among = |sample: u16| {
        let stretch = PAGES_PER_REGION / sample;
        (0..sample).try_fold(0, |zero, index| {
            memory
                .read_exact_at(&mut page, region.page(index * stretch + random.u16(..stretch)).0)
                .ok()?;
            Some(zero + u16::from(page == [0; 4096]))
        })
    };
    let first = count_among(FIRST_SAMPLE)?;
    if first == 0 || first == FIRST_SAMPLE {
        return Some(first * (PAGES_PER_REGION / FIRST_SAMPLE));
    }
    let all = first + count_among(FIRST_SAMPLE)? + count_among(2 * FIRST_SAMPLE)?;
    Some(all * (PAGES_PER_REGION / (4 * FIRST_SAMPLE)))
}
