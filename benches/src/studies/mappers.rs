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
    work_until(&mut *program, "the segment is huge", || {
        Ok(huge()? >= before + load.bytes / 100 * 99)
    })?;
    round::take_turns(slice::from_mut(&mut program), SETTLING_SECONDS)?;

    let before = daemon.cpu_time()?;
    let seconds = round::take_turns(slice::from_mut(&mut program), load.seconds)?[0].seconds();
    let used = daemon.cpu_time()? - before;
    daemon.stop()?;
    program.finish()?;
    Ok(100.0 * used.as_secs_f64() / seconds)
}
