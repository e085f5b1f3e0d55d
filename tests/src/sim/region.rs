//! The model of one region: its pages, and how they are used.

use std::time::Duration;

use hugepaged_policy::Time;
use hugepaged_types::{Block, Node, PAGES_PER_REGION, ProbeSample, Share};

#[derive(Clone, Copy, Debug)]
pub struct SimRegion {
    pub resident: u16,
    /// Its pages that are not zero.
    pub data: u16,
    /// How many of its pages are in use, and how often a second each of those is touched.
    pub hot_pages: u16,
    pub touch_rate: f32,
    /// They are touched in address order, not at random.
    pub is_swept: bool,
    pub huge: bool,
    /// What is left of a huge page after a part was released. It keeps its zeroes until it is split.
    pub remnant: bool,
    /// Of the resident.
    pub lazy_free: u16,
    pub shared: bool,
    pub pinned: bool,
    /// A reference arrives during its next split, which leaves the huge page mapped by PTEs.
    pub loses_split_race: bool,
    pub locked: bool,
    /// Some mapper of an object maps its huge page by PTEs.
    pub is_pte_mapped: bool,
    /// Where it has been placed, if anywhere.
    pub block: Option<Block>,
    pub gigantic: bool,
    pub node: Node,
    /// How many of its pages lie on the next node instead.
    pub strays: u16,
    pub table_node: Node,
    /// Bits that were set by then, by filling or by an earlier phase.
    pub(super) touched: u16,
    pub(super) since: Time,
}

impl SimRegion {
    pub const HOT: Self = Self::new(PAGES_PER_REGION, PAGES_PER_REGION);
    pub const COLD: Self = Self::new(PAGES_PER_REGION, 0);
    pub const EMPTY: Self = Self::new(0, 0);

    pub const fn new(resident: u16, hot_pages: u16) -> Self {
        Self {
            resident,
            data: resident,
            is_swept: false,
            hot_pages,
            touch_rate: 60.0,
            huge: false,
            remnant: false,
            lazy_free: 0,
            shared: false,
            pinned: false,
            loses_split_race: false,
            locked: false,
            is_pte_mapped: false,
            block: None,
            gigantic: false,
            node: Node(0),
            strays: 0,
            table_node: Node(0),
            touched: resident,
            since: Time(Duration::ZERO),
        }
    }

    /// A huge page with so many pages of data.
    pub const fn bloated(data: u16) -> Self {
        Self { huge: true, data, ..Self::new(PAGES_PER_REGION, 0) }
    }

    pub const fn at_rate(self, touch_rate: f32) -> Self {
        Self { touch_rate, ..self }
    }

    pub const fn swept(self) -> Self {
        Self { is_swept: true, ..self }
    }

    /// The process touches so many pages for the first time, and leaves `data` of them not zero.
    /// Returns its faults.
    pub fn fill(&mut self, pages: u16, data: u16) -> u16 {
        (self.touched, self.data) = (pages, data);
        if self.huge {
            return 0;
        }
        self.resident = pages;
        pages
    }

    pub(super) fn probe(&self, window: Duration, random: &mut fastrand::Rng) -> ProbeSample {
        let touches = f64::from(self.touch_rate) * window.as_secs_f64();
        let mut touched: Vec<bool> = if self.is_swept {
            vec![random.f64() < touches; self.hot_pages.into()]
        } else {
            (0..self.hot_pages).map(|_| random.f64() > (-touches).exp()).collect()
        };
        touched.resize(PAGES_PER_REGION.into(), false);
        ProbeSample {
            window,
            resident: self.resident,
            touched: touched.iter().map(|&page| u16::from(page)).sum(),
            edges: touched.windows(2).map(|pair| u16::from(pair[0] != pair[1])).sum(),
        }
    }

    pub(super) fn touched(&self, now: Time) -> u16 {
        let share = 1.0 - (-f64::from(self.touch_rate) * now.since(self.since).as_secs_f64()).exp();
        let lately =
            (u32::from(Share::from_fraction(share).of_region()) * u32::from(self.hot_pages) / 512)
                .try_into()
                .unwrap();
        match self.touched.max(lately).min(self.resident) {
            1.. if self.huge => PAGES_PER_REGION,
            pages => pages,
        }
    }
}
