//! Every policy at once, under stress, while an operator misbehaves. `./dev soak` runs this.

mod failures;
mod frames;
mod load;

use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{env, fmt, fs, thread};

use hugepaged_tests::harness::lab;
use hugepaged_tests::harness::{Daemon, Launch, Subject, eventually, smaps_rollup};
use hugepaged_types::Bytes;
use nix::sys::signal::Signal;

use crate::load::Load;

/// With replicas for some of the load.
const AGGRESSIVE: &str = concat!(
    include_str!("../../aggressive.toml"),
    "[[rule]]\ncomm = 'stress-ng*'\nnuma = 'wide'\n"
);
/// What the patched kernel's layers count.
const LAYER_COUNTERS: [&str; 4] =
    ["thp_reserve_alloc", "thp_pud_attach", "thp_pud_detach", "table_replica_fault"];
/// What the allocator and the log of actions may take on, in the last third of the run.
const DAEMON_GROWTH: Bytes = Bytes::mib(4);
/// Per-CPU caches and the like, which no counter shows.
const UNCOUNTED: Bytes = Bytes::mib(2);

fn setting<T: FromStr>(name: &str) -> Option<T> {
    env::var(format!("HUGEPAGED_SOAK_{name}")).ok()?.parse().ok()
}

#[derive(Clone, Copy)]
struct Size {
    memory: Bytes,
    files: usize,
    threads: usize,
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} files and {} threads", self.memory, self.files, self.threads)
    }
}

struct Operator {
    daemon: Daemon,
    state: tempfile::TempDir,
    random: fastrand::Rng,
    fails_allocations: bool,
    turns: u32,
    kills: u32,
    settled: Option<Size>,
}

impl Operator {
    fn start(seed: u64, fails_allocations: bool) -> Self {
        let state = tempfile::tempdir().unwrap();
        let (daemon, random) = (Self::launch(&state), fastrand::Rng::with_seed(seed));
        Self { daemon, state, random, fails_allocations, turns: 0, kills: 0, settled: None }
    }

    fn launch(state: &tempfile::TempDir) -> Daemon {
        Launch::service().config(AGGRESSIVE).flag("--state-dir").flag(state.path()).start()
    }

    /// The daemon is alive, and no allocation of its fails until the next meddling.
    fn spare(&mut self) {
        failures::aim_at(self.daemon.pid(), false);
        assert!(eventually(|| self.answers()));
    }

    fn kill_and_restart(&mut self) {
        self.daemon.signal(Signal::SIGKILL);
        self.daemon.exit_status();
        self.kills += 1;
        self.restart();
    }

    fn restart(&mut self) {
        self.check_log();
        self.settled = None;
        self.daemon = Self::launch(&self.state);
    }

    fn check_log(&self) {
        let log = self.daemon.log();
        let excused = if self.fails_allocations { failures::refused_threads(&log) } else { 0 };
        assert_eq!(log.matches("panicked").count(), excused);
    }

    /// Only a refused thread may end the daemon, which is then restarted, as by systemd.
    fn answers(&mut self) -> bool {
        if self.daemon.has_exited() {
            assert!(failures::refused_threads(&self.daemon.log()) > 0, "the daemon died");
            eprintln!("soak: the daemon was refused a thread, and ended");
            self.restart();
        }
        self.daemon.ctl("status").status.success()
    }

