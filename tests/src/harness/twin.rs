//! Programs on real allocators that go through the same phases, to be run with and without the daemon.
//!
//! Each keeps records of 64 KiB, made of small objects, and keeps reading them. It takes one phase a
//! line, and answers with the PID of the child that it has forked, or 0.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::OnceLock;
use std::{env, fs};

use hugepaged_types::Bytes;

use super::{held, program, smaps_rollup};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Grow,
    /// Replaces records at random.
    Churn,
    /// Forks a child that only waits, as for a snapshot, and writes to one record in four.
    Fork,
    /// Ends that child.
    Reap,
    /// Frees seven records in eight, and has the allocator give memory back.
    Shrink,
    /// Grows to half as much again as before, in large objects.
    Regrow,
}

impl Phase {
    pub const ALL: [Self; 6] =
        [Self::Grow, Self::Churn, Self::Fork, Self::Reap, Self::Shrink, Self::Regrow];

    /// Whether most of the heap is full, hot and private after it.
    pub fn is_dense(self) -> bool {
        matches!(self, Self::Grow | Self::Churn | Self::Regrow)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocator {
    Glibc,
    Jemalloc,
    /// It purges with `MADV_FREE`.
    LazyJemalloc,
    Tcmalloc,
    Mimalloc,
    Go,
    /// It uncommits what its heap does not need.
    Jvm,
    /// The same on ZGC, whose heap is a memfd.
    Zgc,
}

/// One whose name starts so.
fn library(name: &str) -> Option<PathBuf> {
    let folders = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib"];
    let files = folders.into_iter().flat_map(fs::read_dir).flatten().flatten();
    files
        .map(|file| file.path())
        .find(|path| path.file_name().unwrap().to_string_lossy().starts_with(name))
}

/// The Go and Java programs. `./dev` builds them beforehand, since a lab guest is too slow for that.
fn built() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        env::var_os("HUGEPAGED_TWINS").map(PathBuf::from).unwrap_or_else(|| {
            let folder = env::temp_dir().join(format!("hugepaged-twins-{}", std::process::id()));
            let script = concat!(env!("CARGO_MANIFEST_DIR"), "/twins/build");
            assert!(Command::new(script).arg(&folder).status().unwrap().success());
            folder
        })
    })
}

/// What this machine lacks for them.
pub fn missing() -> Option<String> {
    let mut libraries = Allocator::ALL.into_iter().filter_map(Allocator::library_name);
    let absent = libraries.find(|name| library(name).is_none());
    let compilers: &[&str] =
        if env::var_os("HUGEPAGED_TWINS").is_some() { &[] } else { &["go", "javac"] };
    absent
        .map(|name| format!("the library {name}; run ./dev test"))
        .or_else(|| super::missing(compilers))
}

/// Removes what this run has built.
pub fn clean_up() {
    if env::var_os("HUGEPAGED_TWINS").is_none() {
        let _ = fs::remove_dir_all(built());
    }
}

impl Allocator {
    pub const ALL: [Self; 8] = [
        Self::Glibc,
        Self::Jemalloc,
        Self::LazyJemalloc,
        Self::Tcmalloc,
        Self::Mimalloc,
        Self::Go,
        Self::Jvm,
        Self::Zgc,
    ];

    fn library_name(self) -> Option<&'static str> {
        match self {
            Self::Jemalloc | Self::LazyJemalloc => Some("libjemalloc.so.2"),
            Self::Tcmalloc => Some("libtcmalloc_minimal.so.4"),
            Self::Mimalloc => Some("libmimalloc.so."),
            Self::Glibc | Self::Go | Self::Jvm | Self::Zgc => None,
        }
    }

    /// The variables are arguments of `env`, so that a wrapper passes them on and is spared them.
    pub fn command(self, size: Bytes) -> Command {
        let mut command = Command::new("env");
        let preloaded = self.library_name().map(|name| library(name).unwrap());
        command.args(preloaded.map(|path| format!("LD_PRELOAD={}", path.display())));
        match self {
            Self::Jemalloc => command.arg("MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0"),
            Self::LazyJemalloc => command.arg("MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:-1"),
            // Its delay would make what it holds a matter of timing. Version 2.1 renamed the option.
            Self::Mimalloc => command.args(["MIMALLOC_DECOMMIT_DELAY=0", "MIMALLOC_PURGE_DELAY=0"]),
            Self::Go => command.args(["GOGC=25", "GODEBUG=gcstoptheworld=2"]),
            _ => &mut command,
        };
        match self {
            Self::Go => command.arg(built().join("heap")),
            Self::Jvm => command
                .args([
                    "java",
                    "-XX:+UseG1GC",
                    "-XX:ParallelGCThreads=1",
                    "-XX:TieredStopAtLevel=1",
                ])
                .args(["-XX:MinHeapFreeRatio=5", "-XX:MaxHeapFreeRatio=10", "-XX:-UsePerfData"])
                // Concurrent marking and growth by pause times move its peak by 13% from run to run.
                .args(["-XX:-G1UseAdaptiveIHOP", "-XX:InitiatingHeapOccupancyPercent=100"])
                .args(["-XX:+UnlockExperimentalVMOptions", "-XX:G1ExpandByPercentOfAvailable=0"])
                .args(["-Xms16m", "-Xmn8m", &format!("-Xmx{}", size.0 * 3)])
                .args(["-Djdk.lang.Process.launchMechanism=FORK", "-cp"])
                .arg(built())
                .arg("Heap"),
            Self::Zgc => command
                .args(["java", "-XX:+UseZGC", "-XX:ZUncommitDelay=1", "-XX:TieredStopAtLevel=1"])
                // Otherwise the timing of its collections decides how much it holds.
                .args(["-XX:ConcGCThreads=1", "-XX:-ZProactive", "-XX:ZFragmentationLimit=1"])
                .args(["-XX:-UsePerfData", "-Xms16m", &format!("-Xmx{}", size.0 * 4)])
                .args(["-Djdk.lang.Process.launchMechanism=FORK", "-cp"])
                .arg(built())
                .arg("Heap"),
            _ => command.arg(program("twin-malloc")),
        };
        command.arg((size.0 >> 16).to_string());
        command
    }
}

pub struct Twin {
    process: Child,
    answers: BufReader<ChildStdout>,
    forked: Option<i32>,
}

impl Twin {
    /// `None` if it dies before it is ready.
    pub fn start(mut command: Command) -> Option<Self> {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap());
        let mut twin = Self { process, answers, forked: None };
        twin.finish_phase().then_some(twin)
    }

    /// Returns false if it has died.
    pub fn go_through(&mut self, phase: Phase) -> bool {
        let line = format!("{phase:?}\n").to_lowercase();
        self.process.stdin.as_ref().unwrap().write_all(line.as_bytes()).is_ok()
            && self.finish_phase()
    }

    fn finish_phase(&mut self) -> bool {
        let mut line = String::new();
        let answer = self.answers.read_line(&mut line).ok().and_then(|_| line.trim().parse().ok());
        self.forked = answer.filter(|&pid| pid != 0);
        answer.is_some()
    }

    pub fn pid(&self) -> i32 {
        self.process.id().cast_signed()
    }

    pub fn held(&self) -> Bytes {
        held(self.pid(), self.forked.as_slice())
    }

    pub fn huge(&self) -> Bytes {
        smaps_rollup(self.pid(), "AnonHugePages") + smaps_rollup(self.pid(), "ShmemPmdMapped")
    }
}

impl Drop for Twin {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
