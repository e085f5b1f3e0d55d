//! Our readers on damaged input: each gives a result or a clear refusal, and none panics or hangs.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use hugepaged_config::{Config, PodNames, ProcessInfo, Scope, Source};
use hugepaged_kernel::host::{HostMemory, Membership, MemoryHierarchy};
use hugepaged_recording::replay;
use hugepaged_tests::mutation::mutants;
use hugepaged_tests::sim::{Sim, SimRegion};

const RULE: &str = "[[rule]]\nname = 'a'\npod = 'prod/*'\ncontainer = '*'\nqos = 'burstable'\ncgroup = '/*'\nmax_huge = '1.5G'";
const ID: &str = "4f1c9a7be2d03c5a6e8f7b1d2c3a4e5f60718293a4b5c6d7e8f9012345678abc";

#[test]
fn a_config_is_refused_or_reads_back_the_same() {
    let sample = Config::parse("sample", &format!("metrics.listen = '[::1]:9737'\n{RULE}"))
        .unwrap()
        .to_table()
        .to_string();
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut accepted = 0;
    for bytes in mutants(sample.as_bytes(), 2000) {
        std::fs::write(&file, &bytes).unwrap();
        match Source::file(file.path()).load() {
            Ok(config) => {
                assert_eq!(Config::parse("again", &config.to_table().to_string()).unwrap(), config);
                accepted += 1;
            }
            Err(error) => assert!(!error.cause.contains(char::is_control), "{error:?}"),
        }
    }
    assert!(accepted > 10);
}

/// The damage goes inside the block, where no checksum catches it.
#[test]
fn a_recording_is_refused_or_replayed() {
    let mut sim = Sim::recorded("defaults.mode = 'manage'\nbloat.psi_threshold = '1%'");
    sim.spawn([SimRegion::HOT, SimRegion::bloated(3), SimRegion::COLD]);
    sim.run(2.0);
    sim.kernel.host_stall = hugepaged_types::Share::percent(50);
    sim.run(1.0);
    let real = sim.tape.unwrap().file();
    let mut replayed = 0;
    for file in [&real[..], include_bytes!("../../daemon/recording/tests/version-1.rec")] {
        let (line, blocks) =
            file.split_at(file.iter().position(|&byte| byte == b'\n').unwrap() + 1);
        let mut entries = Vec::new();
        MultiGzDecoder::new(blocks).read_to_end(&mut entries).unwrap();
        for bytes in mutants(&entries, 1000) {
            let mut packer = GzEncoder::new(line.to_vec(), Compression::none());
            packer.write_all(&bytes).unwrap();
            replayed += u32::from(replay(&packer.finish().unwrap(), None).is_ok());
        }
    }
    assert!(replayed > 50, "{replayed}");
}

#[test]
fn cgroup_paths_and_log_names_are_judged() {
    let config = Config::parse("sample", RULE).unwrap();
    let sample = format!(
        "0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice/crio-{ID}.scope\n4:memory:/a\nweb_prod_server-{ID}.log"
    );
    let is_matched = |bytes: &Vec<u8>| {
        let text = String::from_utf8_lossy(bytes);
        let pod_names = text.lines().last().and_then(PodNames::of_log).map(|(_, names)| names);
        let info = ProcessInfo {
            cgroup: Membership::parse(&text).path,
            pod_names,
            ..ProcessInfo::default()
        };
        let is_matched = config.match_rules(&info, Scope::Service).rule.is_some();
        assert!(!is_matched || info.workload().unwrap().starts_with("prod/"));
        is_matched
    };
    assert!(mutants(sample.as_bytes(), 5000).filter(is_matched).count() > 50);
}

#[test]
fn the_hosts_files_are_read_or_refused() {
    let files = [
        ("proc/self/mountinfo", "30 1 0:26 / /cg rw - cgroup2 cgroup2 rw\n"),
        (
            "proc/meminfo",
            "MemTotal: 1000 kB\nMemAvailable: 150 kB\nSwapTotal: 8 kB\nHugetlb: 8 kB\n",
        ),
        ("proc/vmstat", "pgscan_anon 7\n"),
        ("proc/pressure/memory", "some avg10=12.50 avg60=1.00\n"),
        ("cg/a/memory.max", "8388608\n"),
        ("cg/a/memory.high", "max\n"),
        ("cg/a/memory.current", "4194304\n"),
        ("cg/a/memory.stat", "active_file 4096\ninactive_file 8192\n"),
    ];
    let root = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: &[u8]| {
        let path = root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    };
    let is_read = || {
        let lineage =
            MemoryHierarchy::read(root.path()).map(|all| all.lineage(&Membership::parse("0::/a")));
        HostMemory::read(root.path()).is_ok()
            & lineage.is_ok_and(|lineage| lineage[0].usage(Default::default()).is_ok())
    };
    files.iter().for_each(|(name, text)| write(name, text.as_bytes()));
    let mut refused = 0;
    for (name, text) in files {
        assert!(is_read());
        for bytes in mutants(text.as_bytes(), 200) {
            write(name, &bytes);
            refused += u32::from(!is_read());
        }
        write(name, text.as_bytes());
    }
    assert!(refused > 100);
}
