//! The start of every test, short forms of the two calls, and the kernel's own counts.

use std::ops::{Deref, Range};
use std::time::{Duration, Instant};

use hugepaged_mmshim::abi::{self, Migration, Status, Table};

use crate::memory::await_grace_period;
use crate::rig::Rig;
use crate::support::cgroup::Cgroup;
use crate::support::guest::{nodes, read, wait_until, write};
use crate::support::process::Process;

pub const EVERYTHING: Range<u64> = 0..1 << 56;
pub const GIGABYTE: u64 = 1 << 30;
pub const MOVABLE_LEVELS: [u8; 4] =
    [abi::LEVEL_DEPOSIT, abi::LEVEL_PTE, abi::LEVEL_PMD, abi::LEVEL_PUD];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub table: Table,
    pub histogram: Vec<u16>,
}

impl Entry {
    pub fn to(&self, node: i16) -> Migration {
        migration(self.table.level, self.table.addr, node)
    }

    pub fn is_in_vm_pte(&self) -> bool {
        MOVABLE_LEVELS.contains(&self.table.level)
    }
}

pub struct Tables {
    rig: Rig,
    pub nr_nodes: u16,
    /// The highest node.
    pub far: i16,
}

impl Tables {
    pub fn enter() -> Self {
        let far = nodes().into_iter().max().unwrap();
        assert!(far > 0, "the guest needs two nodes");
        let rig = Rig::enter();
        map_a_per_cpu_chunk();
        Self { rig, nr_nodes: far.unsigned_abs() + 1, far }
    }

    pub fn walk(
        &self,
        process: &Process,
        mut range: Range<u64>,
        nr_nodes: u16,
        limit: usize,
    ) -> Vec<Entry> {
        let mut all = Vec::new();
        while range.start < range.end {
            let part = self.device.census(process.pidfd(), range.clone(), nr_nodes, limit).unwrap();
            assert!(range.start < part.next && part.next <= range.end, "{part:?} in {range:?}");
            assert!(part.tables().count() <= limit);
            all.extend(part.tables().map(|(&table, row)| Entry { table, histogram: row.into() }));
            range.start = part.next;
        }
        all
    }

    pub fn census(&self, process: &Process) -> Vec<Entry> {
        self.walk(process, EVERYTHING, self.nr_nodes, usize::MAX)
    }

    /// The items of one level that cover `addr`. Only deposits can be more than one.
    pub fn covering(&self, process: &Process, level: u8, addr: u64) -> Vec<Entry> {
        let mut entries = self.census(process);
        entries.retain(|it| (it.table.level, it.table.addr) == (level, align(level, addr)));
        entries
    }

    #[track_caller]
    pub fn find(&self, process: &Process, level: u8, addr: u64) -> Entry {
        let mut entries = self.covering(process, level, addr);
        assert_eq!(entries.len(), 1, "{entries:?}");
        entries.remove(0)
    }

    pub fn migrate(&self, process: &Process, items: &[Migration]) -> Vec<(Status, u16)> {
        let mut items = items.to_vec();
        self.device.migrate_tables(process.pidfd(), &mut items, 0).unwrap();
        items.iter().map(|item| (item.status.into(), item.moved)).collect()
    }

    pub fn migrate_one(&self, process: &Process, level: u8, addr: u64, node: i16) -> (Status, u16) {
        self.migrate(process, &[migration(level, addr, node)])[0]
    }

    /// Moves all that can move, in a process whose tables stay, and returns how many did. The shim
    /// waits only 10 ms for a lock, so a table is `Busy` while a thread faults for longer.
    #[track_caller]
    pub fn gather(&self, process: &Process, node: i16) -> usize {
        let census = self.census(process);
        let movable = census.iter().filter(|it| it.table.flags & abi::TABLE_UNMOVABLE == 0);
        let (mut items, mut total) = (Vec::from_iter(movable.map(|it| it.to(node))), 0);
        wait_until("no table is busy", || {
            let mut outcomes = self.migrate(process, &items).into_iter();
            items.retain(|item| {
                let (status, moved) = outcomes.next().unwrap();
                let expected = [Status::Done, Status::AlreadyThere, Status::Busy];
                assert!(expected.contains(&status), "{status:?}: {item:?}");
                total += usize::from(moved);
                status == Status::Busy
            });
            items.is_empty()
        });
        total
    }

