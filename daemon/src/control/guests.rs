//! A virtual machine, as `ps` and `explain` show it.

use hugepaged_api as api;
use hugepaged_policy::GuestReport;
use hugepaged_types::{GuestCensus, Named, TablePlacement};

use crate::process_table::Entry;
use crate::telemetry::accounting::local_tables;

fn second_level(census: &GuestCensus) -> api::SecondLevel {
    let (local_tables, tables) = local_tables(census);
    api::SecondLevel {
        placement: match census.placement {
            TablePlacement::Anywhere => "anywhere".into(),
            TablePlacement::On(node) => format!("node {node}"),
            TablePlacement::Replicated => "replicated".into(),
        },
        tables,
        local_tables,
        root_nodes: (census.shares.iter().filter(|share| share.roots > 0))
            .map(|share| share.node.0.into())
            .collect(),
    }
}

pub fn describe(guest: &GuestReport, entry: &Entry) -> api::Guest {
    let trades = guest.census.iter().flat_map(|census| census.trades.by_outcome());
    api::Guest {
        vcpus: guest.vcpus.into(),
        ram_bytes: guest.ram.0,
        table_block_bytes: guest.table_blocks.0,
        huge_table_block_bytes: guest.huge_table_blocks.0,
        second_level: guest.census.as_ref().map(second_level),
        trades: trades.map(|(outcome, count)| (outcome.into(), count)).collect(),
        refusals: entry.guest_refusals.iter().map(|(why, &n)| (why.name().into(), n)).collect(),
    }
}
