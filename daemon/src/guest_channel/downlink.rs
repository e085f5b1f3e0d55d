//! The host's end of the channel. QEMU connects for its guest, so the peer's PID says whose RAM a
//! message is about, whatever the guest claims.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use hugepaged_policy::GuestRefusal;
use hugepaged_types::{Node, ProcessId};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::task::AbortHandle;
use tokio::time::sleep;

use super::protocol::{self, GuestMessage, MAX_LINE_BYTES};
use crate::context::Context;
use crate::health::{Health, HealthCondition};
use crate::mailbox::Mailbox;
use crate::unix_socket::Listener;

/// A guest may send one line in each interval, and `BURST` lines at once.
const LINE_INTERVAL: Duration = Duration::from_millis(250);
const BURST: u32 = 8;
/// Anybody may connect, so this bounds what that costs.
const ACCEPT_INTERVAL: Duration = Duration::from_millis(5);

/// A line from a guest, or why the line was refused.
pub type Received = (ProcessId, Result<GuestMessage, GuestRefusal>);

/// Aborts its task when it is dropped.
struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct Connection {
    _reading: Task,
    answers: OwnedWriteHalf,
}

struct Server {
    path: PathBuf,
    _accepting: Task,
    /// At most one connection for each guest.
    connections: BTreeMap<ProcessId, Connection>,
}

pub struct Downlink {
    server: Option<Server>,
    connected: Mailbox<UnixStream>,
    received: Mailbox<Received>,
}

async fn accept(listener: Listener, mailbox: Mailbox<UnixStream>) {
    loop {
        mailbox.send(listener.accept().await);
        sleep(ACCEPT_INTERVAL).await;
    }
}

async fn read(stream: OwnedReadHalf, id: ProcessId, mailbox: Mailbox<Received>) {
    let mut reader = BufReader::new(stream);
    let mut charged_until = Instant::now();
    loop {
        let mut line = Vec::new();
        let mut limited = (&mut reader).take(MAX_LINE_BYTES as u64);
        if !matches!(limited.read_until(b'\n', &mut line).await, Ok(1..)) {
            return;
        }
        let is_flooding = charged_until >= Instant::now() + LINE_INTERVAL * BURST;
        let message = if is_flooding {
            Err(GuestRefusal::Flooding)
        } else {
            charged_until = charged_until.max(Instant::now()) + LINE_INTERVAL;
            GuestMessage::decode(&line).ok_or(GuestRefusal::Malformed)
        };
        mailbox.send((id, message));
        if is_flooding {
            // Further lines wait in the guest, at the guest's cost.
            sleep(LINE_INTERVAL).await;
        }
    }
}

impl Downlink {
    pub fn new(connected: Mailbox<UnixStream>, received: Mailbox<Received>) -> Self {
        Self { server: None, connected, received }
    }

    /// Opens, moves or closes the socket.
    pub fn configure(&mut self, path: Option<&Path>, health: &mut Health) {
        self.server.take_if(|server| Some(server.path.as_path()) != path);
        let mut failure = None;
        if let Some(path) = path
            && self.server.is_none()
            && let Err(error) = self.listen(path)
        {
            let path = path.display();
            failure =
                Some(format!("cannot listen to guests on {path}: {error}; a reload tries again"));
        }
        health.renew(HealthCondition::GuestSocket, failure);
    }

    fn listen(&mut self, path: &Path) -> anyhow::Result<()> {
        let task = tokio::spawn(accept(Listener::bind(path)?, self.connected.clone()));
        let _accepting = Task(task.abort_handle());
        self.server = Some(Server { path: path.into(), _accepting, connections: BTreeMap::new() });
        Ok(())
    }

    /// Refuses a peer that is not a known guest. That includes a QEMU that has not been scanned yet,
    /// which connects again by itself.
    pub fn admit(&mut self, cx: &Context, stream: UnixStream) -> Result<(), GuestRefusal> {
        let pid = stream.peer_cred().ok().and_then(|peer| peer.pid());
        let id = cx.processes.iter().map(|(id, _)| id).find(|id| Some(id.pid) == pid);
        let id = id.filter(|&id| cx.engine.is_guest(id)).ok_or(GuestRefusal::Stranger)?;
        let server = self.server.as_mut().ok_or(GuestRefusal::Stranger)?;
        let (stream, answers) = stream.into_split();
        let task = tokio::spawn(read(stream, id, self.received.clone()));
        server.connections.retain(|&id, _| cx.processes.get(id).is_some());
        server.connections.insert(id, Connection { _reading: Task(task.abort_handle()), answers });
        Ok(())
    }

    /// Answers are not queued, so a guest that does not read loses them.
    pub fn answer(&self, id: ProcessId, nodes: &[Option<Node>]) {
        if let Some(connection) = self.server.as_ref().and_then(|it| it.connections.get(&id)) {
            let _ = connection.answers.try_write(protocol::encode_answer(nodes).as_bytes());
        }
    }
}
