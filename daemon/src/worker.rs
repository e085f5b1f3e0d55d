//! A thread for tasks that may block. The thread is started early and kept, because a host that is
//! out of memory or of PIDs refuses new threads, and the daemon is needed most then.

use std::sync::mpsc::{self, Sender};
use std::{io, thread};

type Task = Box<dyn FnOnce() + Send>;

/// Once the worker is dropped, its thread ends after the last task.
pub struct Worker(Sender<Task>);

impl Worker {
    pub fn start() -> io::Result<Self> {
        let (tasks, inbox) = mpsc::channel::<Task>();
        thread::Builder::new().spawn(move || inbox.into_iter().for_each(|task| task()))?;
        Ok(Self(tasks))
    }

    /// Tasks run in order.
    pub fn run(&self, task: impl FnOnce() + Send + 'static) {
        let _ = self.0.send(Box::new(task));
    }
}
