//! What the daemon costs at rest when very many processes map one segment.

use std::slice;

use anyhow::Result;
use procfs::{Current, Meminfo};

use super::work_until;
use crate::{
    daemon::Daemon,
    host,
    programs::{Load, compiled},
    round,
    size::{GIB, mebibytes},
    statistics::Spread,
    target::{Bound, judge},
};

const MAPPERS: u16 = 500;
/// Scans slow down by doubling, and a young process is described more often.
const SETTLING_SECONDS: u32 = 40;

pub fn run(rounds: u16) -> Result<()> {
    let load = Load { bytes: host::affordable_size(4 * GIB)?, seconds: 40 };
    let all: Vec<_> = (0..rounds).map(|_| measure(load)).collect::<Result<_>>()?;
    let quantity = format!("% of a core with {MAPPERS} mappers of {} MiB", mebibytes(load.bytes));
    judge(&quantity, Bound::AtMost(1.0), Spread::of(all));
    Ok(())
}

fn measure(load: Load) -> Result<f64> {
    let huge = || Ok::<_, anyhow::Error>(Meminfo::current()?.shmem_hugepages.unwrap_or(0));
    let (before, mut program) = (huge()?, compiled::mappers(MAPPERS, load)?);
    let daemon = Daemon::attach(&[program.pid()], "", &[])?;
    // A collapse looks for each page in each mapper, so the whole takes minutes.
    let mut seconds = 0.0;
    for percent in (9..100).step_by(10) {
        let is_done = || Ok(huge()? >= before + load.bytes / 100 * percent);
        seconds += work_until(&mut *program, "more of the segment is huge", is_done)?;
    }
    println!("99% huge after {seconds:.0} s, for {:.0?} of CPU", daemon.cpu_time()?);
    round::take_turns(slice::from_mut(&mut program), SETTLING_SECONDS)?;

    let before = daemon.cpu_time()?;
    let seconds = round::take_turns(slice::from_mut(&mut program), load.seconds)?[0].seconds();
    let used = daemon.cpu_time()? - before;
    daemon.stop()?;
    program.finish()?;
    Ok(100.0 * used.as_secs_f64() / seconds)
}
