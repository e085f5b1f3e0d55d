//! `pause` and `resume`.

use std::time::Duration;

use hugepaged_api::{Done, Error};
use hugepaged_policy::{Pause, Time};

use super::call::Responder;
use super::pause_file::{PauseFile, SavedPause};
use crate::context::Context;
use crate::health::{Health, HealthCondition};
use crate::telemetry::unix_time;

const MAX_TIMED_PAUSE: Duration = Duration::from_secs(366 * 24 * 3600);
/// The answer comes within a second, however slow the disk is.
const SAVE_TIMEOUT: Duration = Duration::from_millis(800);

/// A pause or a resume that a client has asked for.
pub struct PauseChange {
    pub pause: Pause,
    saved: SavedPause,
    message: String,
}

impl PauseChange {
    pub fn pause(seconds: Option<f64>, now: Time) -> Result<Self, &'static str> {
        let until = seconds.map(|seconds| unix_time().as_secs_f64() + seconds);
        let (pause, message) = match seconds.map(Duration::try_from_secs_f64) {
            None => (Pause::UntilResumed, "paused until resume".into()),
            Some(Ok(length)) if length <= MAX_TIMED_PAUSE => (
                Pause::Until(now + length),
                format!("paused for {}", humantime::format_duration(length)),
            ),
            Some(_) => return Err("a timed pause lasts a year at most"),
        };
        Ok(Self { pause, saved: SavedPause { paused: true, until }, message })
    }

    pub fn resume() -> Self {
        Self { pause: Pause::No, saved: SavedPause::default(), message: "resumed".into() }
    }

    /// Logs the change, saves it, and replies. Call this once the engine has the change.
    pub fn confirm(self, file: Option<&PauseFile>, health: &mut Health, responder: Responder) {
        let Self { saved, message, .. } = self;
        health.set(HealthCondition::PauseFile, None);
        tracing::info!(event = "pause", "{message}");
        let Some(file) = file else { return responder.reply(Done { message }) };
        let saving = file.save(saved);
        tokio::spawn(async move {
            let cause = match tokio::time::timeout(SAVE_TIMEOUT, saving).await {
                Ok(Ok(Ok(()))) => return responder.reply(Done { message }),
                Ok(Ok(Err(error))) => format!("{error:#}"),
                Ok(Err(_)) | Err(_) => "the disk has not answered yet".into(),
            };
            let message =
                format!("{message}, but that is not saved, so a restart may undo it: {cause}");
            responder.refuse(Error::NotSaved { message });
        });
    }
}

/// The pause that an earlier run saved, if it still holds.
pub fn saved_pause(cx: &Context, file: &PauseFile, health: &mut Health) -> Option<Pause> {
    let pause = match file.load() {
        Ok(SavedPause { paused: false, .. }) => return None,
        Ok(SavedPause { until: None, .. }) => Pause::UntilResumed,
        Ok(SavedPause { until: Some(until), .. }) => {
            let left = Duration::try_from_secs_f64(until - unix_time().as_secs_f64()).ok()?;
            Pause::Until(cx.now() + left.min(MAX_TIMED_PAUSE))
        }
        // The file may have said "paused", and acting against that is the worse mistake.
        Err(error) => {
            let message = format!("cannot read {error:#}; paused until resume");
            health.set(HealthCondition::PauseFile, Some(message));
            Pause::UntilResumed
        }
    };
    tracing::info!(event = "pause", "starting paused");
    Some(pause)
}
