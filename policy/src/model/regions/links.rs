//! A record's place in its table and in an access map.

use std::num::NonZeroU32;

/// A record's place in its table. Valid until the next scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot(NonZeroU32);

impl Slot {
    pub(super) fn at(index: usize) -> Self {
        let number = u32::try_from(index + 1).ok().and_then(NonZeroU32::new);
        Self(number.expect("a process has less than 8 PiB resident"))
    }

    pub(super) fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

const BUCKET_WIDTH: u16 = 50;
pub(crate) const TOP_BUCKET: usize = 9;

pub(crate) fn bucket_of(coverage: u16) -> usize {
    usize::from(coverage / BUCKET_WIDTH).min(TOP_BUCKET)
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Links {
    pub previous: Option<Slot>,
    pub next: Option<Slot>,
}
