//! Runs the engine's requests on tokio's blocking threads, and reports the replies.

use std::sync::{Arc, OnceLock};

use hugepaged_kernel::{Backend, Cancel, Identity, Object, ObjectKey, ObjectMapping, Target, exit};
use hugepaged_types::{
    Failure, FrameReply, FrameRequest, ProcessId, ReplicaRequest, Reply, Request,
};
use tokio::task::spawn_blocking;

use crate::cpu_meter::ActionClock;
use crate::mailbox::Mailbox;

/// What the executor keeps for one process.
pub struct Handle {
    identity: Identity,
    /// Opened by the first request, off the event loop. An ignored process is never opened.
    target: Arc<OnceLock<Target>>,
    /// Set while a request is in flight.
    cancel: Option<Cancel>,
}

impl Handle {
    pub fn new(identity: Identity) -> Self {
        Self { identity, target: Arc::default(), cancel: None }
    }

    pub fn cancel(&self) {
        if let Some(cancel) = &self.cancel {
            cancel.cancel();
        }
    }

    pub fn on_reply(&mut self) {
        self.cancel = None;
    }
}

/// What the executor keeps for one object.
pub struct ObjectHandle {
    object: Arc<Object>,
    /// Of the latest request.
    cancel: Cancel,
}

impl ObjectHandle {
    pub fn new(key: ObjectKey) -> Self {
        Self { object: Arc::new(Object::new(key)), cancel: Cancel::default() }
    }

    pub fn cancel(&self) {
        self.cancel.cancel();
    }
}

pub struct Answer {
    pub id: ProcessId,
    pub reply: Reply,
    /// After a scan of a process, the objects that it maps.
    pub mappings: Option<Vec<ObjectMapping>>,
}

pub struct Executor {
    pub backend: Arc<Backend>,
    pub action_clock: ActionClock,
    pub replies: Mailbox<Answer>,
    pub frame_replies: Mailbox<FrameReply>,
}

impl Executor {
    fn spawn(&self, is_monitoring: bool, work: impl FnOnce() + Send + 'static) {
        let clock = self.action_clock.clone();
        spawn_blocking(move || if is_monitoring { work() } else { clock.count(work) });
    }

    pub fn submit(&self, id: ProcessId, handle: &mut Handle, request: Request) {
        let cancel = handle.cancel.insert(Cancel::default()).clone();
        let (identity, target) = (handle.identity, Arc::clone(&handle.target));
        let (backend, replies) = (Arc::clone(&self.backend), self.replies.clone());
        self.spawn(request.is_monitoring(), move || {
            let opened = match target.get() {
                Some(opened) => Ok(opened),
                None => Target::open(identity).map(|opened| target.get_or_init(|| opened)),
            };
            let mapped_before = target.get().map_or(0, Target::object_count);
            let mut reply = match opened {
                Ok(target) => backend.execute(target, &request, &cancel),
                Err(error) => Reply::Failed(error.into()),
            };
            let mappings =
                target.get().filter(|_| matches!(reply, Reply::Scanned(_))).map(Target::objects);
            // An exiting process can show its RSS and no VMAs.
            let has_shrunk = mappings.as_ref().is_some_and(|now| now.len() < mapped_before);
            if (has_shrunk || matches!(reply, Reply::Failed(_))) && exit::is_exiting(id.pid) {
                reply = Reply::Failed(Failure::Gone);
            }
            replies.send(Answer { id, reply, mappings });
        });
    }

    pub fn submit_on_object<'a>(
        &self,
        id: ProcessId,
        handle: &mut ObjectHandle,
        mappers: impl Iterator<Item = &'a Handle>,
        request: Request,
    ) {
        handle.cancel = Cancel::default();
        let (object, cancel) = (Arc::clone(&handle.object), handle.cancel.clone());
        let mappers: Vec<_> = mappers.map(|mapper| Arc::clone(&mapper.target)).collect();
        let (backend, replies) = (Arc::clone(&self.backend), self.replies.clone());
        self.spawn(request.is_monitoring(), move || {
            let targets: Vec<_> = mappers.iter().filter_map(|target| target.get()).collect();
            let reply = backend.execute_on_object(&object, &targets, &request, &cancel);
            replies.send(Answer { id, reply, mappings: None });
        });
    }

    pub fn submit_frames(&self, request: FrameRequest) {
        let (backend, replies) = (Arc::clone(&self.backend), self.frame_replies.clone());
        self.spawn(false, move || _ = replies.send(backend.execute_on_frames(&request)));
    }

    /// Drops a process's THP override and its page-table replicas.
    pub fn release(&self, handle: Handle) {
        if !self.backend.features.can_override_thp {
            return;
        }
        let backend = Arc::clone(&self.backend);
        self.spawn(false, move || {
            let Some(target) = handle.target.get() else { return };
            let execute = |request| backend.execute(target, &request, &Cancel::default());
            execute(Request::OverrideThp(Default::default()));
            if backend.features.can_replicate {
                execute(Request::Replicate(ReplicaRequest::Stop));
            }
        });
    }
}
