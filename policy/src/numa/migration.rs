//! Keeps a process's page tables on the node of what they map (section 3.2 of vMitosis), and in a
//! guest brings those of a chosen process into the pool.

use hugepaged_types::{Level, NodeSet, Table, TableCensus, TableCursor, TableMove};

use crate::interface::Width;
use crate::model::{NumaPlacement, TableHomes};
use crate::prelude::*;

/// Tables in one request.
const BATCH: usize = 64;
/// Sweeps are at least this far apart, and counting tables uses at most 5% of a core.
const MIN_INTERVAL: Duration = Duration::from_millis(500);
const DUTY: DutyCycle = DutyCycle(20);
/// The time between sweeps with no sign that anything has moved. File pages can move unseen.
const STEADY_INTERVAL: Duration = Duration::from_secs(1800);
/// Small mappings and file pages often follow the rest, unseen. So after a move, intervals grow from
/// the shortest by this factor.
const FOLLOW_UP_FACTOR: u32 = 3;
const MIN_FOLLOW_UP: Duration = Duration::from_secs(2);

/// Within this time a process's tables may move so often each, on average.
const CHURN_PERIOD: Duration = Duration::from_secs(600);
const MAX_CHURN: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Locality {
    pub width: Width,
    pub tables: u64,
    /// The tables on the node that has the most of what they point to.
    pub local: u64,
    pub pooled: u64,
}

/// What may be done to a process's tables just now.
#[derive(Clone, Copy, Debug)]
struct Permissions {
    /// They may migrate to another node.
    migrate: bool,
    /// They may move into the pool, which has blocks on these nodes.
    pool: Option<NodeSet>,
}

