//! Memory cgroups, v1 and v2.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use hugepaged_types::{Bytes, Share, Usage};
use procfs::process::MountInfo;

use crate::parse::{field, psi_some_avg10, read_text};
use crate::{Error, Result};

/// Cgroup v1 shows "no limit" as the largest count of pages.
const V1_UNLIMITED: Bytes = Bytes(1 << 62);

/// A process's place in the hierarchies, from `/proc/PID/cgroup`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    /// The cgroup that the service manager has put the process in.
    pub path: String,
    memory: Option<(Version, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Version {
    V1,
    V2,
}

impl Membership {
    pub fn parse(text: &str) -> Self {
        let path_of = |wanted: &str| {
            text.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                controllers.split(',').any(|name| name == wanted).then(|| path.to_owned())
            })
        };
        let mut paths = ["", "name=systemd", "memory"].into_iter().filter_map(path_of);
        let v1 = path_of("memory").map(|path| (Version::V1, path));
        Self {
            path: paths.find(|path| path != "/").unwrap_or_else(|| "/".into()),
            memory: v1.or_else(|| path_of("").map(|path| (Version::V2, path))),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MemoryCgroup {
    /// The cgroup's path in the hierarchy.
    pub name: PathBuf,
    version: Version,
    /// `None` if no mount shows the cgroup.
    folder: Option<PathBuf>,
}

#[derive(Debug, Default)]
pub struct MemoryHierarchy {
    /// Each mount's version, the cgroup at its top, and its folder.
    mounts: Vec<(Version, PathBuf, PathBuf)>,
}

impl MemoryHierarchy {
    pub fn read(root: &Path) -> Result<Self> {
        let mountinfo = read_text(root.join("proc/self/mountinfo"))?;
        let mounts = mountinfo.lines().filter_map(|line| {
            let mount = MountInfo::from_line(line).ok()?;
            let version = match mount.fs_type.as_str() {
                "cgroup" if mount.super_options.contains_key("memory") => Version::V1,
                "cgroup2" => Version::V2,
                _ => return None,
            };
            Some((version, mount.root.into(), root.join(mount.mount_point.strip_prefix("/").ok()?)))
        });
        Ok(Self { mounts: mounts.collect() })
    }

    /// A process's memory cgroup, then each ancestor that we can see.
    pub fn lineage(&self, membership: &Membership) -> Vec<MemoryCgroup> {
        let Some((version, name)) = &membership.memory else { return Vec::new() };
        let cgroup = |name: &Path| {
            // A later mount may hide an earlier one.
            let mut mounts = self.mounts.iter().rev().filter(|mount| mount.0 == *version);
            let folder =
                mounts.find_map(|(_, top, folder)| Some(folder.join(name.strip_prefix(top).ok()?)));
            // A cgroup outside our namespace is named from `..`.
            let is_outside = name.components().any(|part| part == Component::ParentDir);
            let folder = if is_outside { None } else { folder };
            MemoryCgroup { name: name.into(), version: *version, folder }
        };
        let mut lineage = Path::new(name).ancestors().map(cgroup);
        let own = lineage.next();
        own.into_iter().chain(lineage.filter(|ancestor| ancestor.folder.is_some())).collect()
    }

    /// The inode of the cgroup that a process's memory is charged to, as `kpagecgroup` gives it.
    pub(crate) fn charged_inode(&self, membership: &Membership) -> Option<u64> {
        let mut folders = self.lineage(membership).into_iter().filter_map(|cgroup| cgroup.folder);
        Some(folders.find(|folder| folder.join("memory.stat").exists())?.metadata().ok()?.ino())
    }
}

impl MemoryCgroup {
    /// The cgroup's memory PSI, which only v2 has.
    pub fn stalled(&self) -> Option<Share> {
        match self.version {
            Version::V1 => None,
            Version::V2 => psi_some_avg10(&self.folder.as_ref()?.join("memory.pressure")),
        }
    }

    fn file(&self, v1: &str, v2: &str) -> Option<String> {
        read_text(self.folder.as_ref()?.join(if self.version == Version::V1 { v1 } else { v2 }))
            .ok()
    }

    /// How often the cgroup's own limit has made it reclaim.
    pub fn limit_hits(&self) -> Option<u64> {
        let text = self.file("memory.failcnt", "memory.events.local")?;
        match self.version {
            Version::V1 => text.trim().parse().ok(),
            Version::V2 => field(&text, "high")?.checked_add(field(&text, "max")?),
        }
    }

    /// Whether the cgroup has pages in swap. Also true where swap is not accounted.
    pub fn may_hold_swap(&self) -> bool {
        let swap =
            self.file("memory.stat", "memory.swap.current").and_then(|text| match self.version {
                Version::V1 => field(&text, "total_swap"),
                Version::V2 => text.trim().parse().ok(),
            });
        swap != Some(0)
    }

    /// Cgroup v1 does not tell how much of a cgroup's kernel memory is reclaimable, so all of it
    /// counts as reclaimable, up to the host's reclaimable slab.
    pub fn usage(&self, hosts_reclaimable_slab: Bytes) -> Result<Usage> {
        let Some(folder) = &self.folder else {
            return Err(Error::Unsupported("no cgroup mount shows it".into()));
        };
        let size = |file: &str| match read_text(folder.join(file))?.trim() {
            "max" => Ok(Bytes::UNLIMITED),
            number => {
                number.parse().map(Bytes).map_err(|_| Error::format(folder.join(file), "size"))
            }
        };
        let (limit, charged, cache_keys) = match self.version {
            Version::V1 => (
                size("memory.limit_in_bytes")?,
                "memory.usage_in_bytes",
                &["total_active_file", "total_inactive_file"][..],
            ),
            Version::V2 => {
                let limit = match size("memory.max") {
                    // The root has no limit, and neither has a cgroup without the controller.
                    Err(error) if error.is_not_found() && folder.join("cgroup.procs").exists() => {
                        Bytes::UNLIMITED
                    }
                    max => max?.min(size("memory.high")?),
                };
                (limit, "memory.current", &["active_file", "inactive_file", "slab_reclaimable"][..])
            }
        };
        if limit >= V1_UNLIMITED {
            return Ok(Usage::Unlimited);
        }
        let stat = read_text(folder.join("memory.stat"))?;
        let mut cache: Bytes =
            cache_keys.iter().filter_map(|key| field(&stat, key)).map(Bytes).sum();
        if self.version == Version::V1 {
            cache +=
                size("memory.kmem.usage_in_bytes").unwrap_or_default().min(hosts_reclaimable_slab);
        }
        Ok(Usage::Limited { used: size(charged)?.saturating_sub(cache), limit })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parse::fixture;

    const V2_MOUNT: (&str, &str) =
        ("proc/self/mountinfo", "30 1 0:26 / /cg rw - cgroup2 cgroup2 rw\n");

    fn usages(files: &[(&str, &str)], membership: &str) -> Vec<Option<Usage>> {
        let root = fixture(files);
        let lineage =
            MemoryHierarchy::read(root.path()).unwrap().lineage(&Membership::parse(membership));
        lineage.iter().map(|cgroup| cgroup.usage(Bytes(600)).ok()).collect()
    }

    fn limited(used: u64, limit: u64) -> Option<Usage> {
        Some(Usage::Limited { used: Bytes(used), limit: Bytes(limit) })
    }

    #[test]
    fn v2_finds_the_lower_of_an_ancestors_two_limits() {
        let files = [
            V2_MOUNT,
            ("cg/cgroup.procs", ""),
            ("cg/a/b/cgroup.procs", ""),
            ("cg/a/memory.max", "max\n"),
            ("cg/a/memory.high", "1000\n"),
            ("cg/a/memory.current", "990\n"),
            ("cg/a/memory.stat", "file 70\nactive_file 15\ninactive_file 25\n"),
        ];
        let unlimited = Some(Usage::Unlimited);
        assert_eq!(usages(&files, "0::/a/b\n"), [unlimited, limited(950, 1000), unlimited]);
    }

    #[test]
    fn v1_wins_on_a_hybrid_host_and_may_be_mounted_from_a_subtree() {
        let files = [
            (
                "proc/self/mountinfo",
                "30 1 0:26 / /cg/unified rw - cgroup2 cgroup2 rw\n31 1 0:27 /pod /cg/memory rw - cgroup cgroup rw,memory\n",
            ),
            ("cg/memory/app/memory.limit_in_bytes", "9223372036854771712\n"),
            ("cg/memory/memory.limit_in_bytes", "1000\n"),
            ("cg/memory/memory.usage_in_bytes", "1000\n"),
            (
                "cg/memory/memory.stat",
                "inactive_file 1\ntotal_inactive_file 50\ntotal_active_file 0\n",
            ),
        ];
        assert_eq!(
            usages(&files, "4:memory:/pod/app\n0::/\n"),
            [Some(Usage::Unlimited), limited(950, 1000)]
        );
    }

    #[test]
    fn case_32_reclaimable_slab_is_not_in_use() {
        let v2 = [
            V2_MOUNT,
            ("cg/memory.max", "1000\n"),
            ("cg/memory.high", "max\n"),
            ("cg/memory.current", "990\n"),
            ("cg/memory.stat", "slab_reclaimable 700\nslab_unreclaimable 90\nslab 790\n"),
        ];
        assert_eq!(usages(&v2, "0::/\n"), [limited(290, 1000)]);
        let v1 = [
            ("proc/self/mountinfo", "31 1 0:27 / /cg rw - cgroup cgroup rw,memory\n"),
            ("cg/memory.limit_in_bytes", "1000\n"),
            ("cg/memory.usage_in_bytes", "990\n"),
            ("cg/memory.kmem.usage_in_bytes", "790\n"),
            ("cg/memory.stat", "total_active_file 10\n"),
        ];
        assert_eq!(usages(&v1, "4:memory:/\n"), [limited(380, 1000)]);
    }

    #[test]
    fn a_cgroup_out_of_sight_is_unreadable_rather_than_unlimited() {
        let files = [V2_MOUNT, ("cg/cgroup.procs", "")];
        assert_eq!(usages(&files, "0::/../other\n")[0], None);
        assert_eq!(usages(&files, "0::/missing\n")[0], None);
        assert_eq!(usages(&files, "4:memory:/a\n"), [None]);
    }
}
