//! VMAs from `/proc/TID/maps` and `smaps`.
//!
//! Only `smaps` gives the VMAs' flags, and reading it walks every page table. So it is read when
//! `maps` shows that a large VMA has changed, and otherwise as seldom as its cost demands.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hugepaged_types::{Bytes, Region, VirtAddr};

use super::file::{FileVma, ObjectKey};
use super::vma::{Vma, Vmas, vm};
use crate::host::ThpMode;
use crate::parse::{field, read_text};
use crate::sync::lock;
use crate::{Error, Result};

/// Flags can change with no trace in `maps`, so `smaps` is read again after this long.
const MAX_AGE: Duration = Duration::from_secs(2);
/// A slow read is kept this many times as long as it took, to use at most 0.5% of a core.
const COST_FACTOR: u32 = 200;

#[derive(Debug, Default)]
pub(crate) struct SmapsCache(Mutex<Option<Snapshot>>);

#[derive(Debug)]
struct Snapshot {
    /// The VMAs that hold a whole region, as `maps` showed them.
    large: (Vec<Vma>, Vec<FileVma>),
    vmas: Vmas,
    read_at: Instant,
    took: Duration,
    is_of_this_request: bool,
}

impl SmapsCache {
    pub fn begin_request(&self) {
        if let Some(snapshot) = lock(&self.0).as_mut() {
            snapshot.is_of_this_request = false;
        }
    }

    pub fn invalidate(&self) {
        *lock(&self.0) = None;
    }

    pub fn read(&self, tid: i32) -> Result<Vmas> {
        self.read_unless(tid, |last| last.read_at.elapsed() < MAX_AGE.max(last.took * COST_FACTOR))
    }

    /// Whether the region's VMA has lazily freed pages. One read serves a whole batch of actions.
    pub fn has_lazy_free_now(&self, tid: i32, region: Region) -> Result<bool> {
        let vmas = self.read_unless(tid, |last| last.is_of_this_request)?;
        let vma = vmas.anonymous.iter().find(|vma| (vma.start..vma.end).contains(&region.start()));
        Ok(vma.is_some_and(|vma| vma.has(vm::HAS_LAZY_FREE)))
    }

    fn read_unless(&self, tid: i32, is_recent: impl Fn(&Snapshot) -> bool) -> Result<Vmas> {
        let Vmas { mut anonymous, files, vcpus, .. } = read_vmas(tid, "maps")?;
        anonymous.retain(|vma| vma.span().is_some());
        let large = (anonymous, files);
        let mut cache = lock(&self.0);
        if let Some(last) = cache.as_ref()
            && last.large == large
            && last.vmas.vcpus == vcpus
            && is_recent(last)
        {
            return Ok(last.vmas.clone());
        }
        let started = Instant::now();
        let mut vmas = read_vmas(tid, "smaps")?;
        let took = started.elapsed();
        vmas.only_advised = has_ineligible_heap(&vmas)
            && ThpMode::read(Path::new("/")).is_ok_and(|mode| mode == ThpMode::Always)
            && field(&read_text(format!("/proc/{tid}/status"))?, "THP_enabled:") == Some(1);
        let read_at = Instant::now();
        *cache =
            Some(Snapshot { large, vmas: vmas.clone(), read_at, took, is_of_this_request: true });
        Ok(vmas)
    }
}

/// On a host in `always` mode, this is the one trace of `PR_THP_DISABLE_EXCEPT_ADVISED` in procfs.
fn has_ineligible_heap(vmas: &Vmas) -> bool {
    let is_heap =
        |vma: &Vma| vma.has(vm::WRITE) && vma.opt_out(false).is_none() && vma.span().is_some();
    vmas.anonymous.iter().any(|vma| vma.has(vm::INELIGIBLE) && is_heap(vma))
}

/// Reads only `maps`, for a sampler that learns the flags by itself.
pub(crate) fn read_without_flags(tid: i32) -> Result<Vmas> {
    let mut vmas = read_vmas(tid, "maps")?;
    vmas.anonymous.iter_mut().for_each(|vma| vma.flags |= vm::MERGEABLE);
    Ok(vmas)
}

