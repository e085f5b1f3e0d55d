//! What nearly every task names.

pub(crate) use std::time::Duration;

pub(crate) use hugepaged_types::{Bytes, Node, ProcessId, Refusal, Region, Reply, Request, Share};

pub(crate) use crate::interface::{Cause, Mode, Notice, State};
pub(crate) use crate::model::{HostState, ProcessState, Processes};
pub(crate) use crate::task::*;
pub(crate) use crate::time::{Backoff, DutyCycle, Failures, Time};