    /// `PageTables` on each node, less the test's own, once earlier tables have been freed.
    pub fn settled_counts(&self) -> Vec<usize> {
        let mut counts = Vec::new();
        wait_until("the counts hold still", || {
            await_grace_period();
            let earlier = std::mem::replace(&mut counts, self.counts());
            earlier == counts
        });
        counts
    }

    /// Replicas are freed by a workqueue, which no grace period waits for.
    #[track_caller]
    pub fn await_counts(&self, expected: &[usize]) {
        let give_up = Instant::now() + Duration::from_secs(30);
        while self.settled_counts() != expected && Instant::now() < give_up {}
        assert_eq!(self.settled_counts(), expected);
    }

    /// Asserts that `tables` more are on `to` than in `before`, and as many fewer on `from`.
    #[track_caller]
    pub fn assert_counts_moved(&self, before: &[usize], from: i16, to: i16, tables: usize) {
        let mut expected = before.to_vec();
        expected[index(from)] -= tables;
        expected[index(to)] += tables;
        assert_eq!(self.settled_counts(), expected, "{tables} tables from {before:?}");
    }

    /// A histogram with these counts.
    pub fn spread(&self, counts: &[(i16, u16)]) -> Vec<u16> {
        let mut histogram = vec![0; self.nr_nodes.into()];
        counts.iter().for_each(|&(node, count)| histogram[index(node)] += count);
        histogram
    }

    fn counts(&self) -> Vec<usize> {
        let mine = self.census(&self.me);
        write("/proc/sys/vm/stat_refresh", "1");
        let on_node = |node| {
            let meminfo = read(&format!("/sys/devices/system/node/node{node}/meminfo"));
            pages_after(&meminfo, " PageTables:")
                - total(mine.iter().filter(|it| it.table.node == node))
        };
        (0..=self.far).map(on_node).collect()
    }
}

impl Deref for Tables {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

/// The kernel's first one adds a PMD table for each node to `PageTables`, for good. Any fork or KVM
/// guest can set that off, and later chunks lie under the same tables.
fn map_a_per_cpu_chunk() {
    let mut cgroups = Vec::new();
    while !read("/proc/vmallocinfo").contains("pcpu_get_vm_areas") {
        assert!(cgroups.len() < 1000, "cgroups take no per-CPU memory");
        cgroups.push(Cgroup::named(&format!("mmshim-per-cpu-{}", cgroups.len())));
    }
}

pub fn index(node: i16) -> usize {
    node.try_into().unwrap()
}

/// The first address of the table of that level that covers `addr`.
pub fn align(level: u8, addr: u64) -> u64 {
    if level >= abi::LEVEL_PGD {
        return 0;
    }
    let shift = 12 + 9 * if level == abi::LEVEL_DEPOSIT { abi::LEVEL_PMD } else { level };
    addr >> shift << shift
}

pub fn migration(level: u8, addr: u64, node: i16) -> Migration {
    Migration { addr: align(level, addr), level, node, ..Default::default() }
}

/// The number of tables, of the levels that the kernel counts.
pub fn total<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> usize {
    entries.into_iter().filter(|it| it.is_in_vm_pte()).map(|it| usize::from(it.table.count)).sum()
}

pub fn vm_pte(process: &Process) -> usize {
    pages_after(&read(&process.file("status")), "VmPTE:")
}

fn pages_after(text: &str, key: &str) -> usize {
    let kib = text.split_once(key).unwrap().1.split_whitespace().next().unwrap();
    kib.parse::<usize>().unwrap() / 4
}
