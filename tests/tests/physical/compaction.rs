//! `hugepagectl compact`, when it cannot make all that is asked for.

use std::env;
use std::path::PathBuf;

use hugepaged_tests::harness::lab::vmstat;
use hugepaged_tests::harness::{Daemon, Subject};
use hugepaged_types::Bytes;
use serde_json::{Value, json};

use crate::fragmentation::{CachedFile, Census, Stage};

const CACHE: Bytes = Bytes::mib(2);

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_22_fewer_gigabytes_than_asked_for_are_counted_and_explained() {
    let stage = Stage::new();
    assert!((2..=8).contains(&stage.gigabytes.len()), "the guest needs 7 to 12 GiB");
    let (&pinned, makeable) = stage.gigabytes.split_first().unwrap();
    stage.clear();
    stage.make_room_for_kernel();
    let subject = Subject::reserving(1);
    let daemon = Daemon::managing(&subject, "promotion.fault = '4KiB'");

    // The fullest is tried last, so its failure is still fresh for the second run.
    let mut occupants = vec![stage.scatter_base_pages(pinned, 50, 0)];
    let _pin = occupants[0].pin_first();
    occupants.extend(makeable.iter().map(|&number| stage.scatter_base_pages(number, 10, 0)));
    stage.release();
    let kernel = PathBuf::from(env::var_os("HUGEPAGED_LAB_KERNEL_DIR").unwrap()).join("vmlinuz");
    let cache = CachedFile::read(&kernel, CACHE);
    let is_in_the_way = |it: &Value| {
        makeable.iter().any(|&number| it["number"] == number) && it["clean_cache_bytes"] != 0
    };
    let map = daemon.json("physical");
    assert!(map["gigabytes"].as_array().unwrap().iter().any(is_in_the_way), "{map}");

    let failures = vmstat("pgmigrate_fail");
    let output = daemon.ctl("compact --gigabytes 8");
    let [report, progress] =
        [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert_eq!(output.status.code(), Some(1), "{report}{progress}");
    let count = format!("{} of 8 gigabytes", makeable.len());
    assert!(report.starts_with(&format!("{count} are free, by copying ")), "{report}");
    assert!(report.contains(&format!(" 1 pinned ({pinned}): ")), "{report}");
    assert!(report.contains(" unmovable (0, ") && !report.contains("dropping"), "{report}");
    assert!(progress.starts_with("0 of 8 gigabytes are free"), "{progress}");
    assert!(progress.contains(&format!("only {count}")), "{progress}");
    assert!(vmstat("pgmigrate_fail") > failures);

    let failures = vmstat("pgmigrate_fail");
    let output = daemon.ctl("--json compact --gigabytes 8");
    let again: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(again["blocked"]["pinned"], json!([pinned]), "{again}");
    assert_eq!(vmstat("pgmigrate_fail"), failures, "the pinned page was tried again");
    assert_eq!(again["made"].as_array().unwrap().len(), makeable.len());
    assert_eq!(again["copied_bytes"], 0, "the first run had left pages");

    assert_eq!(Census::of(makeable.iter().copied()).free(), makeable);
    assert_eq!(cache.resident(), CACHE);
    occupants.iter_mut().for_each(|occupants| occupants.verify());
}
