//! The memory that processes really hold, by their frames. RSS misses the part of a huge page that
//! was released, and counts pages that were given up with `MADV_FREE`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use hugepaged_types::Bytes;
use procfs::PhysicalPageFlags as Flags;
use procfs::process::{MMPermissions, Process};

use super::smaps_rollup;

const FRAMES_PER_BLOCK: u64 = 512;

fn anonymous_frames(pid: i32) -> Vec<u64> {
    let pagemap = File::open(format!("/proc/{pid}/pagemap")).unwrap();
    let maps = Process::new(pid).unwrap().maps().unwrap();
    let is_private =
        |perms: MMPermissions| perms.contains(MMPermissions::READ | MMPermissions::PRIVATE);
    let mut frames = Vec::new();
    for (start, end) in maps.iter().filter(|map| is_private(map.perms)).map(|map| map.address) {
        let mut bytes = vec![0; usize::try_from((end - start) / 4096 * 8).unwrap()];
        pagemap.read_exact_at(&mut bytes, start / 4096 * 8).unwrap();
        let entries = bytes.as_chunks().0.iter().map(|&entry| u64::from_ne_bytes(entry));
        // Present, and neither swapped nor of a file.
        frames.extend(entries.filter(|entry| entry >> 61 == 0b100).map(|it| it & ((1 << 55) - 1)));
    }
    frames
}

/// What the process's memfds hold, mapped or not.
fn in_memfds(pid: i32) -> Bytes {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().map(|it| it.path());
    let is_memfd = |link: &PathBuf| {
        fs::read_link(link).is_ok_and(|it| it.to_string_lossy().starts_with("/memfd:"))
    };
    links.filter(is_memfd).flat_map(fs::metadata).map(|it| Bytes(it.blocks() * 512)).sum()
}

/// A process and the children that it has forked, each frame once, with their page tables.
pub fn held(parent: i32, children: &[i32]) -> Bytes {
    let pids = || [parent].into_iter().chain(children.iter().copied());
    let frames = Vec::from_iter(BTreeSet::from_iter(pids().flat_map(anonymous_frames)));
    let file = File::open("/proc/kpageflags").unwrap();
    let pages_in_block = |frames: &[u64]| {
        let mut word = [0; 8];
        let middle = frames[0] / FRAMES_PER_BLOCK * FRAMES_PER_BLOCK + FRAMES_PER_BLOCK / 2;
        let _ = file.read_exact_at(&mut word, middle * 8);
        let flags = Flags::from_bits_truncate(u64::from_ne_bytes(word));
        match flags.contains(Flags::THP | Flags::COMPOUND_TAIL) {
            true if flags.contains(Flags::ZERO_PAGE) => 0,
            true => FRAMES_PER_BLOCK,
            false => frames.len() as u64,
        }
    };
    let blocks = frames.chunk_by(|a, b| a / FRAMES_PER_BLOCK == b / FRAMES_PER_BLOCK);
    let tables = |pid| Bytes::kib(Process::new(pid).unwrap().status().unwrap().vmpte.unwrap());
    (Bytes::pages(blocks.map(pages_in_block).sum::<u64>())
        + pids().map(tables).sum()
        + in_memfds(parent))
    .saturating_sub(smaps_rollup(parent, "LazyFree"))
}
