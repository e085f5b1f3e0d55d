//! `record`: writes the daemon's stream to a file.

use std::io::Write;
use std::{fs, future};

use anyhow::Context;
use base64::prelude::*;
use hugepaged_api::{Done, Method, Recorded, Text};
use hugepaged_types::Bytes;
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use crate::args::Record;
use crate::client::Client;
use crate::output::Output;

#[derive(Serialize)]
struct Summary {
    file: Text,
    bytes: u64,
    ending: String,
}

pub async fn run(
    connect: impl Fn() -> anyhow::Result<Client>,
    options: &Record,
    output: &Output,
) -> anyhow::Result<()> {
    let mut client = connect()?;
    let name = options.file.display();
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut file = hugepaged_recording::create_file(&options.file)
        .with_context(|| format!("cannot create {name}"))?;
    let mut bytes = 0;
    let write = |piece: Recorded| {
        if bytes == 0 && options.length.is_none() {
            eprintln!("Recording. Ctrl-C stops it.");
        }
        let piece = BASE64_STANDARD.decode(piece.base64)?;
        bytes += piece.len() as u64;
        file.write_all(&piece).with_context(|| format!("cannot write {name}"))
    };
    // The daemon ends the recording, so that the file gets its last block.
    let stop = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            () = tokio::time::sleep(options.length.unwrap_or_default()), if options.length.is_some() => {}
        }
        connect()?.call::<Done>(Method::StopRecording {}).await?;
        future::pending().await
    };
    let last = tokio::select! {
        last = client.follow(Method::Record { max_bytes: options.max_size }, write) => last,
        failed = stop => failed,
    };
    let last = match last {
        Err(error) if bytes == 0 => {
            let _ = fs::remove_file(&options.file);
            return Err(error);
        }
        last => last.with_context(|| format!("{name} ends early, and replays up to there"))?,
    };
    let summary =
        Summary { file: name.to_string().into(), bytes, ending: last.ending.unwrap_or_default() };
    output.print(&summary, |Summary { file, bytes, ending }| {
        format!("recorded {} in {file}: {ending}\n", Bytes(*bytes))
    })
}
