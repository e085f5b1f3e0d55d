//! hugepaged: gives huge pages to the memory that earns them.

#![forbid(unsafe_code)]

mod accounts;
mod action_log;
mod args;
mod aside;
mod control;
mod daemon;
mod digest;
mod discovery;
mod guests;
mod health;
mod launcher;
mod logging;
mod matcher;
mod metrics;
mod monitor;
mod pause_file;
mod recorder;
mod reporting;
mod roster;
mod signals;
mod startup;
mod stderr;
mod summary;
mod systemd;

use std::io::Write;
use std::process;

use clap::Parser;

use crate::args::Args;

fn main() {
    let args = Args::parse();
    let status = startup::run(&args).map(|()| 0).unwrap_or_else(|error| {
        let _ = writeln!(
            std::io::stderr(),
            "hugepaged: {}",
            hugepaged_api::Text::from(format!("{error:#}"))
        );
        launcher::status_of_failure(&error, !args.command.is_empty())
    });
    // Returning would wait for workers, which may hang in the kernel.
    process::exit(status);
}
