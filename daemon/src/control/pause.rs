//! `pause` and `resume`.

use std::time::Duration;

use hugepaged_api::{Done, Error};
use hugepaged_policy::{Event, Pause};

use super::Responder;
use crate::control::pause_file::SavedPause;
use crate::event_loop::Daemon;
use crate::telemetry::action_log::unix_time;
use crate::telemetry::health::HealthCondition;

const MAX_TIMED_PAUSE: Duration = Duration::from_secs(366 * 24 * 3600);
/// The answer comes within a second, however slow the disk is.
const SAVE_TIMEOUT: Duration = Duration::from_millis(800);

impl Daemon {
    pub(super) fn pause(&mut self, seconds: Option<f64>, responder: Responder) {
        let length = |seconds| {
            Duration::try_from_secs_f64(seconds).ok().filter(|length| *length <= MAX_TIMED_PAUSE)
        };
        let (pause, message) = match seconds.map(length) {
            None => (Pause::UntilResumed, "paused until resume".into()),
            Some(Some(length)) => (
                Pause::Until(self.now() + length),
                format!("paused for {}", humantime::format_duration(length)),
            ),
            Some(None) => return responder.fail("a timed pause lasts a year at most"),
        };
        let saved = SavedPause {
            paused: true,
            until: seconds.map(|seconds| unix_time().as_secs_f64() + seconds),
        };
        self.change_pause(pause, saved, message, responder);
    }

    pub(super) fn resume(&mut self, responder: Responder) {
        self.change_pause(Pause::No, SavedPause::default(), "resumed".into(), responder);
    }

    fn change_pause(
        &mut self,
        pause: Pause,
        saved: SavedPause,
        message: String,
        responder: Responder,
    ) {
        self.step(Event::Paused(pause));
        self.health.set(HealthCondition::PauseFile, None);
        tracing::info!(event = "pause", "{message}");
        let Some(file) = &self.pause_file else { return responder.respond(Ok(Done { message })) };
        let saving = file.save(saved);
        tokio::spawn(async move {
            let cause = match tokio::time::timeout(SAVE_TIMEOUT, saving).await {
                Ok(Ok(Ok(()))) => return responder.respond(Ok(Done { message })),
                Ok(Ok(Err(error))) => format!("{error:#}"),
                Ok(Err(_)) | Err(_) => "the disk has not answered yet".into(),
            };
            let message =
                format!("{message}, but that is not saved, so a restart may undo it: {cause}");
            responder.respond(Err::<(), _>(Error::NotSaved { message }));
        });
    }

    pub fn restore_pause(&mut self) {
        let Some(file) = &self.pause_file else { return };
        let pause = match file.load() {
            Ok(SavedPause { paused: false, .. }) => return,
            Ok(SavedPause { until: None, .. }) => Pause::UntilResumed,
            Ok(SavedPause { until: Some(until), .. }) => {
                match Duration::try_from_secs_f64(until - unix_time().as_secs_f64()) {
                    Ok(left) => Pause::Until(self.now() + left.min(MAX_TIMED_PAUSE)),
                    Err(_) => return,
                }
            }
            // It may have said "paused", and acting against that is the worse mistake.
            Err(error) => {
                self.health.set(
                    HealthCondition::PauseFile,
                    Some(format!("cannot read {error:#}; paused until resume")),
                );
                Pause::UntilResumed
            }
        };
        tracing::info!(event = "pause", "starting paused");
        self.step(Event::Paused(pause));
    }
}
