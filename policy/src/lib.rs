//! Every decision that hugepaged makes. Events go in and commands come out: there is no I/O, clock
//! or thread here, so the same events always give the same commands.

#![forbid(unsafe_code)]

mod added_rss;
mod appraisal;
mod backoff;
mod dispatch;
mod engine;
mod event;
mod governance;
mod growth;
mod guards;
mod guests;
mod headroom;
mod job;
mod ledger;
mod locator;
mod named_states;
mod outcomes;
mod overhead;
mod partial;
mod physical;
mod policies;
mod process;
mod promotion;
mod ranges;
mod rate;
mod reachability;
mod rebalance;
mod recovery;
mod regions;
mod replicas;
mod replies;
mod report;
mod sampling;
mod settings;
mod state;
mod tables;
mod time;

pub use appraisal::{BENEFIT_ESTIMATE_TIME, BenefitEstimate};
pub use engine::Engine;
pub use event::{Action, Cause, Command, Event, Host, Notice};
pub use guests::{GuestRefusal, GuestReport};
pub use job::{JobKind, JobProgress, JobRequest};
pub use locator::Contiguity;
pub use overhead::{Overhead, OverheadSource};
pub use physical::{Blocker, CompactionProgress, CompactionRequest};
pub use replicas::{ReplicaChange, ReplicaReport, ReplicaState, ReplicaUpkeep, VcpuGroup};
pub use report::{Heat, ProcessReport, RangeReport, RegionReport, Report};
pub use settings::{
    AddedRss, Bloat, Coalesce, FaultChoice, Gigantic, GroupSource, Guests, Hypervisor, Mode,
    PageTables, Pause, PolicyChoice, ProcessSettings, Promotion, RuleBudget, Sampling, Selection,
    Settings, Width,
};
pub use state::State;
pub use tables::Locality;
pub use time::Time;
