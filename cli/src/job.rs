//! Runs `promote`, `demote`, `reclaim` or `compact`, showing its progress.

use std::fmt::Debug;
use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use anyhow::bail;
use hugepaged_api::{Compact, Compaction, Method, Progress};
use hugepaged_types::Bytes;
use serde::de::DeserializeOwned;

use crate::client::Client;
use crate::output::Output;
use crate::render;

/// The time between progress lines that go to a file.
const LOG_INTERVAL: Duration = Duration::from_secs(1);

async fn follow<T: DeserializeOwned + Debug>(
    mut client: Client,
    method: Method,
    describe: impl Fn(&T) -> String,
) -> anyhow::Result<T> {
    let is_terminal = stderr().is_terminal();
    let mut logged_at = None::<Instant>;
    let show = |progress: T| {
        let line = describe(&progress);
        if is_terminal {
            eprint!("\r{line}\x1b[K");
        } else if logged_at.is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
            logged_at = Some(Instant::now());
            eprintln!("{line}");
        }
        Ok(())
    };
    let result = client.follow(method, show).await;
    if is_terminal {
        eprint!("\r\x1b[K");
    }
    result
}

pub async fn run(client: Client, method: Method, output: &Output) -> anyhow::Result<()> {
    let is_promotion = matches!(method, Method::Promote(_));
    let describe = |progress: &Progress| {
        let percent = progress.examined_bytes * 100 / progress.total_bytes.max(1);
        format!(
            "{percent:>3}% of {}: {}",
            Bytes(progress.total_bytes),
            totals(progress, is_promotion)
        )
    };
    let progress = follow(client, method, describe).await?;
    output.print(&progress, |progress| {
        let skipped = progress
            .skipped_bytes
            .iter()
            .map(|(reason, &bytes)| format!("skipped {}: {reason}\n", Bytes(bytes)));
        format!("{}\n{}", totals(progress, is_promotion), skipped.collect::<String>())
    })?;
    match progress.stopped {
        Some(why) => bail!("stopped early: {why}"),
        None => Ok(()),
    }
}

fn totals(progress: &Progress, is_promotion: bool) -> String {
    let [changed, added, freed] =
        [progress.changed_bytes, progress.added_rss_bytes, progress.freed_bytes].map(Bytes);
    match (is_promotion, progress.dry_run) {
        (true, false) => format!("promoted {changed}, adding {added} of RSS"),
        (true, true) => format!("would promote {changed}, adding {added} of RSS"),
        (false, false) => format!("split {changed}, freeing {freed}"),
        (false, true) if freed == Bytes::ZERO => format!("would split {changed}"),
        (false, true) => format!("would split {changed}, freeing an estimated {freed}"),
    }
}

pub async fn compact(client: Client, options: Compact, output: &Output) -> anyhow::Result<()> {
    let wanted = options.gigabytes;
    let count = |progress: &Compaction| {
        let of = wanted.map(|wanted| format!(" of {wanted}")).unwrap_or_default();
        format!("{}{of}", progress.made.len())
    };
    let describe = |progress: &Compaction| {
        let verb = if progress.dry_run { "would be" } else { "are" };
        let dropping = match Bytes(progress.dropped_cache_bytes) {
            Bytes::ZERO => String::new(),
            dropped => format!(" and dropping {dropped} of cache"),
        };
        let copied = Bytes(progress.copied_bytes);
        format!("{} gigabytes {verb} free, by copying {copied}{dropping}", count(progress))
    };
    let progress = follow(client, Method::Compact(options), describe).await?;
    output.print(&progress, |progress| {
        format!("{}\n{}", describe(progress), render::blockers(progress))
    })?;
    match progress.stopped {
        Some(why) => bail!("stopped early: {why}"),
        None if progress.made.len() < wanted.unwrap_or(1) as usize => {
            bail!("only {} gigabytes can be made free", count(&progress))
        }
        None => Ok(()),
    }
}
