//! Hands the engine's events and commands to a writer thread, so that the loop never waits.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use hugepaged_policy::{Command, Event, Time};
use hugepaged_recording::{Encoder, Ending, Entry, Header};
use hugepaged_types::{Named, ProcessId, RegionSample, Reply};
use tokio::sync::oneshot::{self, Receiver};

use super::action_log::unix_time;
use crate::context::Context;
use crate::worker::Worker;

/// Past this backlog the recording ends, rather than have a gap or make the daemon grow.
const MAX_BACKLOG_BYTES: usize = 16 << 20;
/// An exit does not wait longer than this for the disk.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Recorder {
    entries: Sender<(Time, Entry)>,
    backlog: Arc<AtomicUsize>,
    /// Disconnects when the writer is done.
    done: Receiver<()>,
    /// True for `--record`, and false for a client of the control socket.
    is_from_start: bool,
}

fn backlog_bytes(entry: &Entry) -> usize {
    let samples = match entry {
        Entry::Replied(_, Reply::Scanned(scan)) => scan.regions.len(),
        Entry::Replied(_, Reply::Read(samples)) => samples.len(),
        _ => 0,
    };
    2 * size_of::<Entry>() + samples * size_of::<RegionSample>()
}

impl Recorder {
    pub fn start(
        writer: Worker,
        output: impl Write + Send + 'static,
        max_bytes: u64,
        is_from_start: bool,
        on_end: impl FnOnce(io::Result<Ending>) + Send + 'static,
    ) -> Self {
        let (entries, inbox) = mpsc::channel();
        let (is_writing, done) = oneshot::channel();
        let backlog = Arc::new(AtomicUsize::new(0));
        let unwritten = Arc::clone(&backlog);
        let write = move || {
            let mut encoder = Encoder::new(output, max_bytes)?;
            for (time, entry) in inbox {
                encoder.push(time, &entry)?;
                unwritten.fetch_sub(backlog_bytes(&entry), Ordering::Relaxed);
                if let Some(ending) = encoder.ending() {
                    return Ok(ending);
                }
            }
            encoder.finish(Ending::FellBehind)
        };
        writer.run(move || {
            on_end(write());
            drop(is_writing);
        });
        Self { entries, backlog, done, is_from_start }
    }

    /// Returns false once the recording has ended. It never ends between an event and its commands.
    fn push(&self, time: Time, entry: Entry) -> bool {
        let backlog = self.backlog.fetch_add(backlog_bytes(&entry), Ordering::Relaxed);
        (backlog < MAX_BACKLOG_BYTES || entry.is_command())
            && self.entries.send((time, entry)).is_ok()
    }

    pub fn stop(self, time: Time, ending: Ending) -> Receiver<()> {
        self.push(time, Entry::Ended(ending));
        self.done
    }
}

#[derive(Default)]
pub struct Recorders(Vec<Recorder>);

impl Recorders {
    /// A recording that starts late begins with the current config, host, pause and processes.
    pub fn add(&mut self, cx: &Context, recorder: Recorder) {
        let mut entries = vec![Entry::Began(Header {
            release: env!("CARGO_PKG_VERSION").into(),
            started_at: unix_time().as_secs(),
            backend: cx.backend.name().into(),
            sampler: cx.backend.sampler().name().into(),
            dry_run: cx.dry_run,
            is_from_start: recorder.is_from_start,
        })];
        if !recorder.is_from_start {
            let report = cx.engine.report();
            entries.extend([
                config_entry(cx),
                Entry::Host(report.host()),
                Entry::Paused(report.pause()),
            ]);
            let ids =
                cx.processes.iter().map(|(id, _)| id).chain(cx.objects.iter().map(|(id, _)| id));
            entries.extend(ids.filter_map(|id| cx.recorded(id)).map(Entry::Process));
        }
        let now = cx.now();
        if entries.into_iter().all(|entry| recorder.push(now, entry)) {
            self.0.push(recorder);
        }
    }

    pub fn has_client(&self) -> bool {
        self.0.iter().any(|recorder| !recorder.is_from_start)
    }

    pub fn take_client(&mut self) -> Option<Recorder> {
        let index = self.0.iter().position(|recorder| !recorder.is_from_start)?;
        Some(self.0.remove(index))
    }

    /// Builds the entry only if something is recording.
    fn record(&mut self, now: Time, entry: impl FnOnce() -> Option<Entry>) {
        if !self.0.is_empty()
            && let Some(entry) = entry()
        {
            self.0.retain(|recorder| recorder.push(now, entry.clone()));
        }
    }

    pub fn record_event(&mut self, cx: &Context, now: Time, event: &Event) {
        self.record(now, || match event {
            Event::Configured { .. } => Some(config_entry(cx)),
            Event::Process { id, .. } => cx.recorded(*id).map(Entry::Process),
            other => Entry::of_event(other),
        });
    }

    pub fn record_command(&mut self, now: Time, command: &Command) {
        self.record(now, || Entry::of_command(command));
    }

    pub fn record_renaming(&mut self, cx: &Context, id: ProcessId) {
        self.record(cx.now(), || cx.recorded(id).map(Entry::Renamed));
    }

    pub async fn finish(&mut self, now: Time) {
        for recorder in self.0.drain(..) {
            let _ =
                tokio::time::timeout(EXIT_TIMEOUT, recorder.stop(now, Ending::DaemonExited)).await;
        }
    }
}

fn config_entry(cx: &Context) -> Entry {
    Entry::Configured(cx.config.to_table().to_string())
}
