//! `record`: sends a recording to a client, who writes the file.

use std::io::{self, Write};

use base64::prelude::*;
use hugepaged_api::{Done, Error, Recorded};
use hugepaged_recording::Ending;

use super::Responder;
use crate::event_loop::Daemon;
use crate::telemetry::recorder::Recorder;
use crate::worker::Worker;

struct Pieces(Responder);

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_sent =
            self.0.keep_informed(Recorded { base64: BASE64_STANDARD.encode(bytes), ending: None });
        // So that a slow client fills the recorder's backlog, which is bounded.
        self.0.await_delivery();
        is_sent.then_some(bytes.len()).ok_or(io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Daemon {
    pub(super) fn start_recording(&mut self, max_bytes: u64, responder: Responder) {
        if !responder.wants_progress {
            return responder.fail("a recording comes in pieces, so the call needs \"more\"");
        } else if self.recorders.iter().any(|recorder| !recorder.is_from_start) {
            return responder.fail("another client is recording");
        }
        let writer = match Worker::start() {
            Ok(writer) => writer,
            Err(error) => {
                return responder.fail(&format!("cannot start a thread to record: {error}"));
            }
        };
        let pieces = Pieces(responder.clone());
        self.add_recorder(Recorder::start(writer, pieces, max_bytes, false, move |ending| {
            if let Ok(ending) = ending {
                let ending = Some(ending.describe().into());
                responder
                    .clone()
                    .respond(Ok::<_, Error>(Recorded { base64: String::new(), ending }));
                responder.await_delivery();
            }
        }));
    }

    pub(super) fn stop_recording(&mut self, responder: Responder) {
        let Some(index) = self.recorders.iter().position(|recorder| !recorder.is_from_start) else {
            return responder.fail("no client is recording");
        };
        self.recorders.remove(index).stop(self.now(), Ending::AsAsked);
        responder.respond(Ok(Done { message: "stopped recording".into() }));
    }
}
