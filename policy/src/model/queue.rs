//! The requests of one process. Only one is in flight, so a sample never predates an answered action.

use std::time::Duration;

use hugepaged_types::Request;

use crate::interface::Cause;
use crate::time::Time;

#[derive(Debug)]
pub(crate) struct InFlight {
    pub request: Request,
    /// `None` if one of the process's own tasks asked, and not the queue.
    pub cause: Option<Cause>,
    pub since: Time,
}

#[derive(Debug, Default)]
pub(crate) struct RequestQueue {
    pub in_flight: Option<InFlight>,
    pub waiting: Vec<(Request, Cause)>,
    /// The cause of the request that [`Self::take_next`] has just handed out.
    sending: Option<Cause>,
}

impl RequestQueue {
    /// Queues a request that neither promotes base pages nor splits. Those go through `admission`.
    pub fn push(&mut self, request: Request, cause: Cause) {
        debug_assert!(!matches!(
            request,
            Request::Promote(_)
                | Request::Demote(_)
                | Request::SplitPartial(_)
                | Request::Detach(_)
        ));
        self.waiting.push((request, cause));
    }

    /// The last waiting request, if it has this cause and so can take one more region.
    pub fn last_batch(&mut self, cause: Cause) -> Option<&mut Request> {
        self.waiting.last_mut().filter(|(_, own)| *own == cause).map(|(request, _)| request)
    }

    /// The queue must not be empty, and the request is to be sent at once.
    pub fn take_next(&mut self) -> Request {
        let (request, cause) = self.waiting.remove(0);
        self.sending = Some(cause);
        if self.waiting.is_empty() {
            // The buffer would cost 3 MB at 10,000 processes.
            self.waiting = Vec::new();
        }
        request
    }

    pub fn note_sent(&mut self, request: Request, now: Time) {
        self.in_flight = Some(InFlight { request, cause: self.sending.take(), since: now });
    }

    /// Whether a request with such a cause is waiting or in flight.
    pub fn has(&self, is_wanted: impl Fn(Cause) -> bool) -> bool {
        let in_flight = self.in_flight.as_ref().and_then(|request| request.cause);
        self.waiting.iter().map(|&(_, cause)| cause).chain(in_flight).any(is_wanted)
    }

    /// How long the request in flight has taken.
    pub fn age(&self, now: Time) -> Duration {
        self.in_flight.as_ref().map_or(Duration::ZERO, |request| now.since(request.since))
    }
}
