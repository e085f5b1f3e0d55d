//! Readiness, reload and watchdog messages for the service manager.

use std::time::Duration;

use sd_notify::NotifyState;

/// Disabled for a command's daemon: the unit's notification socket is then the command's to use.
#[derive(Clone, Copy)]
pub struct Systemd {
    pub enabled: bool,
}

impl Systemd {
    pub fn notify(self, state: NotifyState<'_>) {
        self.send(&[state]);
    }

    fn send(self, states: &[NotifyState<'_>]) {
        if self.enabled
            && let Err(error) = sd_notify::notify(states)
        {
            tracing::debug!("cannot notify systemd: {error}");
        }
    }

    pub fn reloading(self) {
        if let Ok(now) = NotifyState::monotonic_usec_now() {
            self.send(&[NotifyState::Reloading, now]);
        }
    }

    /// How often to send `Watchdog`, if at all.
    pub fn watchdog_interval(self) -> Option<Duration> {
        if self.enabled { sd_notify::watchdog_enabled().map(|limit| limit / 3) } else { None }
    }
}