impl Permissions {
    fn of(process: &ProcessState, host: &HostState) -> Self {
        let may_move = host.splits(process);
        Self {
            migrate: may_move && host.settings.page_tables.migrate,
            pool: (may_move && process.thp_override.pools_tables).then_some(host.pool_nodes),
        }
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
pub(crate) struct PageTableMigrator {
    pub locality: Option<Locality>,
    /// The process's placement as the last sweep began.
    swept: NumaPlacement,
    sweep: Option<Sweep>,
    earliest: Time,
    /// Sweeps in a row that moved none of the tables that they wanted to.
    failures: Failures,
    moved_at: Option<Time>,
    /// The tables that have moved since `churn_since`.
    churn: u64,
    churn_since: Time,
}

impl ProcessTask for PageTableMigrator {
    fn due(&self, process: &ProcessState, host: &HostState) -> Option<Time> {
        let homes = process.tables.as_ref()?;
        let (latest, width) = (homes.latest.as_ref()?, homes.width(process.settings.width));
        // A wide process's pages and threads move all the time, and its tables stay.
        let has_changed = self.locality.is_some_and(|locality| locality.width != width)
            || (width == Width::Thin && latest.has_moved_since(&self.swept));
        host.may_inspect(process).then(|| match &self.sweep {
            Some(sweep) if sweep.to_move.is_empty() => Time::ALWAYS,
            Some(_) => host.table_rate.ready_at(),
            None if has_changed => self.earliest,
            None => homes.next_sweep.max(self.earliest),
        })
    }

    fn poll(&mut self, cx: &mut ProcessContext<'_>) -> Option<Request> {
        let allowed = Permissions::of(cx.process, cx.host);
        let latest = cx.process.tables.as_ref()?.latest.as_ref()?;
        let sweep = self.sweep.get_or_insert_with(|| {
            self.swept = latest.clone();
            Sweep::default()
        });
        if !allowed.migrate && allowed.pool.is_none() && !sweep.to_move.is_empty() {
            *sweep = Sweep::default();
        }
        if sweep.to_move.is_empty() {
            return Some(Request::CountTables(sweep.cursor));
        }
        let request =
            if allowed.pool.is_some() { Request::PoolTables } else { Request::MigrateTables };
        Some(request(sweep.to_move.drain(..BATCH.min(sweep.to_move.len())).collect()))
    }

    fn on_reply(&mut self, done: &Completion<'_>, cx: &mut ProcessContext<'_>) {
        let ProcessContext { process, host, out } = cx;
        let (now, allowed) = (host.now, Permissions::of(process, host));
        if allowed.pool.is_some() {
            out.announce(Change::PageTables);
        }
        let Some(homes) = &mut process.tables else { return };
        let width = homes.width(process.settings.width);
        match done.reply {
            Reply::Tables(census) => self.counted(census, done.took, width, allowed, now),
            Reply::TablesMoved(result) => {
                host.table_rate
                    .spend(Bytes::pages(result.tables + result.refusals.len() as u64), now);
                self.churn += result.tables;
                if let Some(sweep) = &mut self.sweep {
                    sweep.moved += result.tables;
                }
                let to_pool = matches!(done.request, Request::PoolTables(_));
                out.emit(Notice::TablesMoved {
                    process: process.id,
                    result: result.clone(),
                    to_pool,
                });
            }
            _ => {
                self.sweep = None;
                self.earliest = now + self.failures.add();
            }
        }
        if let Some(sweep) = self.sweep.take_if(|it| it.is_counted && it.to_move.is_empty()) {
            self.end_sweep(&sweep, width, homes, now);
        }
    }
}

impl PageTableMigrator {
    fn counted(
        &mut self,
        census: &TableCensus,
        took: Duration,
        width: Width,
        allowed: Permissions,
        now: Time,
    ) {
        if now.since(self.churn_since) >= CHURN_PERIOD {
            self.churn = 0;
            self.churn_since = now;
        }
        let is_churning = self.locality.is_some_and(|last| self.churn > last.tables * MAX_CHURN);
        let may_migrate = allowed.migrate && width == Width::Thin;
        let Some(sweep) = &mut self.sweep else { return };
        for table in &census.tables {
            sweep.tables += u64::from(table.count);
            sweep.local += u64::from(table.count) * u64::from(table.children_here >= table.most.1);
            sweep.pooled += u64::from(table.count) * u64::from(table.is_pooled);
            let to = destination(table).filter(|_| may_migrate).unwrap_or(table.node);
            sweep.homes.insert(to);
            if to == table.node && (table.is_pooled || allowed.pool.is_none()) {
                continue;
            }
            // The table's children may be about to move, unless moving them has failed.
            let is_next = sweep.lowest.is_none_or(|lowest| table.level <= lowest.max(Level::Pte));
            sweep.lowest = Some(sweep.lowest.unwrap_or(table.level).min(table.level));
            let is_ready = is_next || self.failures.any() || to == table.node;
            if is_ready && !is_churning && allowed.pool.is_none_or(|nodes| nodes.contains(to)) {
                sweep.to_move.push(TableMove { address: table.address, level: table.level, to });
            }
        }
        sweep.to_move.dedup();
        sweep.cost += took;
        sweep.cursor = census.next.unwrap_or(sweep.cursor);
        sweep.is_counted = census.next.is_none();
    }

    fn end_sweep(&mut self, sweep: &Sweep, width: Width, homes: &mut TableHomes, now: Time) {
        let Sweep { tables, local, pooled, .. } = *sweep;
        self.locality = Some(Locality { width, tables, local, pooled });
        self.earliest = now + MIN_INTERVAL.max(DUTY.idle_after(sweep.cost));
        homes.pool_nodes = sweep.homes;
        if sweep.lowest.is_some() && sweep.moved == 0 {
            homes.next_sweep = now + self.failures.add().min(CHURN_PERIOD);
            return;
        }
        self.failures.reset();
        if sweep.moved > 0 {
            self.moved_at = Some(now);
        }
        let wait = self.moved_at.map_or(STEADY_INTERVAL, |at| now.since(at) * FOLLOW_UP_FACTOR);
        homes.next_sweep = match sweep.lowest {
            None => now + wait.clamp(MIN_FOLLOW_UP, STEADY_INTERVAL),
            Some(_) => now,
        };
    }
}
