//! What each gigabyte holds, by `/proc/kpageflags` and none of the daemon's code.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use hugepaged_mmshim::Device;
use hugepaged_types::Bytes;
use procfs::PhysicalPageFlags as Flags;

use super::{BLOCK_PAGES, blocks};

const ATTEMPTS: u8 = 5;

#[derive(Clone, Copy, Debug, Default)]
pub struct Contents {
    pub used: Bytes,
    /// Of `used`: page cache that is clean and unmapped.
    pub clean: Bytes,
}

/// Of the gigabytes in which every frame is free or movable.
#[derive(Debug)]
pub struct Census(pub BTreeMap<u32, Contents>);

/// `None` if a frame is absent, or neither free nor movable.
fn count_block(kpageflags: &File, first_frame: u64) -> Option<Contents> {
    let mut contents = Contents::default();
    let mut bytes = [0; BLOCK_PAGES * 8];
    kpageflags.read_exact_at(&mut bytes, first_frame * 8).ok()?;
    for &word in bytes.as_chunks().0 {
        let flags = Flags::from_bits_retain(u64::from_ne_bytes(word));
        if flags.contains(Flags::LRU) {
            contents.used += Bytes::pages(1u64);
            if !flags.intersects(Flags::SWAPBACKED | Flags::MMAP | Flags::DIRTY) {
                contents.clean += Bytes::pages(1u64);
            }
        } else if !flags.contains(Flags::BUDDY) {
            return None;
        }
    }
    Some(contents)
}

/// Pages on per-CPU lists look like the kernel's. This takes nothing, as block 0 is the firmware's.
fn drain_cpu_lists(device: &Device) {
    device.evacuate(0..BLOCK_PAGES as u64, &[], 1, 0).unwrap();
}

impl Census {
    pub fn of_all() -> Self {
        Self::of(0..Device::open().unwrap().info().nr_gigabytes.try_into().unwrap())
    }

    pub fn of(gigabytes: impl IntoIterator<Item = u32>) -> Self {
        let (device, file) = (Device::open().unwrap(), File::open("/proc/kpageflags").unwrap());
        let count = |number| {
            let mut sum = Contents::default();
            for block in blocks(number) {
                let part = (0..ATTEMPTS).find_map(|attempt| {
                    if attempt > 0 {
                        drain_cpu_lists(&device);
                    }
                    count_block(&file, block.start)
                })?;
                sum = Contents { used: sum.used + part.used, clean: sum.clean + part.clean };
            }
            Some((number, sum))
        };
        Self(gigabytes.into_iter().filter_map(count).collect())
    }

    pub fn free(&self) -> Vec<u32> {
        self.0.iter().filter(|(_, it)| it.used == Bytes::ZERO).map(|(&number, _)| number).collect()
    }

    /// No method can free that many gigabytes by copying less.
    pub fn least_to_copy(&self, gigabytes: usize, drops_cache: bool) -> Bytes {
        let cost =
            |it: &Contents| if drops_cache { it.used.saturating_sub(it.clean) } else { it.used };
        let mut costs: Vec<_> = self.0.values().map(cost).collect();
        costs.sort_unstable();
        costs.into_iter().take(gigabytes).sum()
    }
}
