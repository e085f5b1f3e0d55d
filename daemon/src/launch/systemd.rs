//! Readiness, reload and watchdog messages for the service manager.

use std::time::Duration;

use sd_notify::NotifyState;

/// Disabled for a command's daemon: the unit's notification socket is then the command's to use.
#[derive(Clone, Copy)]
pub struct Systemd {
    pub enabled: bool,
}

impl Systemd {
    fn notify(self, states: &[NotifyState<'_>]) {
        if self.enabled
            && let Err(error) = sd_notify::notify(states)
        {
            tracing::debug!("cannot notify systemd: {error}");
        }
    }

    pub fn ready(self) {
        self.notify(&[NotifyState::Ready]);
    }

    pub fn reloading(self) {
        if let Ok(now) = NotifyState::monotonic_usec_now() {
            self.notify(&[NotifyState::Reloading, now]);
        }
    }

    pub fn stopping(self) {
        self.notify(&[NotifyState::Stopping]);
    }

    /// How often to call [`Self::alive`], if at all.
    pub fn watchdog_interval(self) -> Option<Duration> {
        if self.enabled { sd_notify::watchdog_enabled().map(|limit| limit / 3) } else { None }
    }

    pub fn alive(self) {
        self.notify(&[NotifyState::Watchdog]);
    }
}
