//! Virtual machines, from the host and from inside a guest.

pub mod ept;
pub mod free_pages;
pub mod vcpus;
