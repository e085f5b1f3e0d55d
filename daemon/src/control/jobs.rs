//! `promote`, `demote`, `reclaim` and `compact`: starts the engine's job, and relays its progress.

use std::time::{Duration, Instant};

use hugepaged_api::{Compact, Compaction, Error, Job, Progress};
use hugepaged_policy::{
    CompactionProgress, CompactionRequest, Event, JobKind, JobProgress, JobRequest, Mode, Pause,
};
use hugepaged_types::{Bytes, Node, ProcessId};
use serde::Serialize;

use super::{Caller, Responder};
use crate::event_loop::{Daemon, Message};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

pub struct RunningJob {
    pub processes: Vec<ProcessId>,
    dry_run: bool,
    responder: Responder,
    told_at: Instant,
}

impl RunningJob {
    fn new(processes: Vec<ProcessId>, dry_run: bool, responder: Responder) -> Self {
        Self { processes, dry_run, responder, told_at: Instant::now() }
    }
}

impl Daemon {
    pub(super) fn start_job(
        &mut self,
        caller: Caller,
        kind: JobKind,
        job: &Job,
        responder: Responder,
    ) {
        let dry_run = self.dry_run || job.dry_run == Some(true);
        let processes = match self.admit_job(caller, kind, job, dry_run) {
            Ok(processes) => processes,
            Err(error) => return responder.respond(Err::<(), _>(error)),
        };
        self.job = Some(RunningJob::new(processes.clone(), dry_run, responder));
        self.focus_watchers();
        self.step(Event::StartJob(JobRequest {
            kind,
            processes,
            max: job.max_bytes.map_or(Bytes::UNLIMITED, Bytes),
            dry_run,
        }));
    }

    fn admit_job(
        &self,
        caller: Caller,
        kind: JobKind,
        job: &Job,
        dry_run: bool,
    ) -> Result<Vec<ProcessId>, Error> {
        let members = self.find(caller, &job.subject)?.into_iter();
        let processes: Vec<_> =
            members.filter(|(_, entry)| entry.mode() != Mode::Ignore).map(|(id, _)| id).collect();
        let needs_kernel = !dry_run || kind == JobKind::SplitUnderused;
        let message = if processes.is_empty() {
            "the config says to ignore it"
        } else if let Some(obstacle) = self.obstacle_to_jobs() {
            obstacle
        } else if needs_kernel && !self.backend.can_promote() {
            "the daemon is not able to change pages; see hugepagectl status"
        } else if kind == JobKind::SplitUnderused && !self.backend.splitting_frees() {
            "this kernel splits huge pages without freeing their zero pages; that takes Linux 6.12"
        } else {
            return Ok(processes);
        };
        Err(Error::Failed { message: message.into() })
    }

    fn obstacle_to_jobs(&self) -> Option<&'static str> {
        if self.job.is_some() {
            Some("another promote, demote, reclaim or compact is still running")
        } else {
            (self.engine.report().pause() != Pause::No).then_some("the daemon is paused")
        }
    }

    pub(super) fn start_compaction(&mut self, compact: &Compact, responder: Responder) {
        let dry_run = self.dry_run || compact.dry_run == Some(true);
        let needs_shim = "this needs the patched kernel; --dry-run shows what it would do";
        let is_able = dry_run || self.backend.can_reserve();
        if let Some(message) = self.obstacle_to_jobs().or((!is_able).then_some(needs_shim)) {
            return responder.fail(message);
        }
        self.job = Some(RunningJob::new(Vec::new(), dry_run, responder));
        self.step(Event::StartCompaction(CompactionRequest {
            gigabytes: compact.gigabytes,
            node: compact.node.map(Node),
            drop_cache: compact.drop_cache == Some(true),
            dry_run,
        }));
    }

    pub fn relay_progress(&mut self, progress: &JobProgress) {
        self.relay(progress.end.is_some(), |dry_run| Progress {
            dry_run,
            examined_bytes: progress.examined.0,
            total_bytes: progress.total.0,
            changed_bytes: progress.changed.0,
            added_rss_bytes: progress.added.0,
            freed_bytes: progress.freed.0,
            skipped_bytes: progress
                .skipped
                .iter()
                .map(|(reason, bytes)| ((*reason).into(), bytes.0))
                .collect(),
            stopped: progress.end.and_then(Result::err).map(Into::into),
        });
    }

    pub fn relay_compaction(&mut self, progress: &CompactionProgress) {
        self.relay(progress.end.is_some(), |dry_run| {
            let mut reply = Compaction {
                dry_run,
                made: progress.made.iter().map(|id| id.0).collect(),
                copied_bytes: progress.copied.0,
                dropped_cache_bytes: progress.dropped.0,
                stopped: progress.end.and_then(Result::err).map(Into::into),
                ..Compaction::default()
            };
            for (id, blocker) in &progress.blocked {
                reply.blocked.entry(blocker.name().into()).or_default().push(id.0);
            }
            reply
        });
    }

    /// Has the job cancelled if it has lost its client.
    fn relay<T: Serialize>(&mut self, is_last: bool, reply: impl FnOnce(bool) -> T) {
        if let Some(job) = self.job.take_if(|_| is_last) {
            job.responder.respond(Ok(reply(job.dry_run)));
            self.focus_watchers();
        } else if let Some(job) = &mut self.job
            && job.told_at.elapsed() >= PROGRESS_INTERVAL
        {
            job.told_at = Instant::now();
            if !job.responder.keep_informed(reply(job.dry_run)) {
                let _ = self.mailbox.send(Message::JobAbandoned);
            }
        }
    }
}
