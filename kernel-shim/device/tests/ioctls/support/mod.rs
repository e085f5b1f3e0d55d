//! What the tests share.

pub mod area;
pub mod call;
pub mod cgroup;
pub mod disk;
pub mod guest;
#[allow(dead_code, reason = "only other suites have the monitor")]
pub mod hardware;
pub mod lab;
pub mod moves;
pub mod physical;
pub mod process;
pub mod shortage;
pub mod sys;

pub const PAGE: usize = 4096;
/// In pages, as is every length and index here.
pub const REGION: usize = 512;
