//! Tables that stay where they are, because moving them would stall, be unsafe or gain nothing.

use std::os::fd::AsRawFd;
use std::thread;

use hugepaged_mmshim::abi::Status::{Busy, Done, Unmovable, WrongNode};
use hugepaged_mmshim::abi::{LEVEL_PMD, LEVEL_PTE, LEVEL_PUD, TABLE_UNMOVABLE};

use crate::support::area::Area;
use crate::support::disk::Disk;
use crate::support::guest::{read, wait_until};
use crate::support::process::{Child, Process};
use crate::support::{PAGE, REGION, sys};
use crate::tables::Tables;

fn has_frozen_thread(process: &Process) -> bool {
    let mut threads = std::fs::read_dir(process.file("task")).unwrap();
    threads.any(|it| {
        read(it.unwrap().path().join("wchan").to_str().unwrap()).contains("percpu_rwsem_wait")
    })
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_write_that_sleeps_in_a_frozen_file_system_makes_a_move_busy_and_stalls_nobody() {
    let (lab, disk, mut area) = (Tables::enter(), Disk::new(), Area::empty(1));
    let (file, addr) = (disk.create("data"), area.start());
    file.set_len((REGION * PAGE) as u64).unwrap();
    let mut child = Child::paused(|parent| {
        area.map(area.all(), libc::MAP_SHARED, file.as_raw_fd());
        area.check([0]);
        parent.pause();
        let writer = Writer(&mut area);
        thread::scope(|scope| {
            scope.spawn(move || writer.write());
            parent.pause();
            Area::full().check_all();
            parent.pause();
        });
        area.check([0]);
    });
    let away = if lab.find(&child, LEVEL_PTE, addr).table.node == 0 { lab.far } else { 0 };

    let frozen = disk.freeze();
    child.step();
    wait_until("the write sleeps", || has_frozen_thread(&child));
    assert_eq!(lab.migrate_one(&child, LEVEL_PTE, addr, away), (Busy, 0));
    child.step();

    drop(frozen);
    wait_until("the table moves", || lab.migrate_one(&child, LEVEL_PTE, addr, away) == (Done, 1));
    child.finish();
}

/// Takes an area to another thread.
struct Writer<'a>(&'a mut Area);

#[allow(unsafe_code)]
// SAFETY: the borrow is exclusive, and a mapping belongs to no one thread.
unsafe impl Send for Writer<'_> {}

impl Writer<'_> {
    fn write(self) {
        self.0.write([0]);
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn the_tables_of_a_drivers_mapping_are_unmovable_at_each_level() {
    let lab = Tables::enter();
    Child::spawn(|_| {
        let (me, ring) = (Process::current(), sys::map_aio_ring());
        let mut word = [0; 4];
        let memory = std::fs::File::open(me.file("mem")).unwrap();
        std::os::unix::fs::FileExt::read_exact_at(&memory, &mut word, ring).unwrap();
        for level in [LEVEL_PTE, LEVEL_PMD, LEVEL_PUD] {
            let table = lab.find(&me, level, ring).table;
            let away = if table.node == 0 { lab.far } else { 0 };
            assert_eq!(table.flags, TABLE_UNMOVABLE, "level {level}");
            assert_eq!(lab.migrate_one(&me, level, ring, away), (Unmovable, 0));
        }
    })
    .join();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn cpuless_nodes_get_no_table_and_no_replica() {
    let (lab, mut area) = (Tables::enter(), Area::empty(1));
    assert_eq!(read("/sys/devices/system/node/has_cpu").trim(), format!("0-{}", lab.far - 1));
    let child = Child::paused(|parent| {
        area.write([0]);
        parent.pause();
    });
    assert_eq!(lab.migrate_one(&child, LEVEL_PTE, area.start(), lab.far), (WrongNode, 0));
    let started = lab.device.start_replicas(child.pidfd(), &[lab.far.into()], &[0], 100).unwrap();
    assert_eq!(WrongNode, started.status.into());
    child.finish();
}
