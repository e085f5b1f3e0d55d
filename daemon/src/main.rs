//! hugepaged: gives huge pages to the memory that earns them.

#![forbid(unsafe_code)]

mod args;
mod context;
mod control;
mod cpu_meter;
mod discovery;
mod event_loop;
mod executor;
mod guest_channel;
mod health;
mod launch;
mod mailbox;
mod monitor;
mod process_table;
mod startup;
mod telemetry;
mod unix_socket;
mod worker;

use std::io::Write;
use std::process;

use clap::Parser;

use crate::args::Args;
use crate::launch::launcher;

fn main() {
    let args = Args::parse();
    let status = startup::run(&args).map(|()| 0).unwrap_or_else(|error| {
        let message = hugepaged_api::Text::from(format!("{error:#}"));
        let _ = writeln!(std::io::stderr(), "hugepaged: {message}");
        launcher::status_of_failure(&error, !args.command.is_empty())
    });
    // Returning would wait for workers, which may hang in the kernel.
    process::exit(status);
}
