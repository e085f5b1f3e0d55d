//! Keeps a process's page tables on the node of what they map (section 3.2 of vMitosis), and in a
//! guest brings those of a chosen process into the pool.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use hugepaged_types::{
    Level, Node, NodeSet, Region, Request, ScanResult, Table, TableCensus, TableCursor, TableMove,
    TablesMoved,
};

use crate::backoff::cool_down;
use crate::{Time, Width};

/// Tables in one order.
const BATCH: usize = 64;
/// A sweep waits at least this long, and this many times as long as the last census took.
const MIN_REST: Duration = Duration::from_millis(500);
const REST_FACTOR: u32 = 20;
/// With no sign that anything has moved. File pages can move unseen.
const STEADY_REST: Duration = Duration::from_secs(1800);
/// Small mappings and file pages often follow the rest, unseen. So after a move, rests grow from
/// the shortest by this factor.
const FOLLOW_UP_FACTOR: u32 = 3;
const MIN_FOLLOW_UP: Duration = Duration::from_secs(2);
/// A process counts as running on a node for this long after it was seen there.
pub(crate) const THREAD_MEMORY: Duration = Duration::from_secs(20);
/// Within this time a process's tables may move so often each, on average.
const CHURN_PERIOD: Duration = Duration::from_secs(600);
const MAX_CHURN: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Locality {
    pub width: Width,
    pub tables: u64,
    /// Those on a node that no other beats in children.
    pub local: u64,
    pub pooled: u64,
}

/// What may be done to a process's tables just now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Leave {
    /// To another node.
    pub migrate: bool,
    /// Into the pool, which has blocks on these nodes.
    pub pool: Option<NodeSet>,
}

/// Where a process runs, and how many of its regions each node has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Whereabouts {
    /// When a thread was last seen on each node.
    ran_on: BTreeMap<Node, Time>,
    memory_allowed: NodeSet,
    regions: BTreeMap<Node, u64>,
}

impl Whereabouts {
    fn width(&self) -> Width {
        let most = self.regions.values().copied().max().unwrap_or(0);
        let is_spread = most * 10 < self.regions.values().sum::<u64>() * 9;
        if is_spread && self.ran_on.len() > 1 && self.memory_allowed.count() > 1 {
            Width::Wide
        } else {
            Width::Thin
        }
    }

    /// Growth and shrinking alone do not count: a new table is made where its first page is.
    fn has_moved_since(&self, earlier: &Self) -> bool {
        let gains_on = |first: &Self, second: &Self| {
            first.regions.iter().any(|(node, count)| count > second.regions.get(node).unwrap_or(&0))
        };
        (gains_on(self, earlier) && gains_on(earlier, self))
            || self.memory_allowed != earlier.memory_allowed
            || !self.ran_on.keys().eq(earlier.ran_on.keys())
    }
}

/// A clear majority, so that a table between two nodes stays where it is.
fn destination(table: &Table) -> Option<Node> {
    let (node, children) = table.most;
    let is_clear = u32::from(children) * 5 >= u32::from(table.children) * 3 && children > 0;
    (is_clear && node != table.node).then_some(node)
}

#[derive(Debug, Default)]
struct Sweep {
    cursor: TableCursor,
    is_counted: bool,
    tables: u64,
    local: u64,
    pooled: u64,
    homes: NodeSet,
    /// The lowest level at which a table was out of place.
    lowest: Option<Level>,
    to_move: Vec<TableMove>,
    moved: u64,
    cost: Duration,
}

#[derive(Debug, Default)]
pub(crate) struct TableKeeper {
    pub locality: Option<Locality>,
    /// Where its tables belong, and so want a pool.
    pub pool_nodes: NodeSet,
    /// By the scan pass under way, by the last one, and as the last sweep began.
    gathering: Whereabouts,
    latest: Option<Whereabouts>,
    swept: Whereabouts,
    sweep: Option<Sweep>,
    earliest: Time,
    next_sweep: Time,
    /// Sweeps on end that moved none of the tables that they wanted to.
    fruitless: u8,
    moved_at: Option<Time>,
    churn: u64,
    churn_since: Time,
}

impl TableKeeper {
    pub fn note(&mut self, scan: &ScanResult, now: Time) {
        if scan.span.start == Region::FIRST {
            self.gathering = Whereabouts::default();
        }
        for node in scan.regions.iter().filter_map(|sample| sample.node) {
            *self.gathering.regions.entry(node).or_default() += 1;
        }
        if scan.span.end == Region::END {
            let mut latest = mem::take(&mut self.gathering);
            latest.memory_allowed = scan.footprint.memory_allowed;
            latest.ran_on = self.latest.take().map(|last| last.ran_on).unwrap_or_default();
            latest.ran_on.extend(scan.footprint.running_on.nodes().map(|node| (node, now)));
            latest.ran_on.retain(|_, last_seen| now.since(*last_seen) < THREAD_MEMORY);
            self.latest = Some(latest);
        }
    }

    pub fn look_again(&mut self) {
        self.next_sweep = Time::default();
    }

