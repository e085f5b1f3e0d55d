//! Hands what the engine is told to a thread that writes it, so that the loop never waits.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use hugepaged_policy::{Event, Time};
use hugepaged_recording::{Encoder, Ending, Entry, Header};
use hugepaged_types::{ProcessId, RegionSample, Reply};
use tokio::sync::oneshot::{self, Receiver};

use crate::event_loop::Daemon;
use crate::telemetry::action_log::unix_time;
use crate::worker::Worker;

/// Past this the recording ends, rather than have a gap or make the daemon grow.
const MAX_BACKLOG_BYTES: usize = 16 << 20;
/// An exit does not wait longer than this for the disk.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Recorder {
    entries: Sender<(Time, Entry)>,
    backlog: Arc<AtomicUsize>,
    /// Disconnects when the writer is done.
    done: Receiver<()>,
    pub is_from_start: bool,
}

fn weight(entry: &Entry) -> usize {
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
        conclude: impl FnOnce(io::Result<Ending>) + Send + 'static,
    ) -> Self {
        let ((entries, inbox), (is_writing, done)) = (mpsc::channel(), oneshot::channel());
        let backlog = Arc::new(AtomicUsize::new(0));
        let unwritten = Arc::clone(&backlog);
        let write = move || {
            let mut encoder = Encoder::new(output, max_bytes)?;
            for (time, entry) in inbox {
                encoder.push(time, &entry)?;
                unwritten.fetch_sub(weight(&entry), Ordering::Relaxed);
                if let Some(ending) = encoder.ending() {
                    return Ok(ending);
                }
            }
            encoder.finish(Ending::FellBehind)
        };
        writer.run(move || {
            conclude(write());
            drop(is_writing);
        });
        Self { entries, backlog, done, is_from_start }
    }

    /// Returns false once the recording has ended. It never ends between an event and its commands.
    fn note(&self, time: Time, entry: Entry) -> bool {
        let backlog = self.backlog.fetch_add(weight(&entry), Ordering::Relaxed);
        (backlog < MAX_BACKLOG_BYTES || entry.is_command())
            && self.entries.send((time, entry)).is_ok()
    }

    pub fn stop(self, time: Time, ending: Ending) -> Receiver<()> {
        self.note(time, Entry::Ended(ending));
        self.done
    }
}

impl Daemon {
    /// A recording that starts late is first told how things stand.
    pub fn add_recorder(&mut self, recorder: Recorder) {
        let mut entries = vec![Entry::Began(Header {
            release: env!("CARGO_PKG_VERSION").into(),
            started_at: unix_time().as_secs(),
            backend: self.backend.name().into(),
            sampler: self.backend.sampler().into(),
            dry_run: self.dry_run,
            is_from_start: recorder.is_from_start,
        })];
        if !recorder.is_from_start {
            let report = self.engine.report();
            entries.extend([
                self.config_entry(),
                Entry::Host(report.host()),
                Entry::Paused(report.pause()),
            ]);
            entries.extend(
                self.processes.entries.iter().map(|(&id, m)| Entry::Process(m.sighting(id))),
            );
        }
        let now = self.now();
        if entries.into_iter().all(|entry| recorder.note(now, entry)) {
            self.recorders.push(recorder);
        }
    }

    fn config_entry(&self) -> Entry {
        Entry::Configured(self.config.to_table().to_string())
    }

    pub fn record(&mut self, now: Time, entry: impl FnOnce(&Self) -> Option<Entry>) {
        if let Some(entry) = (!self.recorders.is_empty()).then(|| entry(self)).flatten() {
            self.recorders.retain(|recorder| recorder.note(now, entry.clone()));
        }
    }

    pub fn record_event(&mut self, now: Time, event: &Event) {
        self.record(now, |daemon| match event {
            Event::Configured { .. } => Some(daemon.config_entry()),
            Event::Process { id, .. } => {
                Some(Entry::Process(daemon.processes.entries.get(id)?.sighting(*id)))
            }
            other => Entry::of_event(other),
        });
    }

    pub fn record_renaming(&mut self, id: ProcessId) {
        self.record(self.now(), |daemon| {
            Some(Entry::Renamed(daemon.processes.entries.get(&id)?.sighting(id)))
        });
    }

    pub async fn finish_recordings(&mut self) {
        let now = self.now();
        for recorder in self.recorders.drain(..) {
            let _ =
                tokio::time::timeout(EXIT_TIMEOUT, recorder.stop(now, Ending::DaemonExited)).await;
        }
    }
}
