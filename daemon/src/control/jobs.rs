//! `promote`, `demote`, `reclaim` and `compact`: starts the engine's job, and relays its progress.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hugepaged_api::{Compact, Compaction, Error, Job, Progress};
use hugepaged_policy::{
    CompactionProgress, CompactionRequest, Event, JobKind, JobProgress, JobRequest, Mode, Notice,
    Pause,
};
use hugepaged_types::{Bytes, Node, ObjectKind, ProcessId};
use serde::Serialize;

use super::call::{Caller, Responder};
use super::trial::Trial;
use crate::context::Context;
use crate::mailbox::Mailbox;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

pub(super) const IS_IGNORED: &str = "the config says to ignore it";
pub(super) const CANNOT_CHANGE_PAGES: &str =
    "the daemon is not able to change pages; see hugepagectl status";

struct RunningJob {
    processes: Vec<ProcessId>,
    dry_run: bool,
    responder: Responder,
    progress_sent_at: Instant,
}

/// One job or one trial runs at a time.
pub struct Jobs {
    running: Option<RunningJob>,
    pub trial: Option<Trial>,
    /// Told when the running job has lost its client, so that the job is cancelled.
    abandoned: Mailbox<()>,
}

impl Jobs {
    pub fn new(abandoned: Mailbox<()>) -> Self {
        Self { running: None, trial: None, abandoned }
    }

    /// The processes of the running job or trial.
    pub fn processes(&self) -> Vec<ProcessId> {
        let of_job = self.running.iter().flat_map(|job| job.processes.iter().copied());
        of_job.chain(self.trial.iter().flat_map(Trial::processes)).collect()
    }

    /// Takes on the job that `event` starts in the engine.
    pub fn start(&mut self, event: &Event, responder: Responder) {
        let (processes, dry_run) = match event {
            Event::StartJob(job) => (job.processes.clone(), job.dry_run),
            Event::StartCompaction(compaction) => (Vec::new(), compaction.dry_run),
            _ => unreachable!("only these events start a job"),
        };
        let progress_sent_at = Instant::now();
        self.running = Some(RunningJob { processes, dry_run, responder, progress_sent_at });
    }

    pub fn admit(
        &self,
        cx: &Context,
        caller: Caller,
        kind: JobKind,
        job: &Job,
    ) -> Result<Event, Error> {
        let dry_run = cx.dry_run || job.dry_run == Some(true);
        let found = caller.find(&cx.processes, &job.subject)?.into_iter();
        let mut processes: Vec<_> =
            found.filter(|(_, entry)| entry.mode() != Mode::Ignore).map(|(id, _)| id).collect();
        let needs_kernel = !dry_run || kind == JobKind::SplitUnderused;
        let message = if processes.is_empty() {
            IS_IGNORED
        } else if let Some(reason) = self.blocked_reason(cx) {
            reason
        } else if needs_kernel && !cx.backend.features.can_promote {
            CANNOT_CHANGE_PAGES
        } else if kind == JobKind::SplitUnderused && !cx.backend.features.splitting_frees {
            "this kernel splits huge pages without freeing their zero pages; that takes Linux 6.12"
        } else {
            processes.extend(objects_for(cx, kind, &processes));
            let max = job.max_bytes.map_or(Bytes::UNLIMITED, Bytes);
            return Ok(Event::StartJob(JobRequest { kind, processes, max, dry_run }));
        };
        Err(Error::Failed { message: message.into() })
    }

