//! Every key: its name, where it is kept and how it is spelled.

use std::time::Duration;

use toml::{Table, Value};

use crate::values::{
    Address, Count, CpuShare, Event, Events, Flag, Growth, HugeSize, OneOf, Optional, PathOrOff,
    PerSecond, Percent, Period, Syntax, Text,
};
use crate::{Config, FORMAT_VERSION, Rule};

pub(crate) struct Key<T> {
    pub name: &'static str,
    pub read: fn(&mut T, &Value) -> Result<(), String>,
    show: fn(&T) -> Option<Value>,
}

/// Each line is `"key" => field: Syntax,`, in `["table"]` sections or in none.
macro_rules! keys {
    ($([$table:literal] $($name:literal => $($field:ident).+: $syntax:expr,)*)+) => {
        &[$(($table, keys!($($name => $($field).+: $syntax,)*)),)+]
    };
    ($($name:literal => $($field:ident).+: $syntax:expr,)*) => {
        &[$(Key {
            name: $name,
            read: |owner, value| {
                owner.$($field).+ = $syntax.read(value)?;
                Ok(())
            },
            show: |owner| $syntax.show(&owner.$($field).+),
        },)*]
    };
}

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) const TABLES: &[(&str, &[Key<Config>])] = keys! {
    ["defaults"]
    "mode" => defaults.mode: OneOf,
    ["promotion"]
    "policy" => settings.promotion.policy: OneOf,
    "max_huge" => settings.promotion.max_huge: HugeSize,
    "rate" => settings.promotion.bytes_per_second: PerSecond,
    "min_resident" => defaults.min_resident: Percent,
    "max_added_rss" => defaults.max_added_rss: Growth,
    "min_overhead" => settings.promotion.min_overhead: Percent,
    "override_never" => settings.promotion.override_never: Flag,
    "reclaim" => settings.promotion.reclaim: Flag,
    "fault" => settings.promotion.fault: OneOf,
    "prezero_rate" => settings.promotion.zeroed_per_second: PerSecond,
    ["sampling"]
    "sampler" => mechanisms.sampler: OneOf,
    "window" => settings.sampling.window: Period(millis(50)..=millis(60_000)),
    "steady_interval" => settings.sampling.steady_interval: Period(millis(500)..=millis(3_600_000)),
    "max_cpu" => settings.sampling.max_cpu: CpuShare,
    "hot_pages" => settings.sampling.hot_pages: Count(1..=512),
    ["overhead"]
    "use_pmu" => mechanisms.use_pmu: Flag,
    "walk_events" => mechanisms.walk_events: Optional(Events),
    "walk_unit" => mechanisms.walk_unit: OneOf,
    "cycles_event" => mechanisms.cycles_event: Event,
    "cycles_per_walk" => settings.promotion.cycles_per_walk: Count(1..=10_000),
    ["bloat"]
    "high_watermark" => settings.bloat.high_watermark: Percent,
    "low_watermark" => settings.bloat.low_watermark: Percent,
    "psi_threshold" => settings.bloat.psi_threshold: Percent,
    "min_zero" => settings.bloat.min_zero: Percent,
    ["gigantic"]
    "enabled" => settings.gigantic.enabled: Flag,
    "compaction" => settings.gigantic.selection: OneOf,
    ["coalesce"]
    "enabled" => settings.coalesce.enabled: Flag,
    "rate" => settings.coalesce.bytes_per_second: PerSecond,
    ["page_tables"]
    "migrate" => settings.page_tables.migrate: Flag,
    "rate" => settings.page_tables.bytes_per_second: PerSecond,
    "replicate" => defaults.replicates_tables: Flag,
    "pool" => defaults.pools_tables: Flag,
    ["guests"]
    "listen" => guest_socket: PathOrOff,
    "table_quota" => settings.guests.table_quota: Percent,
    "gigantic" => settings.guests.gigantic: Flag,
    "trade" => settings.guests.trade: Flag,
    "trade_rate" => settings.guests.traded_per_second: PerSecond,
    ["hypervisor"]
    "port" => hypervisor_port: PathOrOff,
    "trade" => settings.hypervisor.trade: Flag,
    "zero_free" => settings.hypervisor.zero_free: Flag,
    "vcpu_groups" => settings.hypervisor.vcpu_groups: OneOf,
    ["metrics"]
    "listen" => metrics_address: Address,
};

pub(crate) const RULE: &[Key<Rule>] = keys! {
    "name" => name: Text::Name,
    "unit" => unit: Optional(Text::Unit),
    "cgroup" => cgroup: Optional(Text::Cgroup),
    "exe" => exe: Optional(Text::Pattern),
    "comm" => comm: Optional(Text::Comm),
    "cmdline" => cmdline: Optional(Text::Pattern),
    "user" => user: Optional(Text::User),
    "env" => env: Optional(Text::Variable),
    "pod" => pod: Optional(Text::Pattern),
    "container" => container: Optional(Text::Pattern),
    "qos" => qos: Optional(OneOf),
    "mode" => mode: Optional(OneOf),
    "max_huge" => max_huge: Optional(HugeSize),
    "min_huge" => min_huge: Optional(HugeSize),
    "weight" => weight: Optional(Count(1..=10_000)),
    "min_resident" => min_resident: Optional(Percent),
    "max_added_rss" => max_added_rss: Optional(Growth),
    "numa" => width: Optional(OneOf),
    "replicate_page_tables" => replicate_page_tables: Optional(Flag),
    "pool_page_tables" => pool_page_tables: Optional(Flag),
};

fn show<T>(keys: &[Key<T>], owner: &T) -> Value {
    Value::Table(
        keys.iter().filter_map(|key| Some((key.name.to_owned(), (key.show)(owner)?))).collect(),
    )
}

impl Config {
    /// The effective config, with every default spelled out. It reads back as the same config.
    pub fn to_table(&self) -> Table {
        let mut table = Table::from_iter([("version".to_owned(), FORMAT_VERSION.into())]);
        table.extend(TABLES.iter().map(|(name, keys)| ((*name).to_owned(), show(keys, self))));
        if !self.rules.is_empty() {
            table.insert(
                "rule".into(),
                Value::Array(self.rules.iter().map(|rule| show(RULE, rule)).collect()),
            );
        }
        table
    }
}
