//! Mapped files, code and sealed memory: promoted where this kernel can, and at no cost in I/O.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use hugepaged_tests::harness::{Daemon, PageCache, Subject, eventually, lab};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::{Mapped, Order};
use hugepaged_types::Bytes;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use tempfile::NamedTempFile;

/// Written in small pieces, so that its cache starts on small folios.
fn clean_file(regions: u64) -> NamedTempFile {
    let mut file = NamedTempFile::new_in("/var/tmp").unwrap();
    (0..regions * 512).for_each(|_| file.write_all(&[0xc3; 4096]).unwrap());
    file.as_file().sync_all().unwrap();
    file
}

fn reader(file: &NamedTempFile, regions: u64, how: Mapped) -> Subject {
    let mut subject = Subject::mapping(file.path(), regions, how);
    // Readahead would fill the cache by itself.
    subject.advise(0..regions, libc::MADV_RANDOM);
    subject
}

/// By a bare `MADV_COLLAPSE`, rather than by our own probe. Data files need a kernel that
/// collapses them while they are open for writing.
fn kernel_collapses(how: Mapped) -> bool {
    let (writer, path) = clean_file(1).into_parts();
    let _writer = (!matches!(how, Mapped::AsCode)).then_some(writer);
    let mut subject = Subject::mapping(&path, 1, Mapped::AsCode);
    // In the lab, every writable folder is an overlay on tmpfs.
    lab::kernel().is_none() && subject.order(Order::TryCollapse(0)) == 1
}

/// Where the kernel cannot collapse files, the memory is only reported, and nothing is tried.
fn is_reported_as_file(daemon: &Daemon, subject: &Subject, how: Mapped, size: Bytes) -> bool {
    if kernel_collapses(how) {
        return false;
    }
    let state = if lab::kernel().is_some() { "shared-memory" } else { "file" };
    daemon.wait_for_scans([subject.pid()]);
    daemon.wait_for_state(subject.pid(), state, size);
    assert_eq!(subject.pmd_mapped(), Bytes::ZERO);
    assert_eq!(daemon.status()["refusals"], serde_json::json!({}));
    true
}

#[test]
fn case_38_only_the_hot_part_of_a_file_or_of_code_is_promoted() {
    needs_real_kernel!();
    for how in [Mapped::ReadOnly, Mapped::AsCode] {
        let file = clean_file(8).into_temp_path();
        let mut subject = Subject::mapping(&file, 8, how);
        subject.adopt(0..8, 512);
        subject.heat(0..4);
        File::open(&file)
            .unwrap()
            .set_times(std::fs::FileTimes::new().set_accessed(SystemTime::UNIX_EPOCH))
            .unwrap();
        let daemon = Daemon::managing(&subject, "");
        if is_reported_as_file(&daemon, &subject, how, Bytes::mib(12)) {
            continue;
        }
        daemon.wait_for_pmds(&subject, 4);
        daemon.wait_for_state(subject.pid(), "cold", Bytes::mib(8));
        daemon.json(&format!("promote --pid {}", subject.pid()));
        assert_eq!(subject.pmd_mapped(), Bytes::mib(8));
        assert_eq!(file.metadata().unwrap().accessed().unwrap(), SystemTime::UNIX_EPOCH);

        // A package upgrade, and a writer, go on as ever.
        File::options().write(true).open(&file).unwrap().write_all_at(b"new", 0).unwrap();
        file.close().unwrap();
    }
}

/// False if the host flushed or reclaimed its page cache meanwhile, which voids the experiment.
fn dirty_and_evicted_regions_are_left_alone() -> bool {
    let (control, file) = (clean_file(1), clean_file(6));
    // With many dirty pages on the host, as after a build, the flusher would start at once.
    nix::unistd::syncfs(file.as_file()).unwrap();
    let evict = PosixFadviseAdvice::POSIX_FADV_DONTNEED;
    posix_fadvise(file.as_file(), 1 << 20, 1 << 20, evict).unwrap();
    // The daemon does not know the control, and the flusher takes the older dirty file first.
    control.as_file().write_all_at(b"dirty", 0).unwrap();
    file.as_file().write_all_at(b"dirty", Bytes::regions(2u64).0 - 4096).unwrap();
    let mut subject = reader(&file, 6, Mapped::ReadOnly);
    subject.adopt(0..6, 128);
    subject.heat(0..6);
    let daemon = Daemon::managing(&subject, "");
    if is_reported_as_file(&daemon, &subject, Mapped::ReadOnly, Bytes::mib(1)) {
        return true;
    }
    let cache = PageCache { cached: Bytes::mib(11), is_dirty: true };
    let was_reclaimed = || PageCache::of(file.as_file()).cached < cache.cached;
    let observe = || {
        let states = ["not-cached", "dirty"].map(|state| daemon.bytes_in(subject.pid(), state));
        let are_reported = states.map(|bytes| bytes >= Bytes::pages(128u16));
        (are_reported, subject.pmd_mapped(), PageCache::of(file.as_file()))
    };
    let expected = ([true; 2], Bytes::mib(8), cache);
    eventually(|| observe() == expected || PageCache::of(file.as_file()) != cache);
    let seen = observe();
    if was_reclaimed() || !PageCache::of(control.as_file()).is_dirty {
        return false;
    }
    assert_eq!(seen, expected);

    file.as_file().sync_all().unwrap();
    let is_promoted = || subject.pmd_mapped() == Bytes::mib(10);
    assert!(eventually(|| is_promoted() || was_reclaimed()), "the clean region was not promoted");
    is_promoted()
}

#[test]
fn case_38_nothing_is_read_or_written_back_for_a_promotion() {
    needs_real_kernel!();
    assert!(
        (0..5).any(|_| dirty_and_evicted_regions_are_left_alone()),
        "the host flushed or reclaimed the file each time"
    );
}

#[test]
fn a_file_that_is_mapped_writable_stays_on_base_pages() {
    needs_real_kernel!();
    let file = clean_file(4);
    let mut subject = reader(&file, 4, Mapped::Writable);
    subject.adopt(0..4, 512);
    subject.heat(0..4);
    let daemon = Daemon::managing(&subject, "");
    if !is_reported_as_file(&daemon, &subject, Mapped::Writable, Bytes::mib(4)) {
        daemon.wait_for_state(subject.pid(), "writable-file", Bytes::mib(8));
        daemon.wait_for_scans([subject.pid()]);
    }
    assert_eq!(subject.pmd_mapped(), Bytes::ZERO);
}

#[test]
fn case_38_sealed_memory_is_promoted_where_the_kernel_can() {
    needs_real_kernel!();
    let mut subject = Subject::hot(5);
    subject.order(Order::Seal(0..5));
    let kernel_can = subject.order(Order::TryCollapse(4)) == 1;
    let daemon = Daemon::managing(&subject, "");
    if kernel_can {
        daemon.wait_for_huge(&subject, 5);
    } else {
        daemon.wait_for_state(subject.pid(), "read-only", Bytes::mib(10));
        let advice = daemon.advice_on(subject.pid(), "read-only").text;
        assert!(advice.contains("Linux 7.3 collapses this"), "{advice}");
    }
    subject.verify();
}
