//! The control protocol: Varlink over a Unix socket. Fields are only ever added.

#![forbid(unsafe_code)]

mod call;
mod forecast;
mod replies;
mod text;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use call::{AnyMethod, BadCall, RawCall, ServiceMethod};
pub use forecast::{Forecast, ForecastRange};
pub use replies::*;
pub use text::{Text, spell_invalid_bytes};

pub const INTERFACE: &str = "org.hugepaged.Control";
pub const INTERFACE_DESCRIPTION: &str = include_str!("../org.hugepaged.Control.varlink");
/// Each interface of the socket, with its description.
pub const INTERFACES: [(&str, &str); 2] = [
    (SERVICE_INTERFACE, include_str!("../org.varlink.service.varlink")),
    (INTERFACE, INTERFACE_DESCRIPTION),
];
const SERVICE_INTERFACE: &str = "org.varlink.service";

pub const RUNTIME_DIR: &str = "/run/hugepaged";
pub const SERVICE_SOCKET: &str = "/run/hugepaged/control.sock";
/// A scoped run's socket is named by this, its PID and `.sock`.
pub const SCOPED_SOCKET_PREFIX: &str = "hugepaged-";

pub fn scoped_socket(folder: impl AsRef<Path>, pid: i32) -> PathBuf {
    folder.as_ref().join(format!("{SCOPED_SOCKET_PREFIX}{pid}.sock"))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "method", content = "parameters", deny_unknown_fields)]
pub enum Method {
    #[serde(rename = "org.hugepaged.Control.GetStatus")]
    GetStatus {},
    #[serde(rename = "org.hugepaged.Control.ListProcesses")]
    ListProcesses {},
    #[serde(rename = "org.hugepaged.Control.Explain")]
    Explain { subject: Subject, regions: Option<bool> },
    /// As `ListProcesses`, after sampling for a few seconds what they would gain or free.
    #[serde(rename = "org.hugepaged.Control.Appraise")]
    Appraise {},
    #[serde(rename = "org.hugepaged.Control.GetLog")]
    GetLog(LogFilter),
    #[serde(rename = "org.hugepaged.Control.GetMetrics")]
    GetMetrics {},
    /// Costly, and so for root only.
    #[serde(rename = "org.hugepaged.Control.GetPhysicalMemory")]
    GetPhysicalMemory {},
    #[serde(rename = "org.hugepaged.Control.Reload")]
    Reload {},
    #[serde(rename = "org.hugepaged.Control.Pause")]
    Pause { seconds: Option<f64> },
    #[serde(rename = "org.hugepaged.Control.Resume")]
    Resume {},
    #[serde(rename = "org.hugepaged.Control.Promote")]
    Promote(Job),
    #[serde(rename = "org.hugepaged.Control.Demote")]
    Demote(Job),
    #[serde(rename = "org.hugepaged.Control.Reclaim")]
    Reclaim(Job),
    #[serde(rename = "org.hugepaged.Control.Compact")]
    Compact(Compact),
    /// The trial lasts while the client reads this call's replies.
    #[serde(rename = "org.hugepaged.Control.StartTrial")]
    StartTrial { subject: Subject },
    #[serde(rename = "org.hugepaged.Control.SwitchTrial")]
    SwitchTrial { managed: bool },
    #[serde(rename = "org.hugepaged.Control.EndTrial")]
    EndTrial {},
    #[serde(rename = "org.hugepaged.Control.Record")]
    Record { max_bytes: u64 },
    #[serde(rename = "org.hugepaged.Control.StopRecording")]
    StopRecording {},
}

impl Method {
    /// Whether it lasts while the client reads its replies, and so needs `more`.
    pub fn is_stream(&self) -> bool {
        matches!(self, Self::StartTrial { .. } | Self::Record { .. })
    }

    pub fn is_read_only(&self) -> bool {
        matches!(
            self,
            Self::GetStatus {}
                | Self::ListProcesses {}
                | Self::Explain { .. }
                | Self::GetMetrics {}
                | Self::Appraise {}
                | Self::GetLog(_)
        )
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Job {
    pub subject: Subject,
    /// The most to promote, to demote, or to free.
    pub max_bytes: Option<u64>,
    pub dry_run: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Compact {
    /// How many should be free afterwards. Without it, as many as can be.
    pub gigabytes: Option<u32>,
    pub node: Option<u16>,
    pub drop_cache: Option<bool>,
    pub dry_run: Option<bool>,
}

/// Times are in Unix seconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LogFilter {
    pub since: Option<f64>,
    pub until: Option<f64>,
    pub pid: Option<i32>,
    pub unit: Option<String>,
    /// Only so many of the newest.
    pub limit: Option<usize>,
}

/// One process, a tree of processes, or all processes of a unit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Subject {
    pub pid: Option<i32>,
    /// A process and its descendants.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tree: Option<i32>,
    pub unit: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
#[serde(tag = "error", content = "parameters")]
pub enum Error {
    #[serde(rename = "org.hugepaged.Control.Denied")]
    Denied { message: String },
    #[serde(rename = "org.hugepaged.Control.NoSuchProcess")]
    NoSuchProcess { message: String },
    #[serde(rename = "org.hugepaged.Control.ConfigRefused")]
    #[error("{file}{}: {cause} (the old config stays in force)", line.map_or(String::new(), |it| format!(":{it}")))]
    ConfigRefused { file: Text, line: Option<usize>, cause: String },
    /// A pause or a resume is in force, but a restart may undo it.
    #[serde(rename = "org.hugepaged.Control.NotSaved")]
    NotSaved { message: String },
    #[serde(rename = "org.hugepaged.Control.Failed")]
    Failed { message: String },
}