fn read_vmas(tid: i32, file: &str) -> Result<Vmas> {
    let ipc_namespace =
        || Path::new(&format!("/proc/{tid}/ns/ipc")).metadata().map_or(0, |it| it.ino());
    let path = format!("/proc/{tid}/{file}");
    File::open(&path)
        .and_then(|file| parse(BufReader::new(file), ipc_namespace))
        .map_err(Error::file(path))
}

/// Parses `maps` or `smaps` line by line, as `smaps` has 50 MiB at the kernel's usual limit on VMAs.
/// The procfs crate refuses both when a file name is not UTF-8.
fn parse(mut reader: impl BufRead, ipc_namespace: impl Fn() -> u64) -> io::Result<Vmas> {
    let mut vmas = Vmas::default();
    // A VMA's flags follow its header, so it is added only at the next header.
    let mut last: Option<(FileVma, String)> = None;
    let mut bytes = Vec::new();
    while reader.read_until(b'\n', &mut bytes)? > 0 {
        let text = String::from_utf8_lossy(&bytes);
        let line = text.trim_end_matches('\n');
        if let Some((entry, name)) = parse_header(line) {
            if let Some((entry, name)) = last.replace((entry, name.into())) {
                add(&mut vmas, entry, &name, &ipc_namespace);
            }
        } else if let Some((entry, _)) = &mut last {
            entry.vma.flags |= flags_in(line);
        }
        bytes.clear();
    }
    if let Some((entry, name)) = last {
        add(&mut vmas, entry, &name, &ipc_namespace);
    }
    Ok(vmas)
}

fn add(vmas: &mut Vmas, mut entry: FileVma, name: &str, ipc_namespace: impl Fn() -> u64) {
    let is_anonymous =
        matches!(name, "" | "[heap]" | "[stack]" | "/dev/zero") || name.starts_with("[anon:");
    if name.starts_with("anon_inode:kvm-vcpu") {
        vmas.vcpus = vmas.vcpus.saturating_add(1);
    } else if is_anonymous && !entry.vma.has(vm::MAYSHARE) {
        vmas.anonymous.push(entry.vma);
    } else if entry.object.device != 0 {
        if name.starts_with("/SYSV") {
            entry.object.generation = ipc_namespace();
        }
        vmas.add_file(entry);
    }
}

fn flags_in(line: &str) -> u64 {
    let mut words = line.split_whitespace();
    match words.next() {
        Some("VmFlags:") => words.map(flag).fold(0, |all, flag| all | flag),
        Some("LazyFree:") if words.next() != Some("0") => vm::HAS_LAZY_FREE,
        Some("THPeligible:") if words.next() == Some("0") => vm::INELIGIBLE,
        _ => 0,
    }
}

/// The VMA and its name. An anonymous one has the device zero.
fn parse_header(line: &str) -> Option<(FileVma, &str)> {
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let (start, end) = (VirtAddr(hex(start)?), VirtAddr(hex(end)?));
    let permissions = fields.next()?;
    let may = |letter, flag| if permissions.contains(letter) { flag } else { 0 };
    let flags =
        may('r', vm::READ) | may('w', vm::WRITE) | may('x', vm::EXEC) | may('s', vm::MAYSHARE);
    let offset = Bytes(hex(fields.next()?)?);
    let (major, minor) = fields.next()?.split_once(':')?;
    let (device, inode) = (hex(major)? << 20 | hex(minor)?, fields.next()?.parse().ok()?);
    let object = ObjectKey { device, inode, generation: 0 };
    let name = fields.next().unwrap_or("").trim_start();
    (start < end).then_some((FileVma { vma: Vma { start, end, flags }, object, offset }, name))
}

