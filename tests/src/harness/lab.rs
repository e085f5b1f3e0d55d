//! Host-wide changes, which are made only inside the VM lab and are undone after each test.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use hugepaged_types::{Bytes, VirtAddr};
use procfs::{Current, Meminfo};

use super::Subject;
use crate::order::Order;

/// The name of the lab kernel that we run on.
pub fn kernel() -> Option<String> {
    std::env::var("HUGEPAGED_LAB").ok()
}

pub fn require() {
    assert!(
        kernel().is_some(),
        "this changes the whole host, so it runs only in the lab: ./dev test --kernel"
    );
}

pub fn kernel_config() -> String {
    fs::read_to_string(std::env::var("HUGEPAGED_LAB_KERNEL_DIR").unwrap() + "/config").unwrap()
}

/// Debian's kernels have KVM as modules.
pub fn load_kvm() {
    if !Path::new("/dev/kvm").exists() {
        let folder = std::env::var("HUGEPAGED_LAB_KERNEL_DIR").unwrap();
        let loads = |name| Command::new("modprobe").args(["-d", &folder, name]).status().unwrap();
        assert!(loads("kvm_amd").success() || loads("kvm_intel").success());
    }
}

/// A figure of a node's `meminfo`.
pub fn node_meminfo(node: u64, key: &str) -> Bytes {
    fs::write("/proc/sys/vm/stat_refresh", "1").unwrap();
    let text = fs::read_to_string(format!("/sys/devices/system/node/node{node}/meminfo")).unwrap();
    let mut words = text.split_whitespace().skip_while(|word| word.strip_suffix(':') != Some(key));
    Bytes::kib(words.nth(1).unwrap().parse().unwrap())
}

/// Runs a line of shell, which must succeed.
pub fn run(line: &str) {
    let output = Command::new("sh").args(["-ec", line]).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
}

/// In the lab, CPU n is on node n.
pub fn pin(pid: i32, cpu: u64) {
    run(&format!("taskset --all-tasks --pid --cpu-list {cpu} {pid}"));
}

/// A counter of `/proc/vmstat`.
pub fn vmstat(key: &str) -> i64 {
    procfs::vmstat().unwrap()[key]
}

pub fn free_regions() -> u64 {
    Bytes(Meminfo::current().unwrap().mem_free).whole_regions()
}

/// Fills memory, and frees so many regions' worth of it as single pages in random order.
pub fn memory_hog(leaves: u64) -> Subject {
    require();
    fs::write("/proc/sys/vm/drop_caches", "1").unwrap();
    // khugepaged raises the watermarks to about the 40 MiB that the hog leaves, where it is killed.
    let _watermarks = Setting::new("/proc/sys/vm/min_free_kbytes", "4096");
    let mut hog = Subject::start(Subject::command());
    let regions = free_regions() - 20;
    hog.order(Order::Scatter { regions, percent_freed: leaves * 100 / regions });
    hog
}

/// The size of the page that the machine maps there, by QEMU's monitor: `4K`, `2M` or `1G`.
pub fn hardware_page_size(pid: i32, address: VirtAddr) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/vm/guest/mapping");
    let output =
        Command::new(script).arg(pid.to_string()).arg(address.to_string()).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let size = text.strip_prefix("size=").and_then(|rest| rest.split(' ').next());
    size.unwrap_or_else(|| panic!("{}", String::from_utf8_lossy(&output.stderr))).into()
}

/// A file in sysfs or procfs, set for as long as this lives.
pub struct Setting {
    path: PathBuf,
    before: String,
}

impl Setting {
    pub fn new(path: &str, value: &str) -> Self {
        require();
        let text = fs::read_to_string(path).unwrap();
        let selected =
            text.split_once('[').and_then(|(_, rest)| rest.split_once(']')).map(|(word, _)| word);
        fs::write(path, value).unwrap();
        Self { path: path.into(), before: selected.unwrap_or(&text).into() }
    }

    pub fn thp(mode: &str) -> Self {
        Self::new("/sys/kernel/mm/transparent_hugepage/enabled", mode)
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        fs::write(&self.path, &self.before).unwrap();
    }
}

/// A memory cgroup, in whichever version the guest has mounted.
pub struct Cgroup {
    folder: PathBuf,
    is_v1: bool,
}

impl Cgroup {
    pub fn new(name: &str) -> Self {
        require();
        let is_v1 = Path::new("/sys/fs/cgroup/memory").is_dir();
        let folder =
            Path::new(if is_v1 { "/sys/fs/cgroup/memory" } else { "/sys/fs/cgroup" }).join(name);
        fs::create_dir_all(&folder).unwrap();
        if !is_v1 {
            let parents: Vec<_> =
                folder.ancestors().skip(1).take(name.matches('/').count()).collect();
            parents.iter().rev().for_each(|parent| {
                fs::write(parent.join("cgroup.subtree_control"), "+memory").unwrap()
            });
        }
        Self { folder, is_v1 }
    }

    fn file(&self, v1: &str, v2: &str) -> PathBuf {
        self.folder.join(if self.is_v1 { v1 } else { v2 })
    }

    pub fn limit(&self, limit: Bytes) {
        fs::write(self.file("memory.limit_in_bytes", "memory.max"), limit.0.to_string()).unwrap();
    }

    /// So that running out means the OOM killer.
    pub fn forbid_swap(&self) {
        fs::write(self.file("memory.swappiness", "memory.swap.max"), "0").unwrap();
    }

    /// Its processes can start no more threads.
    pub fn forbid_new_tasks(&self) {
        self.limit_tasks(0);
    }

    pub fn limit_tasks(&self, tasks: u32) {
        if !self.is_v1 {
            fs::write(self.folder.with_file_name("cgroup.subtree_control"), "+pids").unwrap();
        }
        fs::write(self.folder.join("pids.max"), tasks.to_string()).unwrap();
    }

    pub fn usage(&self) -> Bytes {
        Bytes(
            fs::read_to_string(self.file("memory.usage_in_bytes", "memory.current"))
                .unwrap()
                .trim()
                .parse()
                .unwrap(),
        )
    }

    /// Only in version 2.
    pub fn page_tables(&self) -> Bytes {
        let text = fs::read_to_string(self.folder.join("memory.stat")).unwrap();
        Bytes(text.lines().find_map(|it| it.strip_prefix("pagetables ")).unwrap().parse().unwrap())
    }

    /// As `/proc/kpagecgroup` names it.
    pub fn inode(&self) -> u64 {
        self.folder.metadata().unwrap().ino()
    }

    pub fn take_in(&self, pid: i32) {
        fs::write(self.folder.join("cgroup.procs"), pid.to_string()).unwrap();
    }

    /// The command, started inside.
    pub fn wrap(&self, inner: &Command) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-ec", "echo $$ > \"$0\"; exec \"$@\""])
            .arg(self.folder.join("cgroup.procs"));
        command.arg(inner.get_program()).args(inner.get_args());
        command
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.folder);
    }
}
