//! The events that count page walks, by CPU model.

use std::path::Path;

use hugepaged_types::{PerfEvent, WalkEvents, WalkUnit};

use crate::parse::{read_text, text_field};
use crate::{Error, Result};

/// A raw event, in the layout of x86's event-select registers.
const fn event(code: u64, unit_mask: u64, counter_mask: u64) -> PerfEvent {
    PerfEvent::raw(code | unit_mask << 8 | counter_mask << 24)
}

/// `DTLB_LOAD_MISSES.WALK_DURATION`, and the same for stores.
const HASWELL: &[PerfEvent] = &[event(0x08, 0x10, 0), event(0x49, 0x10, 0)];
/// `DTLB_LOAD_MISSES.WALK_ACTIVE`, and the same for stores. Skylake and later have several page
/// walkers, and the counter mask selects the cycles in which at least one is busy.
const SKYLAKE: &[PerfEvent] = &[event(0x08, 0x10, 1), event(0x49, 0x10, 1)];
const SAPPHIRE_RAPIDS: &[PerfEvent] = &[event(0x12, 0x10, 1), event(0x13, 0x10, 1)];
/// `ls_l1_d_tlb_miss`, for the reloads of every page size that also miss the L2 TLB.
const ZEN: &[PerfEvent] = &[event(0x45, 0xf0, 0)];

/// Hybrid and Atom parts are left out: their cores differ in events.
pub(super) fn for_model(vendor: &str, family: u32, model: u32) -> Option<WalkEvents> {
    let (unit, walks) = match (vendor, family, model) {
        ("GenuineIntel", 6, 0x3c | 0x3f | 0x45 | 0x46 | 0x3d | 0x47 | 0x4f | 0x56) => {
            (WalkUnit::Cycles, HASWELL)
        }
        ("GenuineIntel", 6, 0x4e | 0x55 | 0x5e | 0x8e | 0x9e | 0xa5 | 0xa6) => {
            (WalkUnit::Cycles, SKYLAKE)
        }
        ("GenuineIntel", 6, 0x6a | 0x6c | 0x7d | 0x7e | 0x8c | 0x8d | 0xa7) => {
            (WalkUnit::Cycles, SKYLAKE)
        }
        ("GenuineIntel", 6, 0x8f | 0xcf | 0xad | 0xae) => (WalkUnit::Cycles, SAPPHIRE_RAPIDS),
        ("AuthenticAMD", 23, 0x30..) | ("AuthenticAMD", 25 | 26, _) => (WalkUnit::Walks, ZEN),
        _ => return None,
    };
    Some(WalkEvents { unit, walks: walks.to_vec(), cycles: PerfEvent::CPU_CYCLES })
}

pub(super) fn for_this_cpu(root: &Path) -> Result<WalkEvents> {
    let cpuinfo = read_text(root.join("proc/cpuinfo"))?;
    let vendor = text_field(&cpuinfo, "vendor_id");
    let family = text_field(&cpuinfo, "cpu family").parse().unwrap_or(0);
    let model = text_field(&cpuinfo, "model").parse().unwrap_or(0);
    for_model(vendor, family, model).ok_or_else(|| {
        Error::Unsupported(format!("no walk events are known for {vendor} family {family} model {model}; [overhead] can name them"))
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::Value;

    use super::*;
    use crate::parse::fixture;

    #[test]
    fn the_model_is_not_confused_with_the_model_name() {
        let root = fixture(&[(
            "proc/cpuinfo",
            "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel name\t: 85\nmodel\t\t: 143\n",
        )]);
        assert_eq!(
            for_this_cpu(root.path()).unwrap().walks,
            [PerfEvent::raw(0x100_1012), PerfEvent::raw(0x100_1013)]
        );
    }

    /// The raw codes of the wanted events in one of the kernel's folders.
    fn codes(folder: &Path, is_wanted: fn(&str) -> bool) -> Vec<u64> {
        let files =
            fs::read_dir(folder).unwrap().map(|file| fs::read(file.unwrap().path()).unwrap());
        let events =
            files.flat_map(|json| serde_json::from_slice::<Vec<Value>>(&json).unwrap_or_default());
        let code = |entry: Value| {
            let number = |key: &str| {
                u64::from_str_radix(entry[key].as_str().unwrap_or("0").trim_start_matches("0x"), 16)
                    .unwrap()
            };
            event(number("EventCode"), number("UMask"), number("CounterMask")).config
        };
        events
            .filter(|entry| entry["EventName"].as_str().is_some_and(is_wanted))
            .map(code)
            .collect()
    }

    #[test]
    #[ignore = "needs a kernel's source: ./dev test --kernel"]
    fn the_table_agrees_with_the_kernels_pmu_events() {
        let x86 = Path::new(&std::env::var("HUGEPAGED_KERNEL_TOOLS").unwrap())
            .join("tools/perf/pmu-events/arch/x86");
        let map = fs::read_to_string(x86.join("mapfile.csv")).unwrap();
        let folder_of = |vendor: &str, family: u32, model: u32| {
            let names =
                [format!("{vendor}-{family}-{model:X}"), format!("{vendor}-{family}-{model:X}-4")];
            let rows = map.lines().map(|row| row.split(',').collect::<Vec<_>>());
            let mut matching = rows.filter(|row| {
                row[0].starts_with(&format!("{vendor}-{family}-"))
                    && regex_lite::Regex::new(&format!("^{}$", row[0]))
                        .is_ok_and(|pattern| names.iter().any(|name| pattern.is_match(name)))
            });
            matching.next().map(|row| row[2].to_owned())
        };
        let supported = [
            "haswell",
            "broadwell",
            "skylake",
            "cascadelake",
            "icelake",
            "tigerlake",
            "rocketlake",
            "sapphirerapids",
            "emeraldrapids",
            "graniterapids",
            "amdzen2",
            "amdzen3",
            "amdzen4",
            "amdzen5",
        ];
        let mut checked = std::collections::BTreeSet::new();
        for (vendor, family) in
            [("GenuineIntel", 6), ("AuthenticAMD", 23), ("AuthenticAMD", 25), ("AuthenticAMD", 26)]
        {
            for model in 0..=255 {
                let folder = folder_of(vendor, family, model)
                    .filter(|name| supported.iter().any(|known| name.starts_with(known)));
                let ours = for_model(vendor, family, model).map(|events| {
                    events.walks.iter().map(|event| event.config).collect::<Vec<_>>()
                });
                assert_eq!(ours.is_some(), folder.is_some(), "{vendor} {family} {model:#x}");
                let Some(folder) =
                    folder.filter(|folder| checked.insert((folder.clone(), ours.clone())))
                else {
                    continue;
                };
                let mut expected = codes(&x86.join(&folder), |name| {
                    let is_intel = name.starts_with("DTLB_")
                        && (name.ends_with(".WALK_ACTIVE") || name.ends_with(".WALK_DURATION"));
                    is_intel
                        || (name.starts_with("ls_l1_d_tlb_miss.")
                            && (name.ends_with("l2_miss") || name.ends_with("page_miss")))
                });
                if vendor == "AuthenticAMD" {
                    expected = vec![expected.iter().fold(0, |all, code| all | code)];
                }
                expected.sort_unstable();
                assert_eq!(ours, Some(expected), "{folder}");
            }
        }
        assert!(checked.len() >= supported.len());
    }
}
