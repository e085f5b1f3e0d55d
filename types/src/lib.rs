//! Plain types that pass between the policies and a backend.
//!
//! Recordings store these types through `daemon/recording/src/wire/format.rs`, so a new field or
//! variant must also be listed there.

mod address;
mod guest;
mod host;
mod layout;
mod memory;
mod object;
mod options;
mod overhead;
mod physical;
mod replicas;
mod request;
mod sample;
mod size;
mod tables;

pub use address::*;
pub use guest::*;
pub use host::*;
pub use layout::*;
pub use memory::*;
pub use object::*;
pub use options::*;
pub use overhead::*;
pub use physical::*;
pub use replicas::*;
pub use request::*;
pub use sample::*;
pub use size::*;
pub use tables::*;

/// An enum whose variants users see by name. It derives the names with `strum::IntoStaticStr`.
/// They are part of the public interface.
pub trait Named: Copy + Into<&'static str> {
    fn name(self) -> &'static str {
        self.into()
    }
}

impl<T: Copy + Into<&'static str>> Named for T {}
