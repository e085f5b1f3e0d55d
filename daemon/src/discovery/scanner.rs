//! The discovery thread: scans procfs, and reports what has changed since the last scan.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use hugepaged_config::{Environment, Scope};
use hugepaged_kernel::claims::Claims;
use hugepaged_kernel::{Identity, exit};
use hugepaged_types::{Bytes, ProcessId, Share};
use procfs::process::Stat;
use tokio::net::unix::pipe;

use super::churn::Churn;
use super::description::{self, CmdlineRead, Describer, Description};
use super::listing::{self, Listing, Quota};
use super::pace::{Pace, STARTUP_PERIOD};
use super::tree::{ProcessTree, children_of};
use crate::cpu_meter::timed;
use crate::mailbox::Mailbox;

/// A smaller process cannot fill one huge page.
const MIN_RESIDENT: Bytes = Bytes::REGION;
const DESCRIPTION_MAX_AGE: Duration = Duration::from_secs(30);
/// Each read of a command line that hangs keeps a thread, and a scoped run has few.
const SCOPED_HUNG_READS: usize = 4;

pub enum Change {
    Described {
        id: ProcessId,
        identity: Identity,
        stack_start: u64,
        scope: Scope,
        description: Box<Description>,
    },
    Resized(ProcessId, Bytes),
    /// The bytes a second that it faults in and gives up again, or zero if that is little.
    Churn(ProcessId, Bytes),
    /// Whether it has stopped using CPU time. This may be repeated.
    Idle(ProcessId, bool),
    Gone(ProcessId),
}

pub struct Scan {
    pub changes: Vec<Change>,
    /// A scoped run has no process left.
    pub all_exited: bool,
    /// A pidfd of a scoped run's oldest process, sent once for each such process.
    pub oldest: Option<OwnedFd>,
    /// The command has ended, and only the daemon keeps the caller's stderr from closing.
    pub has_left_stderr: bool,
}

enum Command {
    Scan,
    Forget(ProcessId),
    Managing(bool),
    Budget(Share),
    Variables(BTreeSet<String>),
    SharesMemory(i32, bool),
}

#[derive(Clone)]
pub struct Discovery(mpsc::Sender<Command>);

impl Discovery {
    /// Scans `tree`, or else every process, from the first [`Self::scan_now`].
    pub fn start(
        tree: Option<ProcessTree>,
        claims: Option<Claims>,
        mailbox: Mailbox<Scan>,
    ) -> Self {
        let (commands, inbox) = mpsc::channel();
        let describer =
            Describer::start(if tree.is_some() { SCOPED_HUNG_READS } else { usize::MAX });
        let scanner = Scanner { tree, claims, describer, ..Scanner::default() };
        thread::spawn(move || scanner.run(&inbox, &mailbox));
        Self(commands)
    }

    pub fn scan_now(&self) {
        let _ = self.0.send(Command::Scan);
    }

    /// Scans when a process exits, so that a run ends with its last process, not an interval later.
    pub fn scan_on_exit(&self, pidfd: OwnedFd) {
        let discovery = self.clone();
        if let Ok(pidfd) = pipe::Receiver::from_owned_fd_unchecked(pidfd) {
            tokio::spawn(async move {
                let _ = pidfd.readable().await;
                discovery.scan_now();
            });
        }
    }

    /// While no process is managed, changes may be noticed later.
    pub fn set_managing(&self, is_managing: bool) {
        let _ = self.0.send(Command::Managing(is_managing));
    }

    /// `budget` is the share of a core for all monitoring.
    pub fn set_budget(&self, budget: Share) {
        let _ = self.0.send(Command::Budget(budget));
    }

    /// The environment variables that rules ask about. A change has every process read again.
    pub fn set_variables(&self, names: BTreeSet<String>) {
        let _ = self.0.send(Command::Variables(names));
    }

    /// The forks of a process with shared memory map that too, so they count however small they are.
    pub fn set_shares_memory(&self, id: ProcessId, shares: bool) {
        let _ = self.0.send(Command::SharesMemory(id.pid, shares));
    }

    /// Reports that an address space is gone, so that whatever has its PID counts as new.
    pub fn forget(&self, id: ProcessId) {
        let _ = self.0.send(Command::Forget(id));
    }
}

struct KnownProcess {
    id: ProcessId,
    identity: Identity,
    found_at: Instant,
    comm: String,
    resident: Bytes,
    /// As last reported.
    is_idle: bool,
    description: Option<(Description, Instant)>,
    cmdline: CmdlineRead,
    churn: Churn,
}

