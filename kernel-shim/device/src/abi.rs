//! The types and constants of `mmshim.h`, which says what each means. `build.rs` generates them.

#![allow(non_camel_case_types, reason = "the header uses the kernel's __u8 and its kin")]

include!(concat!(env!("OUT_DIR"), "/abi.rs"));

/// A code from a newer kernel counts as `Failed`.
impl From<u16> for Status {
    fn from(code: u16) -> Self {
        Self::from_repr(code.into()).unwrap_or(Self::Failed)
    }
}