    fn config(&mut self) -> String {
        let mut any = |choices: &[&'static str]| *self.random.choice(choices).unwrap();
        let promotion = format!(
            "[promotion]\npolicy = '{}'\nfault = '{}'\nmax_huge = '{}'\n",
            any(&["auto", "auto", "coverage", "mmu-overhead", "sequential", "off"]),
            any(&["auto", "auto", "4KiB", "2MiB", "1GiB"]),
            any(&["unlimited", "unlimited", "unlimited", "64MiB"]),
        );
        let bloat = any(&[
            "[bloat]\n",
            "[bloat]\n",
            "[bloat]\nhigh_watermark = '2%'\nlow_watermark = '1%'\n",
        ]);
        let mistake = if self.random.u8(..8) == 0 { "[no such" } else { "" };
        AGGRESSIVE.replace("[promotion]\n", &promotion).replace("[bloat]\n", bloat) + mistake
    }

    /// Refusals are allowed.
    fn meddle(&mut self, pid: i32, may_kill: bool) {
        self.turns += 1;
        let command = match self.random.u8(..12) {
            0 | 1 if may_kill => {
                self.kill_and_restart();
                "status".into()
            }
            2 => "pause --for 2s".into(),
            3 => "resume".into(),
            4 => format!("demote --pid {pid} --max 16M"),
            5 => format!("promote --pid {pid} --max 16M"),
            6 => format!("reclaim --pid {pid} --max 16M"),
            _ => {
                let config = self.config();
                self.daemon.write_config(&config);
                "reload".into()
            }
        };
        failures::aim_at(self.daemon.pid(), self.fails_allocations);
        self.daemon.ctl(&command);
        assert!(eventually(|| self.answers()), "after {command}");
    }

    /// The random configs may never unmap a 1 GiB page, or leave it time to come back.
    fn remake_gigantic_page(&mut self, giant: &Subject) {
        let without = AGGRESSIVE.replace("[gigantic]\nenabled = true", "");
        for (config, expected) in [(&*without, Bytes::ZERO), (AGGRESSIVE, Bytes::GIGABYTE)] {
            self.spare();
            self.daemon.reload(config);
            let is_done = eventually(|| {
                failures::aim_at(self.daemon.pid(), self.fails_allocations);
                self.answers() && giant.gigantic() == expected
            });
            self.spare();
            assert!(is_done, "{}", load::why_not_gigantic(giant, &self.daemon));
        }
    }

    fn size(&mut self) -> Size {
        self.spare();
        let pid = self.daemon.pid();
        let count = |folder| fs::read_dir(format!("/proc/{pid}/{folder}")).unwrap().count();
        let memory = smaps_rollup(pid, "Anonymous") + smaps_rollup(pid, "Swap");
        Size { memory, files: count("fd"), threads: count("task") }
    }

    /// Against this daemon's size at the first call.
    fn check_growth(&mut self) {
        let now = self.size();
        let first = *self.settled.get_or_insert(now);
        let has_grown = now.memory > first.memory + DAEMON_GROWTH || now.files > first.files + 8;
        assert!(!has_grown, "the daemon went from {first} to {now}");
    }
}

fn soak(length: Duration, seed: u64) {
    let fails_allocations = setting::<u8>("FAIL_ALLOCATIONS").is_some();
    let _failures = fails_allocations.then(failures::inject);
    let mut operator = Operator::start(seed, fails_allocations);
    let mut load = Load::start(length, seed, &operator.daemon);

    // Even the shortest run sees a promotion, a split and swapping.
    assert!(eventually(|| smaps_rollup(load.pid(), "AnonHugePages") > Bytes::ZERO));
    operator.daemon.ctl(&format!("demote --pid {} --max 4M", load.pid()));
    load::squeeze(true);
    if let Some(giant) = load.giant() {
        operator.remake_gigantic_page(giant);
    }

    let (started, mut minutes) = (Instant::now(), 0);
    while started.elapsed() < length {
        // The last daemon lives through the second half, and is watched once it has warmed up.
        operator.meddle(load.pid(), started.elapsed() < length / 2);
        load.churn();
        thread::sleep(Duration::from_millis(operator.random.u64(..3000)));
        if started.elapsed() > length * 2 / 3 {
            operator.check_growth();
        }
        if started.elapsed().as_secs() / 60 > minutes {
            minutes += 1;
            let Operator { turns, kills, .. } = operator;
            let counts =
                LAYER_COUNTERS.map(|counter| format!("{counter} {}", lab::vmstat(counter)));
            eprintln!(
                "soak: minute {minutes}: {turns} turns, {kills} kills, {}; the daemon has {}",
                counts.join(", "),
                operator.size()
            );
        }
    }
    load.finish();
    operator.check_growth();
    let logged = operator.daemon.json("log")["actions"].as_array().unwrap().len();
    eprintln!("soak: its log of actions has {logged} entries");
    operator.check_log();
}

#[test]
#[ignore = "needs the VM lab: ./dev soak"]
fn no_byte_changes_and_nothing_leaks() {
    lab::require();
    let length = Duration::from_secs(setting("SECONDS").unwrap_or(60));
    let before = frames::unaccounted();
    soak(length, setting("SEED").unwrap_or(1));

    let effects =
        ["thp_collapse_alloc", "thp_split_page", "pgmigrate_success", "pswpout", "pswpin"];
    let effects = effects.map(|counter| (counter, lab::vmstat(counter)));
    eprintln!("soak: {effects:?}");
    assert!(effects.iter().all(|&(_, count)| count > 0), "the soak exercised too little");
    if fs::read_to_string("/sys/module/mmshim/parameters/replicate_all").unwrap() == "Y\n" {
        let faults = lab::vmstat("table_replica_fault");
        eprintln!("soak: replicas caused {faults} faults");
        assert!(faults > 0, "the soak exercised too little");
    }
    assert_eq!(lab::vmstat("oom_kill"), 0);
    // Some of it is freed after a grace period.
    let readings = (0..5).map(|_| {
        thread::sleep(Duration::from_secs(1));
        frames::unaccounted()
    });
    let after = readings.min().unwrap();
    eprintln!("soak: unaccounted memory went from {before} to {after}");
    assert!(after <= before + UNCOUNTED);
}
