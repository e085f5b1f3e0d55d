//! How a CPU translates an address, by QEMU's monitor. The guest needs `--monitor`.

use std::process::Command;

use super::PAGE;
use super::process::Process;

#[derive(Debug)]
pub struct Mapping {
    /// `4K`, `2M` or `1G`.
    pub size: String,
    /// The first that the entry maps.
    pub frame: u64,
    /// The frames of the root and of each table below it.
    pub tables: Vec<u64>,
}

impl Mapping {
    pub fn of(process: &Process, addr: u64) -> Self {
        Self::ask(&[process.pid.to_string(), addr.to_string()])
    }

    pub fn on_cpu(process: &Process, addr: u64, cpu: usize) -> Self {
        Self::ask(&[process.pid.to_string(), addr.to_string(), cpu.to_string()])
    }

    fn ask(arguments: &[String]) -> Self {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/vm/guest/mapping");
        let output = Command::new(script).args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let found = String::from_utf8(output.stdout).unwrap();
        let field = |name| found.split_whitespace().find_map(|it| it.strip_prefix(name)).unwrap();
        let frame = |hex: &str| u64::from_str_radix(&hex[2..], 16).unwrap() / PAGE as u64;
        Self {
            size: field("size=").into(),
            frame: frame(field("physical=")),
            tables: field("tables=").split(',').map(frame).collect(),
        }
    }
}

/// By the zones of `/proc/zoneinfo`, which do not overlap in the lab.
pub fn node_of(frame: u64) -> usize {
    let zones = super::guest::read("/proc/zoneinfo");
    let holds = |zone: &&str| {
        let field = |key| zone.split_once(key)?.1.split_whitespace().next()?.parse::<u64>().ok();
        let span = field("start_pfn:").zip(field("spanned"));
        span.is_some_and(|(start, length)| (start..start + length).contains(&frame))
    };
    zones.split("Node ").find(holds).unwrap().split_once(',').unwrap().0.parse().unwrap()
}
