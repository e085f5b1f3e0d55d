//! What the frames of a full region tell just before its collapse.

use std::fs::File;

use hugepaged_types::{ObjectKind, PAGES_PER_REGION, Region};
use procfs::PhysicalPageFlags as Flags;

use super::ObjectContext;
use super::inode::Inode;
use crate::process::kpageflags::read_words;
use crate::thp::interleave::{self, PagesByNode};
use crate::{Error, Result};

const KPAGECOUNT: &str = "/proc/kpagecount";

#[derive(Debug)]
pub(super) struct Pages {
    /// Some page of a file is dirty, or being written back.
    pub is_dirty: bool,
    pub is_huge: bool,
    /// How often each page is mapped.
    pub mapcounts: [u64; PAGES_PER_REGION as usize],
    pub charge: Charge,
    /// Empty on a host with one node.
    pub by_node: PagesByNode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Charge {
    /// The kernel has no memory cgroups.
    Unaccounted,
    /// All pages are charged to the cgroup with this inode.
    Cgroup(u64),
    Mixed,
}

impl ObjectContext<'_> {
    /// Every page of the region must be resident. `None` if some page has gone since.
    pub(super) fn inspect(&self, inode: &Inode, region: Region) -> Result<Option<Pages>> {
        let (ourselves, window) = (&self.backend.ourselves, inode.window(region)?);
        if window.populate().is_err() {
            return Ok(None);
        }
        let entries = ourselves.pagemap.region(window.region())?;
        if entries.iter().any(|entry| entry.frame().is_none()) {
            return Ok(None);
        }
        let is_dirty = |flags: &Flags| flags.intersects(Flags::DIRTY | Flags::WRITEBACK);
        let counts = File::open(KPAGECOUNT).map_err(Error::file(KPAGECOUNT))?;
        // One mapping of each page is the window.
        let mapcounts = read_words(Some(&counts), &entries).map(|count| count.saturating_sub(1));
        let cgroups = read_words(File::open("/proc/kpagecgroup").ok().as_ref(), &entries);
        Ok(Some(Pages {
            is_dirty: self.kind == ObjectKind::File
                && self.backend.flags.of_all(&entries).iter().any(is_dirty),
            is_huge: entries[0].frame().is_some_and(|it| self.backend.flags.is_in_huge_page(it)),
            mapcounts,
            charge: match cgroups[0] {
                first if cgroups.iter().any(|&other| other != first) => Charge::Mixed,
                0 => Charge::Unaccounted,
                inode => Charge::Cgroup(inode),
            },
            by_node: if self.topology.has_several_nodes() {
                interleave::pages_by_node(ourselves, window.region())?
            } else {
                PagesByNode::new()
            },
        }))
    }
}
