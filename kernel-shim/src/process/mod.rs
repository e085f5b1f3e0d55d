//! Handles on processes, and what procfs and the kernel tell about them.

pub mod claims;
pub mod exit;
pub mod footprint;
pub mod forks;
pub mod handle;
pub mod identity;
pub mod kpageflags;
pub mod pagemap;
pub mod privileges;
