//! The engine's inputs and outputs: plain data that other crates build or read.

mod event;
mod guests;
mod jobs;
mod named_states;
mod replicas;
mod settings;
mod state;

pub use hugepaged_types::Host;

pub use event::*;
pub use guests::*;
pub use jobs::*;
pub use replicas::*;
pub use settings::*;
pub use state::*;
