//! The host's end of the channel. QEMU connects for its guest, so the peer's PID says whose RAM a
//! message is about, whatever the guest claims.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use hugepaged_policy::{Event, GuestRefusal};
use hugepaged_types::{Node, ProcessId};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::task::AbortHandle;
use tokio::time::sleep;

use super::protocol::{self, GuestMessage, MAX_LINE_BYTES};
use crate::control::Listener;
use crate::event_loop::{Daemon, Mailbox, Message};
use crate::telemetry::health::HealthCondition;

/// A guest may send one line in this time, and so many at once.
const LINE_INTERVAL: Duration = Duration::from_millis(250);
const BURST: u32 = 8;
/// Anybody may connect, so this bounds what that costs.
const ACCEPT_INTERVAL: Duration = Duration::from_millis(5);

/// Ends when it is dropped.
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

pub struct Downlink {
    path: PathBuf,
    _accepting: Task,
    /// One for each guest at most.
    connections: BTreeMap<ProcessId, Connection>,
}

async fn accept(listener: Listener, mailbox: Mailbox) {
    loop {
        let _ = mailbox.send(Message::GuestConnected(listener.accept().await));
        sleep(ACCEPT_INTERVAL).await;
    }
}

async fn read(stream: OwnedReadHalf, id: ProcessId, mailbox: Mailbox) {
    let mut reader = BufReader::new(stream);
    let mut paid_at = Instant::now();
    loop {
        let mut line = Vec::new();
        let mut limited = (&mut reader).take(MAX_LINE_BYTES as u64);
        if !matches!(limited.read_until(b'\n', &mut line).await, Ok(1..)) {
            return;
        }
        let is_flooding = paid_at >= Instant::now() + LINE_INTERVAL * BURST;
        let said = if is_flooding {
            Err(GuestRefusal::Flooding)
        } else {
            paid_at = paid_at.max(Instant::now()) + LINE_INTERVAL;
            GuestMessage::decode(&line).ok_or(GuestRefusal::Malformed)
        };
        let _ = mailbox.send(Message::GuestSaid(id, said));
        if is_flooding {
            // The rest waits in the guest, at its own cost.
            sleep(LINE_INTERVAL).await;
        }
    }
}

impl Daemon {
    /// Opens, moves or closes the socket, as the config says.
    pub fn listen_to_guests(&mut self) {
        let wanted = self.config.guest_socket.clone();
        self.downlink.take_if(|downlink| Some(&downlink.path) != wanted.as_ref());
        self.health.set(HealthCondition::GuestSocket, None);
        let Some(path) = wanted.filter(|_| self.downlink.is_none()) else { return };
        match Listener::bind(&path) {
            Ok(listener) => {
                let task = tokio::spawn(accept(listener, self.mailbox.clone()));
                let (_accepting, connections) = (Task(task.abort_handle()), BTreeMap::new());
                self.downlink = Some(Downlink { path, _accepting, connections });
            }
            Err(error) => {
                let path = path.display();
                let message =
                    format!("cannot listen to guests on {path}: {error}; a reload tries again");
                self.health.set(HealthCondition::GuestSocket, Some(message));
            }
        }
    }

    /// QEMU connects again by itself, so one that has not been scanned yet is turned away too.
    pub fn admit_guest(&mut self, stream: UnixStream) {
        let pid = stream.peer_cred().ok().and_then(|peer| peer.pid());
        let id = self.processes.entries.keys().copied().find(|id| Some(id.pid) == pid);
        let Some((downlink, id)) =
            self.downlink.as_mut().zip(id.filter(|&id| self.engine.is_guest(id)))
        else {
            return self.metrics.count_guest_refusal(GuestRefusal::Stranger);
        };
        let (stream, answers) = stream.into_split();
        let task = tokio::spawn(read(stream, id, self.mailbox.clone()));
        downlink.connections.retain(|id, _| self.processes.entries.contains_key(id));
        downlink
            .connections
            .insert(id, Connection { _reading: Task(task.abort_handle()), answers });
    }

    pub fn hear_guest(&mut self, id: ProcessId, said: Result<GuestMessage, GuestRefusal>) {
        match said {
            Ok(GuestMessage::Tables(blocks)) => self.step(Event::GuestTables(id, blocks)),
            Ok(GuestMessage::Homes(homes)) => self.step(Event::GuestHomes(id, homes)),
            Err(refusal) => self.count_guest_refusal(id, refusal),
        }
    }

    /// A guest that does not read loses its answers: none waits here.
    pub fn answer_guest(&self, id: ProcessId, nodes: &[Option<Node>]) {
        if let Some(connection) = self.downlink.as_ref().and_then(|it| it.connections.get(&id)) {
            let _ = connection.answers.try_write(protocol::encode_answer(nodes).as_bytes());
        }
    }

    pub fn count_guest_refusal(&mut self, id: ProcessId, refusal: GuestRefusal) {
        self.metrics.count_guest_refusal(refusal);
        if let Some(entry) = self.processes.entries.get_mut(&id) {
            *entry.guest_refusals.entry(refusal).or_default() += 1;
        }
    }
}
