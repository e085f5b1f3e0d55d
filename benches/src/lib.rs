//! Workloads, the demo and comparisons with peers.
//!
//! A [`benchmark`] is some rounds. In a round, a copy of one of the [`programs`] runs under each
//! peer, and the copies take short turns. A comparison reduces the rounds to figures.

pub mod benchmark;
mod catalog;
mod collapse;
mod comparison;
mod daemon;
pub mod demo;
mod host;
mod jobs;
mod peer;
mod plot;
mod process;
pub mod programs;
mod report;
mod round;
mod series;
pub mod size;
mod statistics;
mod studies;
mod target;
