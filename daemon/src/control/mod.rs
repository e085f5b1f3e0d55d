//! The control socket, and what its methods do.

mod estimate;
mod jobs;
mod pause;
pub mod pause_file;
mod recording;
mod reload;
mod replicas;
mod server;
mod transport;
mod views;

use hugepaged_api::{Error, Method, Metrics};
use hugepaged_policy::JobKind;
use nix::unistd::Uid;
use serde::Serialize;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

pub use jobs::RunningJob;
pub use reload::Reloads;
pub use server::Listener;

use crate::event_loop::Daemon;

#[derive(Clone, Copy)]
pub struct Caller {
    uid: u32,
}

impl Caller {
    /// Root, or whoever runs a daemon without root, which can change no process.
    fn is_privileged(self) -> bool {
        self.uid == 0 || self.uid == Uid::effective().as_raw()
    }

    pub fn may_see(self, owner: u32) -> bool {
        self.is_privileged() || self.uid == owner
    }
}

enum Response {
    Progress(Value),
    Last(Result<Value, Error>),
    /// Dropped once all before it has been sent, or the client has left.
    Receipt(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Responder {
    responses: mpsc::UnboundedSender<Response>,
    wants_progress: bool,
}

fn to_json(reply: impl Serialize) -> Result<Value, Error> {
    serde_json::to_value(reply).map_err(|error| Error::Failed { message: error.to_string() })
}

impl Responder {
    fn respond(self, result: Result<impl Serialize, Error>) {
        // The client may have left.
        let _ = self.responses.send(Response::Last(result.and_then(to_json)));
    }

    fn fail(self, message: &str) {
        self.respond(Err::<(), _>(Error::Failed { message: message.into() }));
    }

    /// Blocks, so it is not for the loop.
    fn await_delivery(&self) {
        let (receipt, delivered) = oneshot::channel();
        let _ = self.responses.send(Response::Receipt(receipt));
        let _ = delivered.blocking_recv();
    }

    /// Returns false if the client has left.
    fn keep_informed(&self, progress: impl Serialize) -> bool {
        to_json(progress)
            .is_ok_and(|progress| self.responses.send(Response::Progress(progress)).is_ok())
    }
}

pub struct Call {
    caller: Caller,
    method: Method,
    responder: Responder,
}

impl Daemon {
    pub fn answer(&mut self, Call { caller, method, responder }: Call) {
        if !method.is_read_only() && !caller.is_privileged() {
            return responder
                .respond(Err::<(), _>(Error::Denied { message: "only root may do that".into() }));
        }
        match method {
            Method::GetStatus {} => responder.respond(Ok(self.status())),
            Method::ListProcesses {} => responder.respond(Ok(self.list_processes(caller))),
            Method::Explain { subject, regions } => {
                responder.respond(self.explain(caller, &subject, regions == Some(true)))
            }
            Method::Appraise {} => self.appraise(caller, responder),
            Method::GetLog(filter) => {
                responder.respond(Ok(self.action_log.select(caller, &filter)))
            }
            Method::GetMetrics {} => responder.respond(Ok(Metrics { text: self.render_metrics() })),
            Method::Record { max_bytes } => self.start_recording(max_bytes, responder),
            Method::StopRecording {} => self.stop_recording(responder),
            Method::GetPhysicalMemory {} => self.describe_physical_memory(responder),
            Method::Reload {} => self.begin_reload(Some(responder)),
            Method::Pause { seconds } => self.pause(seconds, responder),
            Method::Promote(job) => self.start_job(caller, JobKind::Promote, &job, responder),
            Method::Demote(job) => self.start_job(caller, JobKind::Demote, &job, responder),
            Method::Reclaim(job) => {
                self.start_job(caller, JobKind::SplitUnderused, &job, responder)
            }
            Method::Compact(compact) => self.start_compaction(&compact, responder),
            Method::Resume {} => self.resume(responder),
        }
    }
}
