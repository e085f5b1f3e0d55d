//! The host's answers to a guest.

/// Why a guest's message was not followed, or not wholly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GuestRefusal {
    /// Whoever connected is no guest that the daemon knows.
    Stranger,
    Malformed,
    Flooding,
    OutOfRange,
    OverQuota,
}

impl GuestRefusal {
    pub const ALL: [Self; 5] =
        [Self::Stranger, Self::Malformed, Self::Flooding, Self::OutOfRange, Self::OverQuota];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Stranger => "stranger",
            Self::Malformed => "malformed",
            Self::Flooding => "flooding",
            Self::OutOfRange => "out-of-range",
            Self::OverQuota => "over-quota",
        }
    }
}
