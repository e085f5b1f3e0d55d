//! An ordinary memory-bound program that knows nothing of the daemon.

mod memory;
mod pattern;

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::Parser;
use hugepaged_bench::{
    programs::{Pages, READY, TURN, TURN_DONE},
    size,
};
use memmap2::MmapMut;
use procfs::{FromRead, process::Schedstat};

use crate::{
    memory::Memory,
    pattern::{Pattern, Reader},
};

/// Fills memory, reads it while printing how much, and checks that it is intact
#[derive(Parser)]
#[command(name = "hugepaged-workload", version)]
struct Options {
    pattern: Pattern,
    /// Memory to work on
    #[arg(long, default_value = "1GiB", value_parser = size::parse)]
    size: u64,
    /// How long to read, once the memory is filled
    #[arg(long, default_value_t = 10)]
    seconds: u64,
    /// Instead, read for a tenth of a second for each byte of standard input
    #[arg(long)]
    turns: bool,
    /// The pages to start on
    #[arg(long, default_value = "base")]
    pages: Pages,
    /// Leave all other pages untouched
    #[arg(long, value_name = "N", default_value = "1")]
    one_page_in: NonZeroUsize,
    /// Read only these 2 MiB regions at random
    #[arg(long, value_name = "N", default_value = "1")]
    one_region_in: NonZeroUsize,
    /// Move on to their neighbours after so many turns
    #[arg(long, value_name = "TURNS")]
    shift_after: Option<u64>,
    /// Also map, touch and unmap memory, and print the slowest of those in microseconds
    #[arg(long)]
    stalls: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (one_page_in, one_region_in) = (options.one_page_in.get(), options.one_region_in.get());
    let memory = Memory::filled(options.size.try_into()?, options.pages, one_page_in)?;
    let mut reader = Reader::new(options.pattern, memory.words(), one_page_in, one_region_in)?;
    let schedstat = options.stalls.then(|| File::open("/proc/self/schedstat")).transpose()?;
    let mut stdout = io::stdout().lock();
    writeln!(stdout, "{READY}")?;

    let end = Instant::now() + Duration::from_secs(options.seconds);
    let goes_on = || match options.turns {
        true => io::stdin().read_exact(&mut [0]).is_ok(),
        false => Instant::now() < end,
    };
    for turn in (0..).take_while(|_| goes_on()) {
        if options.shift_after == Some(turn) {
            reader.shift();
        }
        let (started, mut reads, mut slowest) = (Instant::now(), 0, Duration::ZERO);
        while started.elapsed() < TURN {
            reads += reader.read_batch() as u128;
            if let Some(schedstat) = &schedstat {
                slowest = slowest.max(slowest_of_map_touch_and_unmap(schedstat)?);
            }
        }
        writeln!(
            stdout,
            "{TURN_DONE}{}",
            if options.stalls { slowest.as_micros() } else { reads }
        )?;
    }

    memory.verify()?;
    Ok(writeln!(stdout, "checksum ok")?)
}

/// A kernel thread that takes the CPU is not a stall of the call, so time in the run queue is left out.
fn slowest_of_map_touch_and_unmap(schedstat: &File) -> Result<Duration> {
    let queued_before = time_in_run_queue(schedstat)?;
    let start = Instant::now();
    let mut page = MmapMut::map_anon(4096)?;
    let mapped = Instant::now();
    std::hint::black_box(&mut page)[0] = 1;
    let touched = Instant::now();
    drop(page);
    let slowest = touched.elapsed().max(touched - mapped).max(mapped - start);
    Ok(slowest.saturating_sub(time_in_run_queue(schedstat)? - queued_before))
}

fn time_in_run_queue(mut schedstat: &File) -> Result<Duration> {
    schedstat.rewind()?;
    Ok(Duration::from_nanos(Schedstat::from_read(schedstat)?.run_delay))
}
