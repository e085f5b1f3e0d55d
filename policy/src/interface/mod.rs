//! The engine's inputs and outputs: plain data that other crates build or read.

mod event;
mod guests;
mod jobs;
mod named_states;
mod replicas;
mod settings;
mod state;

pub use event::{Action, Cause, Command, Event, Host, Notice};
pub use guests::GuestRefusal;
pub use jobs::{Blocker, CompactionProgress, CompactionRequest, JobKind, JobProgress, JobRequest};
pub use replicas::{ReplicaChange, ReplicaState, ReplicaUpkeep};
pub use settings::{
    AddedRss, Bloat, Coalesce, FaultChoice, Gigantic, GroupSource, Guests, Hypervisor, Mode,
    PageTables, Pause, PolicyChoice, ProcessSettings, Promotion, RuleBudget, Sampling, Selection,
    Settings, Width,
};
pub use state::State;
