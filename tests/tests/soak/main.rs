//! Every policy at once, under stress, while an operator misbehaves. `./dev soak` runs this.

mod failures;
mod frames;
mod load;

use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use hugepaged_tests::harness::lab;
use hugepaged_tests::harness::{Daemon, Launch, eventually, smaps_rollup};
use hugepaged_types::Bytes;
use nix::sys::signal::Signal;

use crate::load::Load;

const AGGRESSIVE: &str = include_str!("../../aggressive.toml");
/// What the allocator and the log of actions may take on, in the last third of the run.
const DAEMON_GROWTH: Bytes = Bytes::mib(4);
/// Per-CPU caches and the like, which no counter shows.
const UNCOUNTED: Bytes = Bytes::mib(2);

fn setting<T: FromStr>(name: &str) -> Option<T> {
    env::var(format!("HUGEPAGED_SOAK_{name}")).ok()?.parse().ok()
}

struct Operator {
    daemon: Daemon,
    state: tempfile::TempDir,
    random: fastrand::Rng,
    fails_allocations: bool,
}

impl Operator {
    fn start(seed: u64, fails_allocations: bool) -> Self {
        let state = tempfile::tempdir().unwrap();
        let (daemon, random) = (Self::launch(&state), fastrand::Rng::with_seed(seed));
        Self { daemon, state, random, fails_allocations }
    }

    fn launch(state: &tempfile::TempDir) -> Daemon {
        // A backtrace would open the host's files; see `failures::aim_at`.
        let launch = Launch::service().env("RUST_BACKTRACE", "0");
        launch.config(AGGRESSIVE).flag("--state-dir").flag(state.path()).start()
    }

    /// The daemon is alive, and no allocation of its fails until the next meddling.
    fn spare(&mut self) {
        failures::aim_at(self.daemon.pid(), false);
        assert!(eventually(|| self.answers()));
    }

    fn kill_and_restart(&mut self) {
        self.spare();
        self.daemon.signal(Signal::SIGKILL);
        self.daemon.exit_status();
        self.restart();
    }

    fn restart(&mut self) {
        self.check_log();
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

    /// Its anonymous memory, and its open files.
    fn size(&mut self) -> (Bytes, usize) {
        self.spare();
        let pid = self.daemon.pid();
        let memory = smaps_rollup(pid, "Anonymous") + smaps_rollup(pid, "Swap");
        (memory, fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count())
    }
}

fn soak(length: Duration, seed: u64) {
    let fails_allocations = setting::<u8>("FAIL_ALLOCATIONS").is_some();
    let _failures = fails_allocations.then(failures::inject);
    let mut load = Load::start(length, seed);
    let mut operator = Operator::start(seed, fails_allocations);

    // Even the shortest run sees a promotion, a split and swapping.
    assert!(eventually(|| smaps_rollup(load.pid(), "AnonHugePages") > Bytes::ZERO));
    operator.daemon.ctl(&format!("demote --pid {} --max 4M", load.pid()));
    load::squeeze(true);

    let (started, mut settled, mut minutes) = (Instant::now(), None, 0);
    while started.elapsed() < length {
        // The last daemon lives through the second half, and is watched once it has warmed up.
        operator.meddle(load.pid(), started.elapsed() < length / 2);
        load.churn();
        thread::sleep(Duration::from_millis(operator.random.u64(..3000)));
        if started.elapsed() > length * 2 / 3 {
            settled.get_or_insert_with(|| operator.size());
        }
        if started.elapsed().as_secs() / 60 > minutes {
            minutes += 1;
            eprintln!("soak: minute {minutes}: the daemon has {}", operator.size().0);
            if let Some(pid) = load.waiting_giant() {
                eprintln!("soak: no 1 GiB page yet");
                for command in [&format!("explain --pid {pid}"), "physical"] {
                    eprintln!("{}", String::from_utf8_lossy(&operator.daemon.ctl(command).stdout));
                }
            }
        }
    }
    load.finish();
    let (memory, files) = operator.size();
    let (memory_before, files_before) = settled.unwrap_or((memory, files));
    eprintln!(
        "soak: the daemon went from {memory_before} and {files_before} files to {memory} and {files}"
    );
    let logged = operator.daemon.json("log")["actions"].as_array().unwrap().len();
    eprintln!("soak: its log of actions has {logged} entries");
    assert!(memory <= memory_before + DAEMON_GROWTH && files <= files_before + 8);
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
