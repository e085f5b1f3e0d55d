//! `replay`: compares a recording's decisions with those of a config, and says what is not known.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use hugepaged_api::Text;
use hugepaged_config::Source;
use hugepaged_policy::Action;
use hugepaged_recording::{Comparison, Guesses, MAX_FILE_BYTES, Tally};
use hugepaged_types::Bytes;
use serde::Serialize;

use crate::output::Output;
use crate::render::{Column, or_dash, size, table, utc};

#[derive(Serialize)]
struct Replay {
    /// In Unix seconds.
    started_at: u64,
    seconds: f64,
    release: Text,
    backend: Text,
    dry_run: bool,
    /// Either `ending` or `damage` is set.
    ending: Option<&'static str>,
    damage: Option<String>,
    /// Every request and decision came as recorded, and nothing was guessed.
    exact: bool,
    differences: u64,
    processes: Vec<Process>,
    cannot_know: Vec<String>,
}

#[derive(Serialize)]
struct Process {
    pid: i32,
    comm: Text,
    unit: Option<Text>,
    recorded: Decisions,
    replayed: Decisions,
    /// Actions on a region that only one of the two took.
    differences: u64,
}

#[derive(Serialize)]
struct Decisions {
    promoted_bytes: u64,
    split_bytes: u64,
    refusals: u64,
}

impl From<&Tally> for Decisions {
    fn from(tally: &Tally) -> Self {
        Self {
            promoted_bytes: tally.bytes(Action::Promote).0,
            split_bytes: tally.bytes(Action::Demote).0,
            refusals: tally.refused,
        }
    }
}

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let file = File::open(path)?;
    let refusal = "it is larger than the limit of 1 GiB";
    ensure!(file.metadata()?.len() <= MAX_FILE_BYTES, refusal);
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, refusal);
    Ok(bytes)
}

pub fn run(file: &Path, config: Option<&Path>, output: &Output) -> anyhow::Result<()> {
    let config = config.map(|config| Source::file(config).load()).transpose()?;
    let compare =
        || Ok::<_, anyhow::Error>(hugepaged_recording::replay(&read(file)?, config.as_ref())?);
    let replay = summarise(compare().with_context(|| format!("cannot replay {}", file.display()))?);
    if let Some(damage) = &replay.damage {
        eprintln!(
            "hugepagectl: warning: only the first {:.1} s are replayed: {damage}",
            replay.seconds
        );
    }
    output.print(&replay, render)
}

fn summarise(Comparison { header, length, end, processes, guesses }: Comparison) -> Replay {
    let processes = processes.iter().map(|(id, info, [recorded, replayed])| Process {
        pid: id.pid,
        comm: info.comm.as_str().into(),
        unit: info.workload().map(Into::into),
        recorded: recorded.into(),
        replayed: replayed.into(),
        differences: recorded.differences(replayed),
    });
    let processes: Vec<_> = processes.collect();
    Replay {
        started_at: header.started_at,
        seconds: length.as_secs_f64(),
        ending: end.as_ref().ok().map(|ending| ending.describe()),
        damage: end.err(),
        exact: guesses.is_none(),
        differences: processes.iter().map(|process| process.differences).sum(),
        processes,
        cannot_know: guesses
            .map(|guesses| caveats(&guesses, header.is_from_start))
            .unwrap_or_default(),
        release: header.release.into(),
        backend: header.backend.into(),
        dry_run: header.dry_run,
    }
}

fn caveats(guesses: &Guesses, is_from_start: bool) -> Vec<String> {
    let regions = [
        (&guesses.promotions, "Whether promoting {} would have worked. That was never tried, and is taken to."),
        (&guesses.contents, "What {} of huge pages hold. They were never searched, and are taken to have no zeroes of their own."),
        (&guesses.borrowed_heat, "How hot {} is. It was never sampled, and is taken to be like its neighbours."),
        (&guesses.unknown_heat, "How hot {} is. Nothing near it was sampled, so it is left alone."),
    ]
    .map(|(regions, text)| (!regions.is_empty()).then(|| text.replace("{}", &Bytes::regions(regions.len() as u64).to_string())));
    let processes = [
        (&guesses.unseen, "Anything about {} of the processes, which were ignored or out of reach."),
        (&guesses.unlimited, "The memory limits of {} of the processes. They were not managed, and are taken to have none."),
    ]
    .map(|(ids, text)| (!ids.is_empty()).then(|| text.replace("{}", &ids.len().to_string())));
    let general = [
        (true, "What other actions would have done to speed and to memory pressure. Both stay as recorded."),
        (!is_from_start, "What the daemon had learnt before the recording began. The replay starts with no history."),
        (guesses.lacks_shim, "What the patched kernel's own policies would have done. The replay has only 2 MiB promotion and splitting."),
    ]
    .map(|(applies, text)| applies.then(|| text.into()));
    regions.into_iter().chain(processes).chain(general).flatten().collect()
}

const COLUMNS: &[Column<'_, Process>] = &[
    (">PID", &|it| it.pid.to_string()),
    ("NAME", &|it| it.comm.to_string()),
    ("UNIT?", &|it| or_dash(it.unit.as_ref())),
    (">PROMOTED", &|it| size(it.recorded.promoted_bytes)),
    (">IN REPLAY", &|it| size(it.replayed.promoted_bytes)),
    (">SPLIT", &|it| size(it.recorded.split_bytes)),
    (">IN REPLAY", &|it| size(it.replayed.split_bytes)),
    (">DIFFERENCES", &|it| it.differences.to_string()),
];

fn render(replay: &Replay) -> String {
    let kind = if replay.dry_run { "a dry run of " } else { "" };
    let mut text = format!(
        "{:.1} s of {kind}hugepaged {} ({}) from {}, until {}.\n\n",
        replay.seconds,
        replay.release,
        replay.backend,
        utc(replay.started_at as f64),
        replay.ending.unwrap_or("the damage"),
    );
    if !replay.processes.is_empty() {
        text += &(table(&replay.processes, COLUMNS) + "\n");
    }
    text += &match replay.differences {
        0 if replay.exact => "The decisions are the same, step by step.\n".into(),
        0 => "The same regions are promoted and split, on a model of the processes.\n".into(),
        count => format!("{count} actions differ, on a model of the processes.\n"),
    };
    if !replay.cannot_know.is_empty() {
        text += "\nThe replay cannot know:\n";
        text.extend(replay.cannot_know.iter().map(|caveat| format!("- {caveat}\n")));
    }
    text
}
