//! What the operator has chosen. The defaults here are the product's defaults.

use std::time::Duration;

use hugepaged_types::{Bytes, Share, ZeroCount};
use smart_default::SmartDefault;
use strum::{IntoStaticStr, VariantArray};

use crate::time::Time;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub promotion: Promotion,
    pub sampling: Sampling,
    pub bloat: Bloat,
    pub gigantic: Gigantic,
    pub coalesce: Coalesce,
    pub page_tables: PageTables,
    pub guests: Guests,
    pub hypervisor: Hypervisor,
    /// Sample and decide, and change no mapping.
    pub dry_run: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, SmartDefault)]
pub struct Promotion {
    #[default(PolicyChoice::Auto)]
    pub policy: PolicyChoice,
    /// For all managed processes together.
    #[default(Bytes::UNLIMITED)]
    pub max_huge: Bytes,
    #[default(Bytes::gib(1))]
    pub bytes_per_second: Bytes,
    /// While budget or memory is scarce, a process that suffers less gets no huge pages.
    #[default(Share::percent(2))]
    pub min_overhead: Share,
    /// The cost of a page walk, where walks are counted or estimated.
    #[default(30)]
    pub cycles_per_walk: u16,
    /// Whether a promotion may evict page cache, while memory is not scarce.
    #[default(true)]
    pub reclaim: bool,
    #[default(FaultChoice::Auto)]
    pub fault: FaultChoice,
    #[default(Bytes::gib(1))]
    pub zeroed_per_second: Bytes,
    /// Promote although the host's THP mode is `never`.
    pub override_never: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, SmartDefault)]
pub struct Sampling {
    /// How long accessed bits collect before they are counted.
    #[default(Duration::from_secs(1))]
    pub window: Duration,
    /// The pause between scans of a steady process.
    #[default(Duration::from_secs(4))]
    pub steady_interval: Duration,
    /// A region is hot when this many of its pages are touched in one window.
    #[default(8)]
    pub hot_pages: u16,
    /// The share of one core for discovery, scans and sampling together.
    #[default(Share::percent(1))]
    pub max_cpu: Share,
}

#[derive(Clone, Debug, PartialEq, Eq, SmartDefault)]
pub struct Bloat {
    #[default(Share::percent(85))]
    pub high_watermark: Share,
    #[default(Share::percent(70))]
    pub low_watermark: Share,
    /// Recovery also starts when tasks wait for memory this much of the time.
    #[default(Share::percent(10))]
    pub psi_threshold: Share,
    /// A huge page with this share of zero-filled base pages is split.
    #[default(Share::percent(10))]
    pub min_zero: Share,
}

impl Bloat {
    /// What splitting the counted huge page would free, if that reaches `min_zero`.
    pub(crate) fn in_page(&self, count: &ZeroCount) -> Option<Bytes> {
        let threshold = self.min_zero.of_region().max(1);
        count.pages.ok().filter(|pages| *pages >= threshold).map(Bytes::pages)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gigantic {
    pub enabled: bool,
    pub selection: Selection,
}

#[derive(Clone, Debug, PartialEq, Eq, SmartDefault)]
pub struct Coalesce {
    pub enabled: bool,
    #[default(Bytes::mib(256))]
    pub bytes_per_second: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq, SmartDefault)]
pub struct PageTables {
    #[default(true)]
    pub migrate: bool,
    #[default(Bytes::mib(16))]
    pub bytes_per_second: Bytes,
}

/// What a host does for its virtual machines.
#[derive(Clone, Debug, PartialEq, Eq, SmartDefault)]
pub struct Guests {
    /// How much of its RAM a guest may name as page tables. It is one block at least.
    #[default(Share::percent(2))]
    pub table_quota: Share,
    /// Whether guest RAM may get 1 GiB pages, where other memory does.
    pub gigantic: bool,
    pub trade: bool,
    /// For each guest.
    #[default(Bytes::gib(4))]
    pub traded_per_second: Bytes,
}

/// What a guest does with its host's help, or for it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hypervisor {
    pub trade: bool,
    pub zero_free: bool,
    pub vcpu_groups: GroupSource,
}

/// How a guest that is shown one node learns which of its vCPUs share a node of the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum GroupSource {
    #[default]
    Off,
    AskHost,
    /// By the time that a cache line takes between them.
    Measure,
}

/// Whether a process lives on one NUMA node or spans several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Width {
    Thin,
    Wide,
}

/// How compaction chooses the gigabyte to empty, and those to fill.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Selection {
    #[default]
    Smart,
    /// A baseline in the kernel's order: empty the lowest, and fill the highest.
    Sequential,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum PolicyChoice {
    Auto,
    Coverage,
    MmuOverhead,
    Sequential,
    Off,
}

/// The page size at first touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum FaultChoice {
    Auto,
    #[strum(serialize = "4KiB")]
    Base,
    #[strum(serialize = "2MiB")]
    Huge,
    #[strum(serialize = "1GiB")]
    Gigantic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    /// Never scanned.
    Ignore,
    /// Sampled lightly, never changed.
    Observe,
    Manage,
}

#[derive(Clone, Debug, PartialEq, Eq, SmartDefault)]
pub struct ProcessSettings {
    #[default(Mode::Manage)]
    pub mode: Mode,
    /// A program known to suffer from huge pages, which no rule or flag has named.
    pub left_alone: bool,
    pub budget: Option<RuleBudget>,
    /// The process's share of a scarce budget, against those of its peers.
    #[default(1)]
    pub weight: u16,
    #[default(Share::percent(90))]
    pub min_resident: Share,
    #[default(AddedRss::Share(Share::percent(2)))]
    pub max_added_rss: AddedRss,
    /// `None` judges the width by where its threads and pages are.
    pub width: Option<Width>,
    pub replicates_tables: bool,
    pub pools_tables: bool,
}

impl ProcessSettings {
    pub fn is_managed(&self) -> bool {
        self.mode == Mode::Manage && !self.left_alone
    }
}

/// Shared by all processes that one rule matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuleBudget {
    pub rule: usize,
    /// Guaranteed, as far as its processes have hot memory.
    pub min_huge: Bytes,
    pub max_huge: Bytes,
}

/// How much a process may grow by having its holes filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddedRss {
    /// Of the anonymous memory that it would have without us.
    Share(Share),
    Bytes(Bytes),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pause {
    #[default]
    No,
    Until(Time),
    UntilResumed,
}
