//! The host's memory usage, PSI and reclaim counters.

use std::path::Path;

use hugepaged_types::{Bytes, Share, Usage};

use crate::parse::{field, psi_some_avg10, read_text};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostMemory {
    pub usage: Usage,
    /// Memory PSI, which includes the stalls that a cgroup's own limit causes.
    pub stalled: Option<Share>,
    pub reclaimable_slab: Bytes,
    pub reclaim: ReclaimCounts,
}

/// Pages that reclaim has scanned since boot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReclaimCounts {
    /// Pages scanned by global reclaim, as opposed to reclaim for a cgroup's limit.
    pub global: u64,
    /// Anonymous pages scanned by any reclaim. Zero without swap.
    pub for_swap: u64,
}

/// What ZFS's cache would give up, which `MemAvailable` leaves out.
fn reclaimable_arc(root: &Path) -> Bytes {
    let stats = read_text(root.join("proc/spl/kstat/zfs/arcstats")).unwrap_or_default();
    let size = |name| {
        let columns = stats.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        columns.filter(|it| it.first() == Some(&name)).find_map(|it| it.get(2)?.parse().ok())
    };
    Bytes(size("size").unwrap_or(0)).saturating_sub(Bytes(size("c_min").unwrap_or(0)))
}

impl HostMemory {
    pub fn read(root: &Path) -> Result<Self> {
        let path = root.join("proc/meminfo");
        let meminfo = read_text(&path)?;
        let size =
            |key| field(&meminfo, key).map(Bytes::kib).ok_or_else(|| Error::format(&path, key));
        // A hugetlb pool is neither ours to use nor a sign of pressure.
        let limit = size("MemTotal:")?.saturating_sub(size("Hugetlb:").unwrap_or_default());
        let used = limit.saturating_sub(size("MemAvailable:")? + reclaimable_arc(root));
        let vmstat = read_text(root.join("proc/vmstat")).unwrap_or_default();
        let scanned = |key| field(&vmstat, key).unwrap_or(0);
        let has_swap = size("SwapTotal:").is_ok_and(|size| size > Bytes::ZERO);
        Ok(Self {
            usage: Usage::Limited { used, limit },
            stalled: psi_some_avg10(&root.join("proc/pressure/memory")),
            reclaimable_slab: size("SReclaimable:").unwrap_or_default(),
            reclaim: ReclaimCounts {
                global: scanned("pgscan_kswapd").saturating_add(scanned("pgscan_direct")),
                for_swap: if has_swap { scanned("pgscan_anon") } else { 0 },
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parse::fixture;

    #[test]
    fn cache_and_hugetlb_pools_are_not_in_use() {
        let root = fixture(&[
            (
                "proc/meminfo",
                "MemTotal: 1000 kB\nMemFree: 10 kB\nMemAvailable: 150 kB\nSwapTotal: 8 kB\nHugetlb: 800 kB\n",
            ),
            ("proc/pressure/memory", "some avg10=12.50 avg60=1.00\nfull avg10=3.00\n"),
            (
                "proc/vmstat",
                "pgscan_kswapd 2\npgscan_direct 3\npgscan_direct_throttle 50\npgscan_anon 7\n",
            ),
        ]);
        let usage = Usage::Limited { used: Bytes::kib(50), limit: Bytes::kib(200) };
        assert_eq!(
            HostMemory::read(root.path()).unwrap(),
            HostMemory {
                usage,
                stalled: Some(Share(125_000)),
                reclaimable_slab: Bytes::ZERO,
                reclaim: ReclaimCounts { global: 5, for_swap: 7 }
            }
        );
    }

    #[test]
    fn case_32_the_arc_of_zfs_is_in_use_only_up_to_its_minimum() {
        let root = fixture(&[
            ("proc/meminfo", "MemTotal: 1000 kB\nMemAvailable: 50 kB\n"),
            (
                "proc/spl/kstat/zfs/arcstats",
                "9 1 0x01 147 39984 1 2\nname type data\nc_min 4 102400\nsize 4 819200\ndata_size 4 5\n",
            ),
        ]);
        let usage = Usage::Limited { used: Bytes::kib(250), limit: Bytes::kib(1000) };
        assert_eq!(HostMemory::read(root.path()).unwrap().usage, usage);
    }
}
