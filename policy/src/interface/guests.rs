//! The host's answers to a guest.

use strum::{IntoStaticStr, VariantArray};

/// Why a guest's message was not followed, or not wholly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum GuestRefusal {
    /// Whoever connected is no guest that the daemon knows.
    Stranger,
    Malformed,
    Flooding,
    OutOfRange,
    OverQuota,
}
