//! Connects a live trial to the engine.

use hugepaged_api::{Error, Subject};
use hugepaged_policy::Event;

use super::Daemon;
use crate::context::Context;
use crate::control::{Caller, Responder, Trial};

impl Daemon {
    pub(super) fn start_trial(&mut self, caller: Caller, subject: &Subject, listener: Responder) {
        let admitted = match self.jobs.blocked_reason(&self.cx) {
            Some(message) => Err(Error::Failed { message: message.into() }),
            None => Trial::admit(&self.cx, caller, subject),
        };
        match admitted {
            Ok(processes) => {
                tracing::info!(event = "trial", "a trial of process {} begins", processes[0].pid);
                self.jobs.trial = Some(Trial::start(&self.cx, &processes, listener));
                self.update_watchers();
                self.drive_trial(|_, _| Vec::new());
            }
            Err(error) => listener.refuse(error),
        }
    }

    pub(super) fn call_trial(
        &mut self,
        responder: Responder,
        call: impl FnOnce(&mut Trial, &Context, Responder) -> Vec<Event>,
    ) {
        if self.jobs.trial.is_none() {
            return responder.fail("no trial is running");
        }
        self.drive_trial(|trial, cx| call(trial, cx, responder));
    }

    /// Gives the engine the events that `change` returns, and then the trial's next job.
    pub(super) fn drive_trial(&mut self, change: impl FnOnce(&mut Trial, &Context) -> Vec<Event>) {
        let Some(trial) = &mut self.jobs.trial else { return };
        let events = change(trial, &self.cx);
        self.step_all(events);
        let job = self.jobs.trial.as_mut().and_then(|trial| trial.advance(&self.cx));
        self.step_all(job.into_iter().collect());
        if let Some(ended) = self.jobs.trial.take_if(|trial| trial.has_ended()) {
            self.step_all(ended.settings(&self.cx));
            tracing::info!(event = "trial", "the trial has ended");
            self.update_watchers();
        }
    }
}
