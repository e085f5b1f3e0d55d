//! One call on the control socket: who made it, what that caller may see, and where the reply goes.

use hugepaged_api::{Error, Method, Subject, Text};
use hugepaged_config::is_unit_or_pod;
use hugepaged_types::ProcessId;
use nix::unistd::Uid;
use serde::Serialize;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

use crate::process_table::{Entry, Lineage, ProcessTable};

#[derive(Clone, Copy)]
pub struct Caller {
    pub(super) uid: u32,
}

impl Caller {
    /// Root, or whoever runs a daemon without root, which can change no process.
    pub fn is_privileged(self) -> bool {
        self.uid == 0 || self.uid == Uid::effective().as_raw()
    }

    pub fn may_see(self, owner: u32) -> bool {
        self.is_privileged() || self.uid == owner
    }

    pub fn visible(self, processes: &ProcessTable) -> impl Iterator<Item = (ProcessId, &Entry)> {
        processes.iter().filter(move |(_, entry)| self.may_see(entry.description.owner))
    }

    /// Another user's process gives the same error as one that does not exist.
    pub fn find<'a>(
        self,
        processes: &'a ProcessTable,
        subject: &Subject,
    ) -> Result<Vec<(ProcessId, &'a Entry)>, Error> {
        let visible = self.visible(processes);
        let (found, wanted): (Vec<_>, _) = match subject {
            Subject { pid: None, unit: None, tree: Some(root) } => {
                let lineage = Lineage::of(self.visible(processes));
                let in_tree = visible.filter(|(id, _)| lineage.descends_from(id.pid, *root));
                (in_tree.collect(), format!("process {root}"))
            }
            Subject { pid: Some(pid), unit: None, tree: None } => {
                (visible.filter(|(id, _)| id.pid == *pid).collect(), format!("process {pid}"))
            }
            Subject { pid: None, unit: Some(unit), tree: None } => {
                let in_unit = visible.filter(|(_, entry)| {
                    is_unit_or_pod(unit, entry.info().unit(), entry.info().pod().as_deref())
                });
                (in_unit.collect(), format!("process in unit {}", Text::from(unit.as_str())))
            }
            _ => {
                return Err(Error::Failed {
                    message: "name one of a pid, a tree and a unit".into(),
                });
            }
        };
        if found.is_empty() {
            let whose = if self.is_privileged() { "" } else { ", another user's" };
            let message = format!(
                "this daemon knows no {wanted}: it may be gone, out of scope{whose} or smaller than 2 MiB"
            );
            return Err(Error::NoSuchProcess { message });
        }
        Ok(found)
    }
}

pub(super) enum Response {
    Progress(Value),
    Last(Result<Value, Error>),
    /// The server drops this once all earlier responses are sent, or the client has left.
    Receipt(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Responder {
    pub(super) responses: mpsc::UnboundedSender<Response>,
}

fn to_json(reply: impl Serialize) -> Result<Value, Error> {
    serde_json::to_value(reply).map_err(|error| Error::Failed { message: error.to_string() })
}

impl Responder {
    pub fn respond(self, result: Result<impl Serialize, Error>) {
        // The client may have left.
        let _ = self.responses.send(Response::Last(result.and_then(to_json)));
    }

    pub fn reply(self, reply: impl Serialize) {
        self.respond(Ok(reply));
    }

    pub fn refuse(self, error: Error) {
        self.respond(Err::<(), _>(error));
    }

    pub fn fail(self, message: &str) {
        self.refuse(Error::Failed { message: message.into() });
    }

    /// Blocks until the earlier responses are sent, so the event loop must not call this.
    pub(super) fn await_delivery(&self) {
        let (receipt, delivered) = oneshot::channel();
        let _ = self.responses.send(Response::Receipt(receipt));
        let _ = delivered.blocking_recv();
    }

    /// Returns false if the client has left.
    pub(super) fn send_progress(&self, progress: impl Serialize) -> bool {
        to_json(progress)
            .is_ok_and(|progress| self.responses.send(Response::Progress(progress)).is_ok())
    }
}

pub struct Call {
    pub caller: Caller,
    pub method: Method,
    pub responder: Responder,
}
