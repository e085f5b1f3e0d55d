//! Mappings from procfs, for kernels that refuse the BPF reader.
//!
//! Only `smaps` gives their flags, and reading it walks every page table. So it is read when `maps`
//! shows that a large mapping has changed, and otherwise as seldom as its cost demands.

use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hugepaged_types::{Region, Span, VirtAddr};

use super::{Mapping, Mappings, vm};
use crate::host::ThpMode;
use crate::mutex::lock;
use crate::parse::{field, read_text};
use crate::{Result, Target};

/// Flags can change with no trace in `maps`. They are read again after this long, or after so many
/// times as long as the last read took.
const MAX_AGE: Duration = Duration::from_secs(2);
const REST_FACTOR: u32 = 200;

#[derive(Debug, Default)]
pub(crate) struct Cache(Mutex<Option<Reading>>);

#[derive(Debug)]
struct Reading {
    /// The large mappings, as `maps` showed them.
    large: Vec<Mapping>,
    mappings: Mappings,
    read_at: Instant,
    took: Duration,
    is_of_this_request: bool,
}

impl Cache {
    pub fn begin_request(&self) {
        let mut latest = lock(&self.0);
        latest.iter_mut().for_each(|reading| reading.is_of_this_request = false);
    }

    pub fn forget(&self) {
        *lock(&self.0) = None;
    }
}

pub(crate) fn read(target: &Target) -> Result<Mappings> {
    read_unless(target, |last| last.read_at.elapsed() < MAX_AGE.max(last.took * REST_FACTOR))
}

/// Whether the region's mapping has lazily freed pages. One read serves a whole batch of actions.
pub(crate) fn has_lazy_free_now(target: &Target, region: Region) -> Result<bool> {
    let mappings = read_unless(target, |last| last.is_of_this_request)?;
    let own = mappings.anonymous.iter().find(|it| (it.start..it.end).contains(&region.start()));
    Ok(own.is_some_and(|mapping| mapping.flags & vm::HAS_LAZY_FREE != 0))
}

fn read_unless(target: &Target, is_recent: impl Fn(&Reading) -> bool) -> Result<Mappings> {
    let Mappings { anonymous: mut large, vcpus, .. } = parse(&read_text(target.path("maps"))?);
    large.retain(|mapping| Span::within(mapping.start, mapping.end).is_some());
    let mut cache = lock(&target.layout.smaps.0);
    if let Some(last) = cache.as_ref()
        && (&last.large, last.mappings.vcpus) == (&large, vcpus)
        && is_recent(last)
    {
        return Ok(last.mappings.clone());
    }
    let started = Instant::now();
    let mut mappings = parse(&read_text(target.path("smaps"))?);
    let took = started.elapsed();
    mappings.only_advised = has_ineligible_heap(&mappings)
        && ThpMode::read(Path::new("/")).is_ok_and(|mode| mode == ThpMode::Always)
        && field(&read_text(target.path("status"))?, "THP_enabled:") == Some(1);
    *cache = Some(Reading {
        large,
        mappings: mappings.clone(),
        read_at: Instant::now(),
        took,
        is_of_this_request: true,
    });
    Ok(mappings)
}

/// On a host in `always` mode, this is the one trace of `PR_THP_DISABLE_EXCEPT_ADVISED` in procfs.
fn has_ineligible_heap(mappings: &Mappings) -> bool {
    mappings.anonymous.iter().any(|mapping| {
        mapping.flags & vm::INELIGIBLE != 0
            && mapping.exclusion(false).is_none()
            && Span::within(mapping.start, mapping.end).is_some()
    })
}

/// For a sampler that learns the flags by itself.
pub(crate) fn read_without_flags(target: &Target) -> Result<Mappings> {
    let mut mappings = parse(&read_text(target.path("maps"))?);
    mappings.anonymous.iter_mut().for_each(|mapping| mapping.flags |= vm::MERGEABLE);
    Ok(mappings)
}

/// Takes `maps` or `smaps`. The procfs crate refuses both when a file name is not UTF-8.
fn parse(text: &str) -> Mappings {
    let mut mappings = Mappings::default();
    let mut in_anonymous = false;
    for line in text.lines() {
        if let Some((mapping, is_private, name)) = parse_header(line) {
            if name.starts_with("anon_inode:kvm-vcpu") {
                mappings.vcpus = mappings.vcpus.saturating_add(1);
            }
            in_anonymous = is_private
                && (matches!(name, "" | "[heap]" | "[stack]" | "/dev/zero")
                    || name.starts_with("[anon:"));
            mappings.anonymous.extend(in_anonymous.then_some(mapping));
        } else if let Some(mapping) = mappings.anonymous.last_mut().filter(|_| in_anonymous) {
            let mut words = line.split_whitespace();
            mapping.flags |= match words.next() {
                Some("VmFlags:") => words.map(flag).fold(0, |all, flag| all | flag),
                Some("LazyFree:") if words.next() != Some("0") => vm::HAS_LAZY_FREE,
                Some("THPeligible:") if words.next() == Some("0") => vm::INELIGIBLE,
                _ => 0,
            };
        }
    }
    mappings
}

/// The mapping, whether it is private, and its name.
fn parse_header(line: &str) -> Option<(Mapping, bool, &str)> {
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let address = |hex| u64::from_str_radix(hex, 16).ok().map(VirtAddr);
    let permissions = fields.next()?;
    let may = |letter, flag| if permissions.contains(letter) { flag } else { 0 };
    let mapping = Mapping {
        start: address(start)?,
        end: address(end)?,
        flags: may('r', vm::READ) | may('w', vm::WRITE),
    };
    Some((mapping, permissions.ends_with('p'), fields.nth(3).unwrap_or("").trim_start()))
}

fn flag(name: &str) -> u64 {
    match name {
        "gd" => vm::GROWSDOWN,
        "um" => vm::UFFD_MISSING,
        "uw" => vm::UFFD_WP,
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

    #[test]
    fn flags_go_to_their_own_anonymous_mapping() {
        let mappings = parse(
            "200000-800000 rw-p 00000000 00:00 0 \n\
             Rss:   4 kB\n\
             VmFlags: rd wr nh\n\
             800000-a00000 rw-p 00000000 08:01 77   /opt/a b (deleted)\n\
             VmFlags: rd wr lo\n\
             a00000-a03000 rw-s 00000000 00:0e 12   anon_inode:kvm-vcpu:0\n",
        );
        let heap = Mapping {
            start: VirtAddr(0x20_0000),
            end: VirtAddr(0x80_0000),
            flags: vm::READ | vm::WRITE | vm::NOHUGEPAGE,
        };
        assert_eq!(mappings, Mappings { anonymous: vec![heap], only_advised: false, vcpus: 1 });
    }

    #[test]
    fn shared_anonymous_memory_is_not_private() {
        let mappings = parse(
            "200000-800000 rw-s 00000000 00:01 5   /dev/zero (deleted)\n\
             800000-a00000 rw-p 00000000 00:05 4   /dev/zero\n\
             a00000-c00000 rw-p 00000000 08:01 6   /dev/zero 2\n",
        );
        assert_eq!(Vec::from_iter(mappings.anonymous.iter().map(|it| it.start.0)), [0x80_0000]);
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
            assert_eq!(parse(&line), Mappings::default(), "{line:?}");
            // Nor does any part of it, taken for a line, make the reader panic.
            parse(line.get(random.usize(..line.len())..).unwrap_or(""));
        }
    }
}