#[derive(Default)]
struct Scanner {
    tree: Option<ProcessTree>,
    claims: Option<Claims>,
    listing: Listing,
    pace: Pace,
    known: HashMap<i32, KnownProcess>,
    sharing_memory: HashSet<i32>,
    generation: u64,
    describer: Describer,
}

impl Scanner {
    fn run(mut self, inbox: &mpsc::Receiver<Command>, mailbox: &Mailbox<Scan>) {
        // Until the first `scan_now`, a command's process is still the launcher.
        if !self.wait(inbox, Duration::MAX) {
            return;
        }
        let started = Instant::now();
        loop {
            let (scan, cost) = timed(|| self.scan());
            if scan.all_exited {
                // The daemon exits on this message, and the subscription to forks must end first.
                drop(self);
                mailbox.send(scan);
                return;
            }
            let has_changes =
                !scan.changes.is_empty() || scan.oldest.is_some() || scan.has_left_stderr;
            if has_changes && !mailbox.send(scan) {
                return;
            }
            let scoped_for = self.tree.is_some().then(|| started.elapsed());
            let interval = self.pace.interval_after(cost, self.listing.len(), scoped_for);
            if !self.wait(inbox, interval) {
                return;
            }
        }
    }

    /// Returns true when the next scan is due, and false once the daemon has gone.
    fn wait(&mut self, inbox: &mpsc::Receiver<Command>, duration: Duration) -> bool {
        let began = Instant::now();
        loop {
            match inbox.recv_timeout(duration.saturating_sub(began.elapsed())) {
                Ok(Command::Forget(id)) => self.forget(id),
                Ok(Command::Managing(is_managing)) => self.pace.is_managing = is_managing,
                Ok(Command::Budget(budget)) => self.pace.budget = budget,
                Ok(Command::Variables(names)) if names == self.describer.variables => {}
                Ok(Command::Variables(names)) => {
                    self.describer.variables = names;
                    self.listing.read_all_next();
                    return true;
                }
                Ok(Command::SharesMemory(pid, true)) => {
                    self.sharing_memory.insert(pid);
                    children_of(pid).into_iter().for_each(|child| self.listing.read_next(child));
                }
                Ok(Command::SharesMemory(pid, false)) => _ = self.sharing_memory.remove(&pid),
                Ok(Command::Scan) => {
                    self.listing.read_all_next();
                    return true;
                }
                Err(RecvTimeoutError::Timeout) => return true,
                Err(RecvTimeoutError::Disconnected) => return false,
            }
        }
    }

    fn forget(&mut self, id: ProcessId) {
        if self.known.get(&id.pid).is_some_and(|known| known.id == id) {
            self.known.remove(&id.pid);
            self.listing.read_next(id.pid);
        }
    }

    /// Returns the PIDs to read, and those to take as unchanged.
    fn list(&mut self) -> (Vec<i32>, BTreeSet<i32>) {
        let pids: Vec<_> = match &self.tree {
            Some(tree) => tree.pids().collect(),
            None => listing::pids().collect(),
        };
        let clocks = pids.into_iter().map(|pid| (pid, listing::cpu_time(pid)));
        let is_scoped = self.tree.is_some();
        let quota =
            if is_scoped || self.pace.is_managing { Quota::MANAGING } else { Quota::OBSERVING };
        let is_tracked = |pid| is_scoped || self.known.contains_key(&pid);
        self.listing.partition(clocks, is_tracked, quota, Instant::now())
    }

