//! The worst stall of a program that keeps mapping memory, alone and under the daemon.

use std::time::Duration;

use anyhow::{Context, Result};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

use super::has_huge;
use crate::{
    collapse::CollapseLoop,
    daemon::Daemon,
    host,
    peer::Peer,
    programs::{Load, Program, Start, workload},
    report::{cell, new_table},
    round,
    size::{GIB, HUGE_PAGE, mebibytes},
    statistics::Spread,
    target::{Bound, judge},
};

const TURNS: usize = 40;
const MOST_TURNS: usize = 900;

/// In milliseconds.
struct Stalls {
    alone: f64,
    observed: f64,
    promoted: f64,
    /// Of the bare loop on a like program.
    median_collapse: f64,
    slowest_collapse: f64,
}

pub fn run(rounds: u16) -> Result<()> {
    let large = host::affordable_size(5 * GIB)?;
    for bytes in [(large / 10).next_multiple_of(HUGE_PAGE), large] {
        let all: Vec<_> =
            (0..rounds).map(|_| measure(Load { bytes, seconds: 0 })).collect::<Result<_>>()?;
        let of = |figure: fn(&Stalls) -> f64| Spread::of(all.iter().map(figure));
        let mut table = new_table([
            "MiB",
            "alone",
            "observed",
            "promoted",
            "a bare collapse",
            "the slowest one",
        ]);
        let figures = [
            of(|it| it.alone),
            of(|it| it.observed),
            of(|it| it.promoted),
            of(|it| it.median_collapse),
            of(|it| it.slowest_collapse),
        ];
        table.add_row(
            [mebibytes(bytes).to_string()].into_iter().chain(figures.map(|it| cell(it, 2))),
        );
        println!("{table}\n");
        judge("ms while observing", Bound::AtMost(2.0), of(|it| it.observed));
        judge("ms while promoting", Bound::AtMost(2.0), of(|it| it.promoted));
        println!();
    }
    Ok(())
}

fn slowest(
    program: &mut dyn Program,
    turns: usize,
    is_over: impl Fn() -> Result<bool>,
) -> Result<f64> {
    let mut microseconds = 0;
    for _ in 0..turns {
        microseconds = microseconds.max(program.turn()?);
        if is_over()? {
            break;
        }
    }
    Ok(microseconds as f64 / 1e3)
}

/// Keeps this thread, and what it starts, off one CPU. A time slice lost to the daemon is no stall
/// of a call, but would be timed as one.
struct ReservedCpu {
    only: CpuSet,
    all: CpuSet,
}

const THIS_THREAD: Pid = Pid::from_raw(0);

impl ReservedCpu {
    fn new() -> Result<Self> {
        let all = sched_getaffinity(THIS_THREAD)?;
        let cpu = (0..CpuSet::count()).find(|&cpu| all.is_set(cpu) == Ok(true)).unwrap_or(0);
        let (mut only, mut others) = (CpuSet::new(), all);
        only.set(cpu)?;
        others.unset(cpu)?;
        sched_setaffinity(THIS_THREAD, &others).context("this takes two CPUs")?;
        Ok(Self { only, all })
    }

    fn prepare(&self, load: Load, peer: Peer) -> Result<Box<dyn Program>> {
        let start: Start = |load, pages| workload::start("random --stalls", load, pages);
        let program = round::prepare(start, load, peer)?;
        sched_setaffinity(Pid::from_raw(program.process().pid()), &self.only)?;
        Ok(program)
    }
}

impl Drop for ReservedCpu {
    fn drop(&mut self) {
        let _ = sched_setaffinity(THIS_THREAD, &self.all);
    }
}

fn measure(load: Load) -> Result<Stalls> {
    let cpu = ReservedCpu::new()?;
    let mut program = cpu.prepare(load, Peer::Hugepaged)?;
    let pid = program.process().pid();
    let alone = slowest(&mut *program, TURNS, || Ok(false))?;
    // A dry run samples as much as the daemon ever does.
    let observer = Daemon::attach(&[pid], "", &["--dry-run"])?;
    let observed = slowest(&mut *program, TURNS, || Ok(false))?;
    observer.stop()?;
    let is_huge = has_huge(pid, load.bytes / 100 * 99)?;
    let promoter = Daemon::attach(&[pid], "", &[])?;
    let promoted = slowest(&mut *program, MOST_TURNS, is_huge)?;
    promoter.stop()?;
    drop(program);

    let mut program = cpu.prepare(load, Peer::Floor)?;
    let pid = program.process().pid();
    let (is_huge, floor) = (has_huge(pid, load.bytes / 100 * 99)?, CollapseLoop::start(pid));
    slowest(&mut *program, MOST_TURNS, is_huge)?;
    let collapses =
        Spread::of(floor.stop()?.iter().map(|time: &Duration| time.as_secs_f64() * 1e3));
    let (median_collapse, slowest_collapse) =
        collapses.map_or((f64::NAN, f64::NAN), |it| (it.median, it.max));
    Ok(Stalls { alone, observed, promoted, median_collapse, slowest_collapse })
}
