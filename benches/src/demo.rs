//! The same program without and with the daemon, for a newcomer.

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};

use crate::{
    daemon::Daemon,
    host::{self, Host},
    peer::Peer,
    process::{Memory, memory_of},
    programs::{Load, workload},
    round,
    size::{self, GIB, mebibytes},
    statistics::Spread,
    studies::work_until,
};

const PAIRS: u32 = 3;
const DEFAULT_SIZE: u64 = 2 * GIB;

#[derive(Args)]
pub struct Options {
    /// Memory for each of the two copies [default: 2GiB, or less on a small machine]
    #[arg(long, value_parser = size::parse)]
    size: Option<u64>,
    /// For how long each of the three pairs is timed
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..))]
    seconds: u32,
}

/// The copy on its own comes first.
struct Pair {
    rates: [f64; 2],
    memory: [Memory; 2],
    seconds_to_promote: f64,
}

pub fn run(options: &Options) -> Result<()> {
    let host = Host::inspect()?;
    host.require(true)?;
    Daemon::executable()?;
    let affordable = || host::affordable_size(2 * DEFAULT_SIZE).map(|both| both / 2);
    let load = Load { bytes: options.size.map_or_else(affordable, Ok)?, seconds: options.seconds };
    print_introduction(&host, load);
    let run = |number| Pair::run(load).inspect(|pair| pair.print(number));
    print_conclusion(&(1..=PAIRS).map(run).collect::<Result<Vec<_>>>()?)
}

impl Pair {
    fn run(load: Load) -> Result<Self> {
        let prepare = |peer| round::prepare(workload::random, load, peer);
        let mut copies = [prepare(Peer::Base)?, prepare(Peer::Hugepaged)?];
        let [alone, managed] = copies.each_ref().map(|copy| copy.process().pid());
        let collapsed_before = host::khugepaged_collapsed_bytes()?;
        let daemon = Daemon::attach(&[managed], "", &[])?;
        let is_huge = || Ok(memory_of(managed)?.huge >= load.bytes / 10 * 9);
        let seconds_to_promote = work_until(&mut *copies[1], "hugepaged had promoted it", is_huge)
            .with_context(|| format!("the daemon said:\n{}", daemon.process.log()))?;

        let series = round::take_turns(&mut copies, load.seconds)?;
        let memory = [memory_of(alone)?, memory_of(managed)?];
        daemon.stop()?;
        copies.iter_mut().try_for_each(|copy| copy.finish())?;
        // Under THP `always` khugepaged promotes too, and its work is not the daemon's.
        ensure!(
            memory[1].huge > host::khugepaged_collapsed_bytes()? - collapsed_before,
            "khugepaged may have made all of the program's huge pages. Try a larger --size"
        );
        Ok(Self { rates: [0, 1].map(|it| series[it].whole_rate()), memory, seconds_to_promote })
    }

    fn print(&self, number: u32) {
        let promoted = format!(", after {:.1} s", self.seconds_to_promote);
        for (copy, label, note) in [(0, "on its own", ""), (1, "with hugepaged", &promoted)] {
            let Memory { resident, huge, .. } = self.memory[copy];
            println!(
                "{number}  {label:<14} {:>7.1} M reads/s {:>8.0} MiB {:>8.0} MiB{note}",
                self.rates[copy] / 1e6,
                mebibytes(resident),
                mebibytes(huge),
            );
        }
    }
}

fn print_introduction(host: &Host, load: Load) {
    println!(
        "{}

An ordinary program reads {} MiB of memory at random, starting on 4 KiB pages.
One copy runs on its own, and one under `hugepaged --pid`. Once that is 90% huge, the two
take turns for {} s. Memory is as the kernel counts it.

{:<17} {:>17} {:>12} {:>12}",
        host.describe(),
        mebibytes(load.bytes),
        load.seconds,
        "pair",
        "speed",
        "RSS",
        "huge pages"
    );
}

fn print_conclusion(pairs: &[Pair]) -> Result<()> {
    let of = |figure: fn(&Pair) -> f64| Spread::of(pairs.iter().map(figure)).context("nothing ran");
    let speed = of(|it| it.rates[1] / it.rates[0])?;
    let rss = of(|it| it.memory[1].resident as f64 / it.memory[0].resident as f64)?;
    println!(
        "
With hugepaged it ran at {:.2}x the speed, in {:.2}x the memory. Promotion took {:.1} s.
Those are medians of {PAIRS} pairs, whose speed ratios span {:.2}x to {:.2}x.
Every run ended with its data intact.",
        speed.median,
        rss.median,
        of(|it| it.seconds_to_promote)?.median,
        speed.min,
        speed.max
    );
    Ok(())
}
