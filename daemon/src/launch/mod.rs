//! The daemon's ties to whatever started it: a shell, `sudo` or systemd.

pub mod launcher;
mod preload;
pub mod signals;
pub mod stderr;
pub mod systemd;
