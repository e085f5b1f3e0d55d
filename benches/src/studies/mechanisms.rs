//! The papers' timed results that need the patched kernel: a managed copy against two that are not.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::work_until;
use crate::{
    daemon::Daemon,
    host,
    peer::Peer,
    programs::{Load, Program, workload},
    report::{cell, new_table},
    round,
    size::GIB,
    statistics::Spread,
};

const NODES: &str = "/sys/devices/system/node";
const HOST_PORT: &str = "/dev/virtio-ports/org.hugepaged.0";

struct Mechanism {
    name: &'static str,
    paper: &'static str,
    /// What every copy starts on.
    pages: Peer,
    config: &'static str,
    /// Every copy fills its memory on one node, and works on another.
    moves: bool,
    /// A path that must exist, and what its absence means.
    needs: Option<(&'static str, &'static str)>,
    /// A figure of `explain` that shows the mechanism at work, and what it must reach.
    proof: (&'static str, f64),
}

const MECHANISMS: [Mechanism; 5] = [
    Mechanism {
        name: "1 GiB pages against 2 MiB",
        paper: "Trident: 1.18",
        pages: Peer::AllHuge,
        config: "gigantic.enabled = true",
        moves: false,
        needs: None,
        proof: ("/gigantic_bytes", GIB as f64),
    },
    Mechanism {
        name: "coalescing",
        paper: "Ranger: over 0.98",
        pages: Peer::AllHuge,
        config: "coalesce.enabled = true",
        moves: false,
        needs: None,
        proof: ("/contiguity/percent_in_longest_128", 90.0),
    },
    Mechanism {
        name: "migrated page tables",
        paper: "vMitosis, in a guest: 1.8-3.1",
        pages: Peer::Base,
        config: "promotion.policy = 'off'",
        moves: true,
        needs: None,
        proof: ("/page_tables/percent_local", 95.0),
    },
    Mechanism {
        name: "replicated page tables",
        paper: "vMitosis, in a guest: 1.06-1.6",
        pages: Peer::Base,
        config: "promotion.policy = 'off'\npage_tables.replicate = true\npage_tables.migrate = false\n\
                 [[rule]]\nname = 'all'\nmode = 'manage'\nnuma = 'wide'",
        moves: true,
        needs: None,
        proof: ("/replicas/count", 1.0),
    },
    Mechanism {
        name: "page tables on the host's huge pages",
        paper: "HugeGPT: 1.10",
        pages: Peer::Base,
        config: "promotion.policy = 'off'\npage_tables.pool = true\n\
                 hypervisor.port = '/dev/virtio-ports/org.hugepaged.0'",
        moves: false,
        needs: Some((HOST_PORT, "a guest whose host runs hugepaged")),
        proof: ("/page_tables/percent_pooled", 95.0),
    },
];

struct Outcome {
    /// The managed copy's and the control's, against the third copy's.
    speeds: [f64; 2],
    /// The share of cycles in page walks, unmanaged and managed, where a PMU counts them.
    walks: [Option<f64>; 2],
}

pub fn run(rounds: u16) -> Result<()> {
    // All three copies must fit one of two nodes. A mapping of two gigabytes holds an aligned one.
    let gigabytes = (host::affordable_size(24 * GIB)? / GIB / 4).max(2);
    let load = Load { bytes: gigabytes * GIB, seconds: 18 };
    let mut table =
        new_table(["mechanism", "speed", "control", "% in walks, before", "after", "paper"]);
    for mechanism in &MECHANISMS {
        if let Some(lack) = mechanism.lack() {
            println!("Skipped {}: it needs {lack}.", mechanism.name);
            continue;
        }
        let outcomes = (0..rounds).map(|round| mechanism.time(load, round.into()));
        let outcomes: Vec<_> = outcomes.collect::<Result<_>>().context(mechanism.name)?;
        let speed = |who: usize| cell(Spread::of(outcomes.iter().map(|it| it.speeds[who])), 2);
        let walks =
            |who: usize| cell(Spread::of(outcomes.iter().filter_map(|it| it.walks[who])), 1);
        let (name, paper) = (mechanism.name.into(), mechanism.paper.into());
        table.add_row([name, speed(0), speed(1), walks(0), walks(1), paper]);
    }
    println!("{table}");
    Ok(())
}

impl Mechanism {
    fn lack(&self) -> Option<&'static str> {
        let second_node =
            self.moves.then_some(("/sys/devices/system/node/node1", "two NUMA nodes"));
        let mut needs = [Some(("/dev/mmshim", "the patched kernel")), second_node, self.needs];
        needs.iter_mut().flatten().find(|(path, _)| !Path::new(path).exists()).map(|it| it.1)
    }

    fn prepare(&self, load: Load) -> Result<Box<dyn Program>> {
        if self.moves {
            run_on_node(std::process::id().cast_signed(), 0)?;
        }
        let program = round::prepare(workload::random, load, self.pages)?;
        if self.moves {
            run_on_node(program.pid(), 1)?;
            succeed(Command::new("migratepages").args([&program.pid().to_string(), "0", "1"]))?;
        }
        Ok(program)
    }

    fn time(&self, load: Load, round: usize) -> Result<Outcome> {
        let mut copies = (0..3).map(|_| self.prepare(load)).collect::<Result<Vec<_>>>()?;
        // So that the managed copy does not always get the first pick of memory.
        copies.rotate_left(round % 3);
        let (managed, baseline) = (copies[0].pid(), copies[2].pid());
        let daemon = Daemon::attach(&[managed], self.config, &[])?;
        let (pointer, wanted) = self.proof;
        work_until(&mut *copies[0], &format!("{pointer} is {wanted}"), || {
            Ok(field(&daemon, managed, pointer).as_f64() >= Some(wanted))
        })?;
        let series = round::take_turns(&mut copies, load.seconds)?;
        let speeds = [0, 1].map(|who| series[who].whole_rate() / series[2].whole_rate());

        let after = walk_cycles(&daemon, managed);
        let observer = Daemon::attach(&[baseline], "", &["--dry-run"])?;
        work_until(&mut *copies[2], "the baseline's overhead is known", || {
            Ok(after.is_none() || walk_cycles(&observer, baseline).is_some())
        })?;
        let walks = [walk_cycles(&observer, baseline), after];
        copies.iter_mut().try_for_each(|copy| copy.finish())?;
        Ok(Outcome { speeds, walks })
    }
}

/// Null until the daemon has started and found it.
fn field(daemon: &Daemon, pid: i32, pointer: &str) -> Value {
    let explanation = daemon.explain(pid).unwrap_or_default();
    explanation["processes"][0].pointer(pointer).cloned().unwrap_or_default()
}

fn walk_cycles(daemon: &Daemon, pid: i32) -> Option<f64> {
    let overhead = field(daemon, pid, "/overhead");
    overhead["percent"].as_f64().filter(|_| overhead["source"] == "measured cycles")
}

fn run_on_node(pid: i32, node: u8) -> Result<()> {
    let cpus = fs::read_to_string(format!("{NODES}/node{node}/cpulist"))?;
    succeed(Command::new("taskset").args(["--pid", "--cpu-list", cpus.trim(), &pid.to_string()]))
}

fn succeed(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("running {command:?}"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
