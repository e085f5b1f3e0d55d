//! Reads what rules can match about a process.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, TryRecvError};
use std::time::{Duration, Instant};

use hugepaged_api::spell_invalid_bytes;
use hugepaged_config::{CONTAINER_LOGS, Container, Environment, PodNames, ProcessInfo};
use hugepaged_kernel::Identity;
use hugepaged_kernel::host::{Membership, User};
use nix::unistd::Uid;
use procfs::process::Stat;

use crate::worker::Worker;

const MAX_CMDLINE_BYTES: u64 = 128 << 10;
const MAX_ENVIRON_BYTES: u64 = 1 << 20;
const CMDLINE_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_CACHED_USERS: usize = 4096;
const POD_NAMES_MIN_AGE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub info: ProcessInfo,
    pub membership: Membership,
    /// The user who may see the process: root if the process is not dumpable, as in procfs.
    pub owner: u32,
    pub parent: i32,
}

/// Reading a command line takes the process's mmap lock, so one stuck process could stop all
/// discovery. A worker reads the command line, and a later scan picks up a late result.
#[derive(Default)]
pub struct CmdlineRead(Option<Receiver<(String, Environment)>>);

fn read_block(pid: i32, name: &str, limit: u64) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(format!("/proc/{pid}/{name}")).ok()?.take(limit).read_to_end(&mut bytes).ok()?;
    Some(spell_invalid_bytes(&bytes))
}

/// The thread for the next read. Reads that hang keep theirs.
#[derive(Default)]
struct CmdlineReader {
    idle: Option<Worker>,
    /// Each read under way holds a clone.
    reads: Arc<()>,
    max_hung_reads: usize,
}

impl CmdlineReader {
    fn take(&mut self) -> Option<Worker> {
        let may_start = Arc::strong_count(&self.reads) <= self.max_hung_reads;
        match self.idle.take() {
            None if may_start => Worker::start().ok(),
            idle => idle,
        }
    }
}

impl CmdlineRead {
    /// Reads the environment too, which takes the same lock, if any `variables` are wanted.
    fn poll(
        &mut self,
        pid: i32,
        variables: BTreeSet<String>,
        reader: &mut CmdlineReader,
    ) -> Option<(String, Environment)> {
        if let Some(late) = &self.0 {
            let result = late.try_recv();
            if result != Err(TryRecvError::Empty) {
                self.0 = None;
            }
            return result.ok();
        }
        let thread = reader.take()?;
        let read = Arc::clone(&reader.reads);
        let (done, pending) = mpsc::channel();
        thread.run(move || {
            let _under_way = read;
            let Some(cmdline) = read_block(pid, "cmdline", MAX_CMDLINE_BYTES) else { return };
            let block =
                variables.first().and_then(|_| read_block(pid, "environ", MAX_ENVIRON_BYTES));
            let env = block.map(|block| Environment::pick(&block, &variables));
            let _ = done.send((cmdline, env.unwrap_or_default()));
        });
        let result = pending.recv_timeout(CMDLINE_TIMEOUT);
        if result == Err(RecvTimeoutError::Timeout) {
            // The stuck read keeps this thread, and the next gets another.
            self.0 = Some(pending);
        } else {
            reader.idle = Some(thread);
        }
        result.ok()
    }
}

/// `None` if it cannot be read now. To take that for no cgroup would lift the process's limit.
pub fn membership(pid: i32) -> Option<Membership> {
    match fs::read(format!("/proc/{pid}/cgroup")) {
        // A kernel without cgroups has no such file.
        Err(error) if error.kind() != ErrorKind::NotFound => None,
        text => Some(Membership::parse(&spell_invalid_bytes(&text.unwrap_or_default()))),
    }
}

#[derive(Default)]
pub struct Describer {
    cmdline_reader: CmdlineReader,
    /// The environment variables that rules ask about.
    pub variables: BTreeSet<String>,
    user_names: HashMap<u32, Option<String>>,
    /// Pod and container names, by container ID.
    pod_names: HashMap<String, PodNames>,
    pod_names_read_at: Option<Instant>,
}

impl Describer {
    pub fn start(max_hung_reads: usize) -> Self {
        let idle = Worker::start().ok();
        let cmdline_reader = CmdlineReader { idle, reads: Arc::default(), max_hung_reads };
        Self { cmdline_reader, ..Self::default() }
    }

    pub fn has_all_variables(&self, env: &Environment) -> bool {
        env.covers(self.variables.iter().map(String::as_str))
    }

    /// `None` if the process has gone, or does not answer yet. A process that sets its title
    /// overwrites its environment, so one that was read `earlier` stands.
    pub fn describe(
        &mut self,
        stat: &Stat,
        cmdline: &mut CmdlineRead,
        earlier: Option<Environment>,
    ) -> Option<Description> {
        let tid = Identity::thread_of(stat);
        let path = |file: &str| format!("/proc/{tid}/{file}");
        let mut env = earlier.unwrap_or_default();
        let (cmdline, more) =
            cmdline.poll(tid, env.lacking(&self.variables), &mut self.cmdline_reader)?;
        env.extend(more);
        let comm = fs::read(format!("/proc/{}/comm", stat.pid)).ok()?;
        let exe = fs::read_link(path("exe")).unwrap_or_default();
        let exe = exe.as_os_str().as_bytes();
        let membership = membership(tid)?;
        let uid = fs::metadata(path("")).ok()?.uid();
        Some(Description {
            info: ProcessInfo {
                comm: spell_invalid_bytes(comm.strip_suffix(b"\n").unwrap_or(&comm)),
                // An upgrade replaces the file under a running process.
                exe: spell_invalid_bytes(exe.strip_suffix(b" (deleted)").unwrap_or(exe)),
                cmdline: cmdline.trim_end_matches('\0').replace('\0', " "),
                uid,
                user: self.user_name(uid),
                cgroup: membership.path.clone(),
                pod_names: self.pod_names(&membership.path),
                env,
            },
            membership,
            parent: stat.ppid,
            owner: fs::metadata(path("stat")).ok()?.uid(),
        })
    }

    fn pod_names(&mut self, cgroup: &str) -> Option<PodNames> {
        let Container { id: Some(id), pod: Some(_) } = Container::of(cgroup) else { return None };
        if !self.pod_names.contains_key(id)
            && self.pod_names_read_at.is_none_or(|at| at.elapsed() >= POD_NAMES_MIN_AGE)
        {
            let links = fs::read_dir(CONTAINER_LOGS).into_iter().flatten().flatten();
            let names = links.filter_map(|link| {
                PodNames::of_log(link.file_name().to_str()?).map(|(id, names)| (id.into(), names))
            });
            self.pod_names = names.collect();
            self.pod_names_read_at = Some(Instant::now());
        }
        self.pod_names.get(id).cloned()
    }

    fn user_name(&mut self, uid: u32) -> Option<String> {
        if self.user_names.len() >= MAX_CACHED_USERS {
            self.user_names.clear();
        }
        let look_up = || User::find(Uid::from_raw(uid)).map(|user| user.name);
        self.user_names.entry(uid).or_insert_with(look_up).clone()
    }
}
