//! Bindings to `/dev/mmshim`, the patched kernel's huge page primitives.

pub mod abi;
mod device;

pub use device::{Census, Device, Replicas};
