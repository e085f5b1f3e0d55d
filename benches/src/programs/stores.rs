//! Redis and memcached. One client asks for random keys in batches, and checks every reply.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{Load, Pages, Program, TURN, preload};
use crate::process::Process;

const VALUE_BYTES: usize = 200;
/// With the key and the server's bookkeeping.
const BYTES_PER_ITEM: u64 = 300;
const KEYS_PER_REQUEST: usize = 64;
const PATIENCE: Duration = Duration::from_secs(30);

/// A request, and the reply that it must get.
#[derive(Default)]
struct Exchange {
    request: Vec<u8>,
    reply: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Protocol {
    Redis,
    Memcached,
}

fn key_of(item: u64) -> String {
    (1_000_000_000 + item).to_string()
}

impl Protocol {
    fn set(self, items: impl Iterator<Item = u64>) -> Result<Exchange> {
        let mut exchange = Exchange::default();
        let Exchange { request, reply } = &mut exchange;
        for key in items.map(key_of) {
            let value = key.repeat(VALUE_BYTES / key.len());
            match self {
                Self::Redis => write!(request, "SET {key} {value}\r\n")?,
                Self::Memcached => write!(request, "set {key} 0 0 {VALUE_BYTES}\r\n{value}\r\n")?,
            }
            reply.extend(if let Self::Redis = self { "+OK\r\n" } else { "STORED\r\n" }.bytes());
        }
        Ok(exchange)
    }

    fn get(self, items: impl Iterator<Item = u64>) -> Result<Exchange> {
        let keys: Vec<_> = items.map(key_of).collect();
        let (verb, head, tail) = match self {
            Self::Redis => ("MGET", format!("*{}\r\n", keys.len()), ""),
            Self::Memcached => ("get", String::new(), "END\r\n"),
        };
        let mut reply = head.into_bytes();
        for key in &keys {
            let value = key.repeat(VALUE_BYTES / key.len());
            match self {
                Self::Redis => write!(reply, "${VALUE_BYTES}\r\n{value}\r\n")?,
                Self::Memcached => write!(reply, "VALUE {key} 0 {VALUE_BYTES}\r\n{value}\r\n")?,
            }
        }
        reply.extend(tail.bytes());
        Ok(Exchange { request: format!("{verb} {}\r\n", keys.join(" ")).into_bytes(), reply })
    }
}

struct Store {
    server: Process,
    socket: UnixStream,
    protocol: Protocol,
    items: u64,
    random: fastrand::Rng,
    latencies: Vec<Duration>,
}

pub fn redis(load: Load, pages: Pages) -> Result<Box<dyn Program>> {
    let mut command = preload::command("redis-server", pages)?;
    command.envs((pages == Pages::Huge).then_some(("MALLOC_CONF", "thp:always")));
    if redis_version()?[..] >= [6, 2][..] {
        command.args(["--disable-thp", "no"]);
    }
    command.args(["--port", "0", "--save", "", "--unixsocket"]);
    Store::start(command, Protocol::Redis, load)
}

/// Major and minor. Redis refuses to start with an option that it does not know.
fn redis_version() -> Result<Vec<u32>> {
    let output = Command::new("redis-server").arg("--version").output();
    let text = String::from_utf8(output.context("running redis-server")?.stdout)?;
    let (_, version) = text.split_once(" v=").context("redis-server gives no version")?;
    Ok(version.split('.').take(2).map(str::parse).collect::<Result<_, _>>()?)
}

pub fn memcached(load: Load, pages: Pages) -> Result<Box<dyn Program>> {
    let mut command = preload::command("memcached", pages)?;
    command.args((pages == Pages::Huge).then_some("--enable-largepages"));
    command.arg(format!("--memory-limit={}", (load.bytes >> 19) + 64));
    command.args(["--user=root", "--threads=1", "--unix-socket"]);
    Store::start(command, Protocol::Memcached, load)
}

impl Store {
    /// The command lacks the socket's path.
    fn start(mut command: Command, protocol: Protocol, load: Load) -> Result<Box<dyn Program>> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("socket");
        let server = Process::spawn_with(command.arg(&path), Stdio::null())?;
        let deadline = Instant::now() + PATIENCE;
        let socket = loop {
            match UnixStream::connect(&path) {
                Err(_) if Instant::now() < deadline => thread::sleep(Duration::from_millis(10)),
                socket => break socket.with_context(|| server.log())?,
            }
        };
        socket.set_read_timeout(Some(PATIENCE))?;
        let (items, random) = (load.bytes / BYTES_PER_ITEM, fastrand::Rng::with_seed(1));
        let mut store = Self { server, socket, protocol, items, random, latencies: Vec::new() };
        for first in (0..items).step_by(KEYS_PER_REQUEST) {
            store.ask(&protocol.set((first..items).take(KEYS_PER_REQUEST))?)?;
        }
        Ok(Box::new(store))
    }

    fn ask(&mut self, exchange: &Exchange) -> Result<Duration> {
        let mut reply = vec![0; exchange.reply.len()];
        let asked = Instant::now();
        self.socket.write_all(&exchange.request)?;
        self.socket.read_exact(&mut reply).context("reading the server's reply")?;
        let latency = asked.elapsed();
        ensure!(reply == exchange.reply, "a wrong reply: {}", reply.escape_ascii());
        Ok(latency)
    }
}

impl Program for Store {
    fn process(&self) -> &Process {
        &self.server
    }

    fn turn(&mut self) -> Result<u64> {
        let (started, mut keys) = (Instant::now(), 0);
        while started.elapsed() < TURN {
            let items = (0..KEYS_PER_REQUEST).map(|_| self.random.u64(..self.items));
            let exchange = self.protocol.get(items)?;
            let latency = self.ask(&exchange)?;
            self.latencies.push(latency);
            keys += KEYS_PER_REQUEST as u64;
        }
        Ok(keys)
    }

    fn latencies(&mut self) -> &mut [Duration] {
        &mut self.latencies
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
