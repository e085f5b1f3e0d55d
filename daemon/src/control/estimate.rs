//! `report`: has the engine sample what processes would gain or free, and answers when it has.

use std::cmp::Reverse;
use std::time::Duration;

use hugepaged_api::Method;
use hugepaged_policy::{BENEFIT_ESTIMATE_TIME, Event, Mode};

use super::{Call, Caller, Responder};
use crate::event_loop::{Daemon, Message};

/// The largest ones. This bounds the burst of sampling.
const MAX_PROCESSES: usize = 256;
const MARGIN: Duration = Duration::from_millis(200);

impl Daemon {
    pub(super) fn appraise(&mut self, caller: Caller, responder: Responder) {
        let members = self.visible_to(caller).filter(|(_, entry)| entry.mode() != Mode::Ignore);
        let mut largest: Vec<_> =
            members.map(|(id, entry)| (Reverse(entry.resident), id)).collect();
        largest.sort_unstable();
        self.step(Event::EstimateBenefit(
            largest.into_iter().take(MAX_PROCESSES).map(|(_, id)| id).collect(),
        ));
        let mailbox = self.mailbox.clone();
        tokio::spawn(async move {
            tokio::time::sleep(BENEFIT_ESTIMATE_TIME + MARGIN).await;
            let _ = mailbox.send(Message::Called(Call {
                caller,
                method: Method::ListProcesses {},
                responder,
            }));
        });
    }
}