    pub fn width(&self, rule: Option<Width>) -> Width {
        rule.or(self.latest.as_ref().map(Whereabouts::width)).unwrap_or(Width::Thin)
    }

    /// `may_copy_at` is when the rate allows the next migration.
    pub fn due(&self, rule: Option<Width>, may_copy_at: Time) -> Option<Time> {
        let (latest, width) = (self.latest.as_ref()?, self.width(rule));
        // A wide process's pages and threads move all the time, and its tables stay.
        let has_changed = self.locality.is_some_and(|locality| locality.width != width)
            || (width == Width::Thin && latest.has_moved_since(&self.swept));
        Some(match &self.sweep {
            Some(sweep) if sweep.to_move.is_empty() => Time::default(),
            Some(_) => may_copy_at,
            None if has_changed => self.earliest,
            None => self.next_sweep.max(self.earliest),
        })
    }

    /// To be called when due.
    pub fn request(&mut self, leave: Leave) -> Request {
        let sweep = self.sweep.get_or_insert_with(|| {
            self.swept = self.latest.clone().unwrap_or_default();
            Sweep::default()
        });
        if !leave.migrate && leave.pool.is_none() && !sweep.to_move.is_empty() {
            *sweep = Sweep::default();
        }
        if sweep.to_move.is_empty() {
            return Request::CountTables(sweep.cursor);
        }
        let moves = sweep.to_move.drain(..BATCH.min(sweep.to_move.len())).collect();
        if leave.pool.is_some() {
            Request::PoolTables(moves)
        } else {
            Request::MigrateTables(moves)
        }
    }

    pub fn counted(
        &mut self,
        census: &TableCensus,
        took: Duration,
        rule: Option<Width>,
        leave: Leave,
        now: Time,
    ) {
        if now.since(self.churn_since) >= CHURN_PERIOD {
            (self.churn, self.churn_since) = (0, now);
        }
        let is_restless = self.locality.is_some_and(|last| self.churn > last.tables * MAX_CHURN);
        let may_migrate = leave.migrate && self.width(rule) == Width::Thin;
        let Some(sweep) = &mut self.sweep else { return };
        for table in &census.tables {
            sweep.tables += u64::from(table.count);
            sweep.local += u64::from(table.count) * u64::from(table.children_here == table.most.1);
            sweep.pooled += u64::from(table.count) * u64::from(table.is_pooled);
            let to = destination(table).filter(|_| may_migrate).unwrap_or(table.node);
            sweep.homes.insert(to);
            if to == table.node && (table.is_pooled || leave.pool.is_none()) {
                continue;
            }
            // Its children may be about to move, unless that was tried in vain.
            let is_next = sweep.lowest.is_none_or(|lowest| table.level <= lowest.max(Level::Pte));
            sweep.lowest = Some(sweep.lowest.unwrap_or(table.level).min(table.level));
            let is_ready = is_next || self.fruitless > 0 || to == table.node;
            if is_ready && !is_restless && leave.pool.is_none_or(|nodes| nodes.contains(to)) {
                sweep.to_move.push(TableMove { address: table.address, level: table.level, to });
            }
        }
        sweep.to_move.dedup();
        sweep.cost += took;
        (sweep.cursor, sweep.is_counted) =
            (census.next.unwrap_or(sweep.cursor), census.next.is_none());
        self.end_sweep(rule, now);
    }

    pub fn moved(&mut self, result: &TablesMoved, rule: Option<Width>, now: Time) {
        self.churn += result.tables;
        self.sweep.iter_mut().for_each(|sweep| sweep.moved += result.tables);
        self.end_sweep(rule, now);
    }

    pub fn abandon(&mut self, now: Time) {
        self.sweep = None;
        self.fruitless = self.fruitless.saturating_add(1);
        self.earliest = now + cool_down(self.fruitless);
    }

    fn end_sweep(&mut self, rule: Option<Width>, now: Time) {
        let Some(sweep) = self.sweep.take_if(|sweep| sweep.is_counted && sweep.to_move.is_empty())
        else {
            return;
        };
        let Sweep { tables, local, pooled, .. } = sweep;
        self.locality = Some(Locality { width: self.width(rule), tables, local, pooled });
        self.pool_nodes = sweep.homes;
        let was_in_vain = sweep.lowest.is_some() && sweep.moved == 0;
        self.fruitless = if was_in_vain { self.fruitless.saturating_add(1) } else { 0 };
        self.earliest = now + MIN_REST.max(sweep.cost * REST_FACTOR);
        if sweep.moved > 0 {
            self.moved_at = Some(now);
        }
        let rest = self.moved_at.map_or(STEADY_REST, |at| now.since(at) * FOLLOW_UP_FACTOR);
        self.next_sweep = match sweep.lowest {
            None => now + rest.clamp(MIN_FOLLOW_UP, STEADY_REST),
            Some(_) if was_in_vain => now + cool_down(self.fruitless).min(CHURN_PERIOD),
            Some(_) => now,
        };
    }
}
