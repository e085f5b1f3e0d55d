//! What the daemon costs among very many idle processes, and how soon it serves one that wakes.

use std::{thread, time::Duration};

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit};

use super::work_until;
use crate::{
    daemon::Daemon,
    process::memory_of,
    programs::{Load, compiled},
    size::MIB,
    statistics::Spread,
    target::{Bound, judge},
};

const LOAD: Load = Load { bytes: 64 * MIB, seconds: 60 };
const SETTLING_TIME: Duration = Duration::from_secs(60);

pub fn run(rounds: u16) -> Result<()> {
    // The daemon keeps two descriptors for each process, and a few hundred for itself.
    let room = getrlimit(Resource::RLIMIT_NOFILE)?.1.saturating_sub(300) / 2;
    for count in [1_000, 10_000] {
        if room < count.into() {
            println!("The limit on open files lets the daemon scan only about {room} of {count}.");
        }
        let all: Vec<_> = (0..rounds).map(|_| measure(count)).collect::<Result<_>>()?;
        let of = |place: usize| Spread::of(all.iter().map(|figures| figures[place]));
        of(0).inspect(|it| println!("CPU seconds to meet {count} processes: {it:.1}"));
        judge(&format!("% of a core with {count} idle processes"), Bound::AtMost(1.0), of(1));
        judge("seconds until one that wakes has huge pages", Bound::AtMost(10.0), of(2));
    }
    Ok(())
}

fn measure(count: u16) -> Result<[f64; 3]> {
    let mut program = compiled::crowd(count, LOAD)?;
    let (pid, rest) = (program.pid(), Duration::from_secs(LOAD.seconds.into()));
    let daemon = Daemon::attach(&[pid], "", &[])?;
    thread::sleep(SETTLING_TIME);
    let to_settle = daemon.cpu_time()?;
    thread::sleep(rest);
    let share = (daemon.cpu_time()? - to_settle).div_duration_f64(rest);
    let is_huge = || Ok(memory_of(pid)?.huge >= LOAD.bytes / 10 * 9);
    let to_wake = work_until(&mut *program, "the process that woke has huge pages", is_huge)?;
    daemon.stop()?;
    program.finish()?;
    Ok([to_settle.as_secs_f64(), 100.0 * share, to_wake])
}
