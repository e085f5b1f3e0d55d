//! Sizes and shares.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul};

pub const PAGES_PER_REGION: u16 = 512;
pub const REGIONS_PER_GIGABYTE: u16 = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub u64);

impl Bytes {
    pub const ZERO: Self = Self(0);
    pub const PAGE: Self = Self::kib(4);
    pub const REGION: Self = Self::mib(2);
    pub const GIGABYTE: Self = Self::gib(1);
    pub const UNLIMITED: Self = Self(u64::MAX);

    pub const fn kib(count: u64) -> Self {
        Self(count << 10)
    }

    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    pub const fn gib(count: u64) -> Self {
        Self(count << 30)
    }

    pub fn pages(count: impl Into<u64>) -> Self {
        Self::PAGE * count.into()
    }

    pub fn regions(count: impl Into<u64>) -> Self {
        Self::REGION * count.into()
    }

    pub const fn whole_pages(self) -> u64 {
        self.0 / Self::PAGE.0
    }

    pub const fn whole_regions(self) -> u64 {
        self.0 / Self::REGION.0
    }

    pub const fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Add for Bytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Bytes {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Mul<u64> for Bytes {
    type Output = Self;

    fn mul(self, factor: u64) -> Self {
        Self(self.0.saturating_mul(factor))
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::ZERO, Add::add)
    }
}

/// Prints a rounded size in binary units.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        if *self == Self::UNLIMITED {
            return f.pad("unlimited");
        }
        let power = self.0.max(1).ilog2() / 10;
        let unit = 1u64 << (10 * power);
        let decimals = usize::from(!self.0.is_multiple_of(unit));
        let value = self.0 as f64 / unit as f64;
        f.pad(&format!("{value:.decimals$} {}", UNITS[power as usize]))
    }
}

/// A ratio in millionths, so that comparisons and budgets are exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Share(pub u32);

impl Share {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(1_000_000);

    pub const fn percent(percent: u32) -> Self {
        Self(percent * 10_000)
    }

    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "the cast saturates, and NaN becomes none"
    )]
    pub fn from_fraction(fraction: f64) -> Self {
        Self((fraction * f64::from(Self::ALL.0)).round() as u32)
    }

    pub fn fraction(self) -> f64 {
        f64::from(self.0) / f64::from(Self::ALL.0)
    }

    /// This share of `whole`, rounded down.
    pub fn of(self, whole: Bytes) -> Bytes {
        let part = u128::from(whole.0) * u128::from(self.0) / u128::from(Self::ALL.0);
        u64::try_from(part).map_or(Bytes::UNLIMITED, Bytes)
    }

    /// The fewest pages that make up this share of a region.
    pub fn of_region(self) -> u16 {
        let pages = self.of(Bytes::REGION).0.div_ceil(Bytes::PAGE.0);
        u16::try_from(pages).unwrap_or(u16::MAX)
    }
}

/// Prints the exact percentage.
impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}%", f64::from(self.0) / 10_000.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_print_in_binary_units() {
        assert_eq!(Bytes::ZERO.to_string(), "0 B");
        assert_eq!(Bytes::mib(256).to_string(), "256 MiB");
        assert_eq!(Bytes::mib(1536).to_string(), "1.5 GiB");
        assert_eq!(Bytes::UNLIMITED.to_string(), "unlimited");
    }

    #[test]
    fn a_share_of_a_region_rounds_up() {
        assert_eq!(Share::percent(90).of_region(), 461);
        assert_eq!(Share::ALL.of_region(), PAGES_PER_REGION);
        assert_eq!(Share::NONE.of_region(), 0);
    }
}
