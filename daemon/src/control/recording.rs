//! `record`: sends a recording to a client, who writes the file.

use std::io::{self, Write};

use base64::prelude::*;
use hugepaged_api::{Done, Recorded};
use hugepaged_recording::Ending;

use super::call::Responder;
use crate::context::Context;
use crate::telemetry::{Recorder, Recorders};
use crate::worker::Worker;

struct ClientWriter(Responder);

impl Write for ClientWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_sent =
            self.0.send_progress(Recorded { base64: BASE64_STANDARD.encode(bytes), ending: None });
        // Waiting makes a slow client fill the recorder's backlog, which is bounded.
        self.0.await_delivery();
        is_sent.then_some(bytes.len()).ok_or(io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn start_recording(
    cx: &Context,
    recorders: &mut Recorders,
    max_bytes: u64,
    responder: Responder,
) {
    if recorders.has_client() {
        return responder.fail("another client is recording");
    }
    let writer = match Worker::start() {
        Ok(writer) => writer,
        Err(error) => return responder.fail(&format!("cannot start a thread to record: {error}")),
    };
    let output = ClientWriter(responder.clone());
    let recorder = Recorder::start(writer, output, max_bytes, false, move |ending| {
        if let Ok(ending) = ending {
            let ending = Some(ending.describe().into());
            responder.clone().reply(Recorded { base64: String::new(), ending });
            responder.await_delivery();
        }
    });
    recorders.add(cx, recorder);
}

pub fn stop_recording(cx: &Context, recorders: &mut Recorders, responder: Responder) {
    let Some(recorder) = recorders.take_client() else {
        return responder.fail("no client is recording");
    };
    recorder.stop(cx.now(), Ending::AsAsked);
    responder.reply(Done { message: "stopped recording".into() });
}