    fn scan(&mut self) -> Scan {
        let (due, mut unchanged) = self.list();
        let mut stats = match &mut self.tree {
            Some(tree) => tree.update(&mut unchanged, self.claims.as_ref()),
            None => due.iter().filter_map(|&pid| listing::read_stat(pid, &mut unchanged)).collect(),
        };
        for unread in due.into_iter().filter(|pid| unchanged.contains(pid)) {
            self.listing.read_next(unread);
        }
        let mut earlier: HashMap<_, _> =
            self.known.extract_if(|pid, _| !unchanged.contains(pid)).collect();
        let all_exited = self.tree.as_ref().is_some_and(ProcessTree::has_ended);
        let oldest = self.tree.as_mut().and_then(ProcessTree::watch_oldest);
        let has_left_stderr = self.tree.as_mut().is_some_and(ProcessTree::has_left_stderr);
        stats.sort_by_key(|stat| (stat.starttime, stat.pid));

        let mut changes = Vec::new();
        for stat in stats {
            let identity = Identity::of(&stat);
            let known = match earlier.remove(&stat.pid) {
                Some(known) if known.identity == identity => Some(known),
                replaced => {
                    changes.extend(replaced.map(|known| Change::Gone(known.id)));
                    None
                }
            };
            let Some(mut known) = known.or_else(|| self.admit(&stat, identity)) else { continue };
            if self.is_ours(&stat) {
                self.refresh(&mut known, stat, &mut changes);
                self.known.insert(identity.pid, known);
            } else {
                self.listing.read_next(stat.pid);
                changes.extend(known.description.map(|_| Change::Gone(known.id)));
            }
        }
        changes.extend(earlier.values().map(|known| Change::Gone(known.id)));
        for (&pid, known) in &mut self.known {
            if known.is_idle != self.listing.is_idle(pid) {
                known.is_idle = !known.is_idle;
                changes.push(Change::Idle(known.id, known.is_idle));
            }
        }
        Scan { changes, all_exited, oldest, has_left_stderr }
    }

    fn admit(&mut self, stat: &Stat, identity: Identity) -> Option<KnownProcess> {
        let is_given = self.tree.as_ref().is_some_and(|tree| tree.is_root(stat));
        let is_mapper = !identity.has_execed && self.sharing_memory.contains(&stat.ppid);
        if (Bytes::pages(stat.rss) < MIN_RESIDENT && !is_given && !is_mapper)
            || identity.borrows_memory_of(stat.ppid)
            // An exiting process's identity changes as it drops its mm, so it looks new.
            || exit::is_exiting(stat.pid)
        {
            return None;
        }
        self.generation += 1;
        Some(KnownProcess {
            id: ProcessId { generation: self.generation, pid: stat.pid },
            identity,
            found_at: Instant::now(),
            comm: String::new(),
            resident: Bytes::ZERO,
            is_idle: false,
            description: None,
            cmdline: CmdlineRead::default(),
            churn: Churn::new(stat.minflt, Bytes::pages(stat.rss), Instant::now()),
        })
    }

    fn is_ours(&self, stat: &Stat) -> bool {
        stat.pid.cast_unsigned() != std::process::id()
            && !self.claims.as_ref().is_some_and(|claims| claims.is_claimed_by_another(stat.pid))
    }

    /// A fork that has not called `exec` has its parent's.
    fn earlier_environment(&self, known: &KnownProcess, parent: i32) -> Option<Environment> {
        let forked_from =
            self.known.get(&parent).filter(|it| known.identity.is_fork_of(&it.identity));
        let (description, _) = forked_from.unwrap_or(known).description.as_ref()?;
        Some(description.info.env.clone())
    }

    fn refresh(&mut self, known: &mut KnownProcess, stat: Stat, changes: &mut Vec<Change>) {
        let is_due = known.description.as_ref().is_none_or(|(description, read_at)| {
            known.comm != stat.comm
                || description::membership(Identity::thread_of(&stat))
                    .is_none_or(|now| now != description.membership)
                || !self.describer.has_all_variables(&description.info.env)
                || known.found_at.elapsed() < STARTUP_PERIOD
                || read_at.elapsed() > DESCRIPTION_MAX_AGE
        });
        let is_new = known.description.is_none();
        let env = self.earlier_environment(known, stat.ppid);
        if is_due && let Some(description) = self.describer.describe(&stat, &mut known.cmdline, env)
        {
            if known.description.as_ref().is_none_or(|(earlier, _)| *earlier != description) {
                let scope = self
                    .tree
                    .as_mut()
                    .map_or(Scope::Service, |tree| tree.scope_of(&stat, &description));
                changes.push(Change::Described {
                    id: known.id,
                    identity: known.identity,
                    stack_start: stat.startstack,
                    scope,
                    description: Box::new(description.clone()),
                });
            }
            known.description = Some((description, Instant::now()));
            known.comm = stat.comm;
            // The engine may not have known the process yet, as while it was ignored.
            changes.extend(known.is_idle.then_some(Change::Idle(known.id, true)));
        } else if is_due {
            self.listing.read_next(stat.pid);
        }
        let resident = Bytes::pages(stat.rss);
        let churn = known.churn.update(stat.minflt, resident, Instant::now());
        changes.extend(churn.map(|rate| Change::Churn(known.id, rate)));
        if is_new || resident.0.abs_diff(known.resident.0) >= Bytes::REGION.0 {
            known.resident = resident;
            changes.push(Change::Resized(known.id, resident));
        }
    }
}