fn flag(name: &str) -> u64 {
    match name {
        "gd" => vm::GROWSDOWN,
        "um" | "ui" => vm::UFFD_MISSING,
        "uw" => vm::UFFD_WP,
        "pf" => vm::PFNMAP,
        "io" => vm::IO,
        "ht" => vm::HUGETLB,
        "hg" => vm::HUGEPAGE,
        "lo" => vm::LOCKED,
        "mg" => vm::MERGEABLE,
        "nh" => vm::NOHUGEPAGE,
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Vmas {
        super::parse(text.as_bytes(), || 7).unwrap()
    }

    #[test]
    fn flags_go_to_their_own_anonymous_mapping() {
        let vmas = parse(
            "200000-800000 rw-p 00000000 00:00 0 \n\
             Rss:   4 kB\n\
             VmFlags: rd wr nh\n\
             800000-a00000 rw-p 00000000 08:01 77   /opt/a b (deleted)\n\
             VmFlags: rd wr lo\n\
             a00000-a03000 rw-s 00000000 00:0e 12   anon_inode:kvm-vcpu:0\n",
        );
        let heap = Vma {
            start: VirtAddr(0x20_0000),
            end: VirtAddr(0x80_0000),
            flags: vm::READ | vm::WRITE | vm::NOHUGEPAGE,
        };
        assert_eq!(vmas, Vmas { anonymous: vec![heap], vcpus: 1, ..Vmas::default() });
    }

    #[test]
    fn shared_anonymous_memory_is_not_private() {
        let vmas = parse(
            "200000-800000 rw-s 00000000 00:01 5   /dev/zero (deleted)\n\
             800000-a00000 rw-p 00000000 00:05 4   /dev/zero\n\
             a00000-c00000 rw-p 00000000 08:01 6   /dev/zero 2\n",
        );
        assert_eq!(Vec::from_iter(vmas.anonymous.iter().map(|it| it.start.0)), [0x80_0000]);
        assert_eq!(Vec::from_iter(vmas.files.iter().map(|it| it.vma.start.0)), [0x20_0000]);
    }

    #[test]
    fn a_file_is_judged_with_the_flags_that_follow_its_header() {
        let entry = |inode: u8, flags: &str| {
            format!("200000-800000 rw-s 00000000 00:0f {inode}   /a\nVmFlags: {flags}\n")
        };
        let vmas = parse(&[entry(1, "ht"), entry(2, "rd"), entry(3, "io")].concat());
        assert_eq!(Vec::from_iter(vmas.files.iter().map(|it| it.object.inode)), [2]);
    }

    #[test]
    fn a_sysv_segment_is_not_the_memfd_with_its_number() {
        let vmas = parse(
            "200000-800000 rw-s 00000000 00:01 5   /SYSV00000000 (deleted)\n\
             800000-e00000 rw-s 00000000 00:01 5   /memfd:heap (deleted)\n",
        );
        assert_ne!(vmas.files[0].object, vmas.files[1].object);
    }

    #[test]
    fn a_heap_is_ineligible_only_if_nothing_else_explains_it() {
        let heap = |eligible: u8, flags: &str| {
            let text = "200000-800000 rw-p 00000000 00:00 0 ";
            has_ineligible_heap(&parse(&format!(
                "{text}\nTHPeligible: {eligible}\nVmFlags: {flags}\n"
            )))
        };
        assert_eq!([heap(0, "rd wr"), heap(1, "rd wr"), heap(0, "rd wr nh")], [true, false, false]);
    }

    #[test]
    fn no_file_name_passes_for_an_anonymous_mapping() {
        let pieces = ["[heap]", "[anon:", " ", "\r", "\u{2028}", "VmFlags:", "0-1", "é", "\\012"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let name: String = (0..8).filter_map(|_| random.choice(pieces)).collect();
            let line = format!("200000-800000 rw-p 00000000 08:01 77   /{name}\n");
            assert_eq!(parse(&line), Vmas::default(), "{line:?}");
            // Nor does any part of it, taken for a line, make the reader panic.
            parse(line.get(random.usize(..line.len())..).unwrap_or(""));
        }
    }
}