    pub fn blocked_reason(&self, cx: &Context) -> Option<&'static str> {
        if self.running.is_some() {
            Some("another promote, demote, reclaim or compact is still running")
        } else if self.trial.is_some() {
            Some("a trial is running, or is still putting its service back")
        } else {
            (cx.engine.report().pause() != Pause::No).then_some("the daemon is paused")
        }
    }

    pub fn admit_compaction(&self, cx: &Context, compact: &Compact) -> Result<Event, Error> {
        let dry_run = cx.dry_run || compact.dry_run == Some(true);
        let needs_shim =
            "this needs the patched kernel's physical layer; --dry-run shows what it would do";
        let is_able = dry_run || cx.backend.can_compact();
        if let Some(message) = self.blocked_reason(cx).or((!is_able).then_some(needs_shim)) {
            return Err(Error::Failed { message: message.into() });
        }
        Ok(Event::StartCompaction(CompactionRequest {
            gigabytes: compact.gigabytes,
            node: compact.node.map(Node),
            drop_cache: compact.drop_cache == Some(true),
            dry_run,
        }))
    }

    /// Passes a job's progress on to its client. Returns true if the job has ended.
    pub fn relay(&mut self, notice: &Notice) -> bool {
        match notice {
            Notice::Job(it) => self.send(it.end.is_some(), |dry_run| job_reply(it, dry_run)),
            Notice::Compaction(it) => {
                self.send(it.end.is_some(), |dry_run| compaction_reply(it, dry_run))
            }
            _ => false,
        }
    }

    fn send<T: Serialize>(&mut self, is_last: bool, reply: impl FnOnce(bool) -> T) -> bool {
        if is_last && let Some(job) = self.running.take() {
            job.responder.reply(reply(job.dry_run));
            return true;
        }
        if let Some(job) = &mut self.running
            && job.progress_sent_at.elapsed() >= PROGRESS_INTERVAL
        {
            job.progress_sent_at = Instant::now();
            if !job.responder.send_progress(reply(job.dry_run)) {
                self.abandoned.send(());
            }
        }
        false
    }
}

/// The objects that a job on these processes includes. They are in order.
fn objects_for(cx: &Context, job: JobKind, processes: &[ProcessId]) -> Vec<ProcessId> {
    let report = cx.engine.report();
    let is_included = |&id: &ProcessId| match report.process(id).and_then(|it| it.object) {
        // A job does not ask what is hot, and only the hot parts of a file may be promoted.
        Some(ObjectKind::File) => job == JobKind::Demote,
        Some(ObjectKind::SharedMemory) => job != JobKind::SplitUnderused,
        None => false,
    };
    // A job passes over the modes of the processes that it names, and of no others.
    let consents = |id: &ProcessId| {
        let settings = cx.processes.get(*id).map(|entry| &entry.rule_match.settings);
        processes.binary_search(id).is_ok()
            || settings.is_some_and(|it| it.mode == Mode::Manage && !it.left_alone)
    };
    let objects = cx.objects.mapped_by_any(processes).into_iter();
    objects
        .filter(|(_, it)| it.mappers.keys().all(consents))
        .map(|(id, _)| id)
        .filter(is_included)
        .collect()
}

fn job_reply(progress: &JobProgress, dry_run: bool) -> Progress {
    Progress {
        dry_run,
        examined_bytes: progress.examined.0,
        total_bytes: progress.total.0,
        changed_bytes: progress.changed.0,
        added_rss_bytes: progress.added.0,
        freed_bytes: progress.freed.0,
        skipped_bytes: progress.skipped.iter().map(|(&why, it)| (why.into(), it.0)).collect(),
        stopped: progress.end.and_then(Result::err).map(Into::into),
    }
}

fn compaction_reply(progress: &CompactionProgress, dry_run: bool) -> Compaction {
    let mut blocked = BTreeMap::<String, Vec<u32>>::new();
    for (id, blocker) in &progress.blocked {
        blocked.entry(blocker.name().into()).or_default().push(id.0);
    }
    Compaction {
        dry_run,
        made: progress.made.iter().map(|id| id.0).collect(),
        copied_bytes: progress.copied.0,
        dropped_cache_bytes: progress.dropped.0,
        blocked,
        stopped: progress.end.and_then(Result::err).map(Into::into),
    }
}
