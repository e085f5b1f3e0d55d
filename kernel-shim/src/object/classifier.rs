//! Finds out what an object is, and whether this kernel can put it on huge pages.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock};

use hugepaged_types::{ObjectKind, Region, Span};
use procfs::PhysicalPageFlags as Flags;
use procfs::process::MountInfo;

use super::inode::{self, Located};
use crate::access::bpf_reader::kernel_has_read_only_thp;
use crate::parse::read_text;
use crate::process::kpageflags::KPageFlags;
use crate::process::pagemap::NextOccupied;
use crate::sync::lock;
use crate::{Error, ObjectMapping, Process, Result};

#[derive(Debug, Default)]
pub(super) struct Classifier {
    /// Whether each device's files can be collapsed. A probe opens a file, which breaks a write
    /// lease, and one that passes drains the LRU caches of all CPUs.
    devices: Mutex<BTreeMap<u64, bool>>,
    collapses_data_files: OnceLock<bool>,
}

/// Whether `mountinfo` shows the device with a file system that `statfs` may have to ask a server about.
fn is_remote(mountinfo: &str, device: u64) -> bool {
    let number = format!("{}:{}", device >> 20, device & 0xf_ffff);
    let mut mounts = mountinfo.lines().flat_map(MountInfo::from_line);
    mounts.find(|it| it.majmin == number).is_some_and(|it| !inode::is_supported(&it.fs_type))
}

/// `None` for a file that is not safe to open.
pub(super) fn kind_of(process: &Process, mapping: &ObjectMapping) -> Result<Option<ObjectKind>> {
    if is_remote(&read_text(process.path("mountinfo"))?, mapping.object.device) {
        return Ok(None);
    }
    Located::find(process, mapping)?.kind()
}

/// Fails while the process has touched nothing of the mapping.
fn is_swap_backed(process: &Process, mapping: &ObjectMapping, flags: &KPageFlags) -> Result<bool> {
    let Span { start, end } = mapping.regions;
    let span = Span { start: mapping.to_virtual(start), end: mapping.to_virtual(end) };
    let region = match process.pagemap.next_occupied(span)? {
        NextOccupied::Found { region, .. } => region,
        NextOccupied::Nothing | NextOccupied::Unsupported => span.start,
    };
    let entries = process.pagemap.region(region)?;
    let page = entries.iter().rfind(|entry| entry.is_present() && entry.is_file());
    let page = page.ok_or_else(|| Error::Unsupported("no page is mapped yet".into()))?;
    Ok(flags.of(page.frame()).contains(Flags::SWAPBACKED))
}

impl Classifier {
    /// `None` if the object is not to get huge pages.
    pub fn classify(
        &self,
        process: &Process,
        mapping: &ObjectMapping,
        flags: &KPageFlags,
    ) -> Result<Option<ObjectKind>> {
        let device = mapping.object.device;
        let is_collapsible = lock(&self.devices).get(&device).copied();
        if is_collapsible == Some(false)
            || (is_collapsible.is_none()
                && is_remote(&read_text(process.path("mountinfo"))?, device))
        {
            return Ok(None);
        }
        let located = Located::find(process, mapping)?;
        let Some(kind) = located.kind()? else { return Ok(None) };
        if kind == ObjectKind::File && !mapping.is_executable && !self.collapses_data_files() {
            return Ok(None);
        }
        // Overlayfs on tmpfs passes for a file system on a disk, and its pages are always dirty.
        if kind == ObjectKind::File && is_swap_backed(process, mapping, flags)? {
            return Ok(None);
        }
        if is_collapsible.is_some() {
            return Ok(Some(kind));
        }
        let is_collapsible = located.open(kind)?.window(Region::FIRST)?.is_collapsible();
        // `shmem_enabled=deny` may be lifted.
        if is_collapsible || kind == ObjectKind::File {
            lock(&self.devices).insert(device, is_collapsible);
        }
        Ok(is_collapsible.then_some(kind))
    }

    /// With `CONFIG_READ_ONLY_THP_FOR_FS`, a collapse writes back the whole file, and a writer's
    /// `open` drops all its cache. Only code is never written in place.
    fn collapses_data_files(&self) -> bool {
        *self.collapses_data_files.get_or_init(|| kernel_has_read_only_thp() == Some(false))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_mount_is_remote_and_the_kernels_own_shmem_mount_is_not() {
        let mountinfo = "21 1 259:2 / / rw shared:1 - ext4 /dev/nvme0n1p2 rw\n\
                         48 21 0:52 / /srv/a\\040b rw - nfs4 files:/export rw\n";
        let devices = [259 << 20 | 2, 52, 1];
        assert_eq!(devices.map(|device| is_remote(mountinfo, device)), [false, true, false]);
    }
}
