//! The control socket, and what its methods do.

mod advice;
mod call;
mod estimate;
mod forecast;
mod guests;
mod jobs;
mod pause;
mod pause_file;
mod processes;
mod recording;
mod reload;
mod server;
mod status;
mod transport;
mod trial;

pub use call::{Call, Caller, Responder};
pub use estimate::{reply_after_estimate, start_estimate};
pub use forecast::calibrate;
pub use jobs::Jobs;
pub use pause::{PauseChange, saved_pause};
pub use pause_file::PauseFile;
pub use processes::{explain, list_processes};
pub use recording::{start_recording, stop_recording};
pub use reload::{ConfigFiles, ReadResult, Reloads};
pub use server::serve;
pub use status::{physical_memory, status};
pub use trial::Trial;
