//! Benchmarks of the daemon itself.

mod cost;
mod crowd;
mod forecast;
mod mappers;
mod mechanisms;
mod objects;
mod pair;
mod precision;
mod promotion;
mod recovery;
mod scale;
mod stalls;
mod trials;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::programs::Program;

const PATIENCE: Duration = Duration::from_secs(90);

pub struct Study {
    pub name: &'static str,
    pub description: &'static str,
    pub estimated_seconds_per_round: u32,
    pub run: fn(rounds: u16) -> Result<()>,
}

pub const STUDIES: [Study; 17] = [
    Study {
        name: "promotion",
        description: "seconds until 90% of a hot heap is huge",
        estimated_seconds_per_round: 30,
        run: promotion::run,
    },
    Study {
        name: "precision",
        description: "one region in eight is hot, and the budget is that size",
        estimated_seconds_per_round: 10,
        run: precision::run,
    },
    Study {
        name: "forecast",
        description: "a dry run's forecast against the CPU time that management saves",
        estimated_seconds_per_round: 750,
        run: forecast::run,
    },
    Study {
        name: "trials",
        description: "a live trial of each of six services",
        estimated_seconds_per_round: 100,
        run: trials::services,
    },
    Study {
        name: "false-claims",
        description: "40 trials of commands that have nothing to gain",
        estimated_seconds_per_round: 60,
        run: trials::false_claims,
    },
    Study {
        name: "stalls",
        description: "the slowest mmap, fault or munmap, in ms",
        estimated_seconds_per_round: 50,
        run: stalls::run,
    },
    Study {
        name: "cost",
        description: "the daemon at rest",
        estimated_seconds_per_round: 70,
        run: cost::run,
    },
    Study {
        name: "crowd",
        description: "the daemon at rest among idle processes, of which one then turns busy",
        estimated_seconds_per_round: 300,
        run: crowd::run,
    },
    Study {
        name: "pair",
        description: "a random walker and a streamer share a budget that fits one",
        estimated_seconds_per_round: 80,
        run: pair::run,
    },
    Study {
        name: "recovery",
        description: "seconds until huge pages that are 15/16 zeroes are within 10% of their data",
        estimated_seconds_per_round: 5,
        run: recovery::run,
    },
    Study {
        name: "scale",
        description: "the engine, for a minute on the simulated kernel",
        estimated_seconds_per_round: 100,
        run: scale::run,
    },
    Study {
        name: "postgres",
        description: "PostgreSQL under pgbench -S, with 64 clients and no hugetlb pool",
        estimated_seconds_per_round: 120,
        run: objects::postgres,
    },
    Study {
        name: "zgc",
        description: "a JVM on ZGC that updates a HashMap at random",
        estimated_seconds_per_round: 70,
        run: objects::zgc,
    },
    Study {
        name: "lmdb",
        description: "LMDB, gets of random keys",
        estimated_seconds_per_round: 70,
        run: objects::lmdb,
    },
    Study {
        name: "code",
        description: "calls at random into a large text",
        estimated_seconds_per_round: 50,
        run: objects::code,
    },
    Study {
        name: "mappers",
        description: "the daemon at rest, with 500 mappers of one segment",
        estimated_seconds_per_round: 300,
        run: mappers::run,
    },
    Study {
        name: "mechanisms",
        description: "random reads under each mechanism of the patched kernel",
        estimated_seconds_per_round: 200,
        run: mechanisms::run,
    },
];

/// Gives the program turns until the condition holds, and returns the seconds that took.
pub fn work_until(
    program: &mut dyn Program,
    what: &str,
    mut holds: impl FnMut() -> Result<bool>,
) -> Result<f64> {
    let started = Instant::now();
    while !holds()? {
        ensure!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        program.turn()?;
    }
    Ok(started.elapsed().as_secs_f64())
}

/// A condition that holds once the process has so much on huge pages.
fn has_huge(pid: i32, wanted: u64) -> Result<impl Fn() -> Result<bool>> {
    use procfs::{Current, Meminfo};
    let on_host = || Ok::<_, anyhow::Error>(Meminfo::current()?.anon_hugepages.unwrap_or(0));
    let before = on_host()?;
    // The process's own count takes its mmap lock, so it only confirms the host's.
    Ok(move || Ok(on_host()? >= before + wanted && crate::process::memory_of(pid)?.huge >= wanted))
}
