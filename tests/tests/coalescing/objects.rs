//! Shared memory and files.

use std::path::Path;

use hugepaged_tests::harness::lab::{self, memory_hog};
use hugepaged_tests::harness::{Launch, Segment, Subject};
use hugepaged_tests::order::Mapped;
use hugepaged_types::Bytes;

use crate::{BASE_PAGES, pages, wait_for_rest, wait_for_runs};

/// One mapper fills the object, and another reads it.
#[track_caller]
fn assert_object_is_coalesced(path: &Path, regions: u64) {
    let mut writer = Subject::mapping(path, regions, Mapped::Writable);
    writer.fill(0..regions, 512);
    let (runs, percent) = writer.contiguity(0..regions, 128);
    assert!(percent < 50, "it is born with {percent}% in 128 of {runs} runs");
    let mut reader = Subject::mapping(path, regions, Mapped::ReadOnly);
    reader.adopt(0..regions, 512);

    let mut subjects = [writer, reader];
    let daemon = Launch::on(subjects.iter().map(Subject::pid)).config(BASE_PAGES).start();
    wait_for_runs(&daemon, &subjects[0], regions, 8);
    wait_for_rest(&daemon, &subjects, regions);
    subjects.iter_mut().for_each(Subject::verify);
    assert!(subjects[0].frames(0..regions) == subjects[1].frames(0..regions));
    let per_page = pages(&daemon, "moved") as f64 / (regions * 512) as f64;
    println!("{:?}, {per_page:.3} moves a page", subjects[0].contiguity(0..regions, 1));
    assert!(per_page < 1.2, "{per_page} moves a page");
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn shared_memory_is_coalesced_once_for_all_its_mappers() {
    let _hog = memory_hog(72);
    assert_object_is_coalesced(&Segment::new(24).path(), 24);
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn long_a_file_that_can_have_no_huge_page_is_coalesced_too() {
    lab::require();
    let _disk = Disk::mount();
    let _hog = memory_hog(120);
    let path = Path::new(Disk::FOLDER).join("data");
    std::fs::File::create(&path).unwrap().set_len(Bytes::regions(24u64).0).unwrap();
    assert_object_is_coalesced(&path, 24);
}

/// An ext4 on a loop device.
struct Disk;

impl Disk {
    const FOLDER: &str = "/tmp/disk";

    fn mount() -> Self {
        std::fs::create_dir(Self::FOLDER).unwrap();
        lab::run("/usr/sbin/mkfs.ext4 -qF -b 4096 /dev/shm/disk 80M");
        lab::run(&format!("mount -o loop /dev/shm/disk {}", Self::FOLDER));
        Self
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        lab::run(&format!("umount --lazy {}", Self::FOLDER));
        std::fs::remove_file("/dev/shm/disk").unwrap();
    }
}
