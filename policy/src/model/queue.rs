//! The requests of one process. Only one is in flight, so a sample never predates an answered action.

use std::time::Duration;

use hugepaged_types::{Bytes, Request};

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
}

impl RequestQueue {
    /// Queues a request that changes no page's size. Those that do go through `admission`.
    pub fn push(&mut self, request: Request, cause: Cause) {
        use Request::{Attach, Demote, Detach, Prefault, Promote, SplitPartial};
        debug_assert!(!matches!(
            request,
            Promote(_) | Prefault(_) | Attach(_) | Demote(_) | SplitPartial(_) | Detach(_)
        ));
        self.waiting.push((request, cause));
    }

    /// The last waiting request, if it has this cause and so can take one more region.
    pub fn last_batch(&mut self, cause: Cause) -> Option<&mut Request> {
        self.waiting.last_mut().filter(|(_, own)| *own == cause).map(|(request, _)| request)
    }

    /// Puts the first waiting request in flight, with its cause. The queue must not be empty.
    pub fn send_next(&mut self, now: Time) -> Request {
        let (request, cause) = self.waiting.remove(0);
        self.in_flight =
            Some(InFlight { request: request.clone(), cause: Some(cause), since: now });
        if self.waiting.is_empty() {
            // The buffer would cost 3 MB at 10,000 processes.
            self.waiting = Vec::new();
        }
        request
    }

    /// Whether a request with such a cause is waiting or in flight.
    pub fn has(&self, is_wanted: impl Fn(Cause) -> bool) -> bool {
        let in_flight = self.in_flight.as_ref().and_then(|request| request.cause);
        self.waiting.iter().map(|&(_, cause)| cause).chain(in_flight).any(is_wanted)
    }

    /// The most memory that the requests waiting and in flight add.
    pub fn memory_to_add(&self) -> Bytes {
        let in_flight = self.in_flight.iter().map(|sent| &sent.request);
        let added = |request: &Request| match request {
            Request::Promote(batch) => batch.iter().map(|it| Bytes::pages(it.max_holes)).sum(),
            Request::Prefault(regions) => Bytes::REGION * regions.len() as u64,
            _ => Bytes::ZERO,
        };
        self.waiting.iter().map(|(request, _)| request).chain(in_flight).map(added).sum()
    }

    /// How long the request in flight has taken.
    pub fn age(&self, now: Time) -> Duration {
        self.in_flight.as_ref().map_or(Duration::ZERO, |request| now.since(request.since))
    }
}
