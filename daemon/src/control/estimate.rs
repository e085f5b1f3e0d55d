//! `report`: has the engine sample what processes would gain or free, and answers when it has.

use std::cmp::Reverse;
use std::time::Duration;

use hugepaged_api::Method;
use hugepaged_policy::{BENEFIT_ESTIMATE_TIME, Event, Mode};

use super::call::{Call, Caller, Responder};
use crate::context::Context;
use crate::mailbox::Mailbox;

/// Only the largest processes are sampled, which bounds the burst of work.
const MAX_PROCESSES: usize = 256;
const MARGIN: Duration = Duration::from_millis(200);

pub fn start_estimate(cx: &Context, caller: Caller) -> Event {
    let visible = caller.visible(&cx.processes).filter(|(_, entry)| entry.mode() != Mode::Ignore);
    let mut largest: Vec<_> = visible.map(|(id, entry)| (Reverse(entry.resident), id)).collect();
    largest.sort_unstable();
    let mut ids: Vec<_> = largest.into_iter().take(MAX_PROCESSES).map(|(_, id)| id).collect();
    ids.extend(cx.objects.mapped_by_any(&ids).into_keys().take(MAX_PROCESSES));
    Event::EstimateBenefit(ids)
}

/// Turns the call into a `ListProcesses` once the samples are in.
pub fn reply_after_estimate(caller: Caller, responder: Responder, calls: Mailbox<Call>) {
    tokio::spawn(async move {
        tokio::time::sleep(BENEFIT_ESTIMATE_TIME + MARGIN).await;
        calls.send(Call { caller, method: Method::ListProcesses {}, responder });
    });
}
