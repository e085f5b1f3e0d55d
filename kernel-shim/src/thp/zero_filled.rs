//! Counts the zero-filled base pages of a huge page, through `/proc/PID/mem`.

use std::fs::File;
use std::os::unix::fs::FileExt;

use hugepaged_types::{PAGES_PER_REGION, Region};

use crate::Process;

/// A huge page costs this many reads, and three times as many more if they disagree.
const FIRST_SAMPLE: u16 = 16;

/// `process_vm_readv` would unshare pages after a fork. What is read is compared and dropped.
pub(super) fn open_memory(process: &Process) -> Option<File> {
    let memory = File::open(process.path("mem")).ok()?;
    process.ensure_alive().ok()?;
    Some(memory)
}

/// `None` if the memory cannot be read.
pub(super) fn count(process: &Process, region: Region) -> Option<u16> {
    const AT_ONCE: u16 = 16;
    let memory = open_memory(process)?;
    let mut pages = vec![[0u8; 4096]; AT_ONCE.into()];
    (0..PAGES_PER_REGION).step_by(AT_ONCE.into()).try_fold(0, |zero, first| {
        memory.read_exact_at(pages.as_flattened_mut(), region.page(first).0).ok()?;
        Some(zero + pages.iter().map(|page| u16::from(*page == [0; 4096])).sum::<u16>())
    })
}

/// Reads one page at random from each stride, so that no regular pattern can hide.
fn count_among(memory: &File, region: Region, sample: u16) -> Option<u16> {
    let (mut page, stride) = ([0u8; 4096], PAGES_PER_REGION / sample);
    (0..sample).try_fold(0, |zero, index| {
        let address = region.page(index * stride + fastrand::u16(..stride));
        memory.read_exact_at(&mut page, address.0).ok()?;
        Some(zero + u16::from(page == [0; 4096]))
    })
}

/// As [`count`], from a sample of fixed size. It is rough for one region, and unbiased over many.
pub(super) fn sample(memory: &File, region: Region) -> Option<u16> {
    Some(count_among(memory, region, FIRST_SAMPLE)? * (PAGES_PER_REGION / FIRST_SAMPLE))
}

/// As [`count`], from a sample that grows if its pages disagree.
pub(super) fn estimate(process: &Process, region: Region) -> Option<u16> {
    let memory = open_memory(process)?;
    let count_among = |sample| count_among(&memory, region, sample);
    let first = count_among(FIRST_SAMPLE)?;
    if first == 0 || first == FIRST_SAMPLE {
        return Some(first * (PAGES_PER_REGION / FIRST_SAMPLE));
    }
    let all = first + count_among(FIRST_SAMPLE)? + count_among(2 * FIRST_SAMPLE)?;
    Some(all * (PAGES_PER_REGION / (4 * FIRST_SAMPLE)))
}
