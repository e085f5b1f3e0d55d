//! The guest's end of the channel. It repeats itself, so a host that restarts needs no handshake.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::ensure;
use hugepaged_kernel::host::RamMap;
use hugepaged_policy::{Event, GroupSource, VcpuGroup};
use hugepaged_types::{Block, FrameReply, GroupBlock, VcpuNodes};
use nix::fcntl::OFlag;

use super::protocol::{self, GuestMessage, MAX_LINE_BYTES};
use crate::event_loop::Daemon;
use crate::telemetry::health::HealthCondition;

const INTERVAL: Duration = Duration::from_secs(2);
/// An older host counts each question as malformed. So after this many turns with no answer, only
/// one in as many asks.
const MAX_UNANSWERED: u32 = 5;

struct Port {
    path: PathBuf,
    file: File,
    ram: RamMap,
    /// The start of a line from the host.
    unread: Vec<u8>,
}

impl Port {
    fn open(path: &Path) -> anyhow::Result<Self> {
        // Writing would damage a file or a disk.
        ensure!(path.metadata()?.file_type().is_char_device(), "it is not a character device");
        let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
        let file = File::options().read(true).write(true).custom_flags(flags.bits()).open(path)?;
        Ok(Self { path: path.into(), file, ram: RamMap::read(Path::new("/"))?, unread: Vec::new() })
    }

    /// The latest that has come. A port that fails is noticed by the next write.
    fn answer(&mut self) -> Option<VcpuNodes> {
        let _ = (&self.file).take(MAX_LINE_BYTES as u64).read_to_end(&mut self.unread);
        let whole = self.unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        let lines = self.unread[..whole].split_inclusive(|&byte| byte == b'\n');
        let answer = lines.rev().find_map(protocol::decode_answer);
        self.unread.drain(..whole);
        if self.unread.len() >= MAX_LINE_BYTES {
            self.unread.clear();
        }
        answer
    }
}

#[derive(Default)]
pub struct Uplink {
    port: Option<Port>,
    blocks: Vec<Block>,
    group_blocks: Vec<GroupBlock>,
    sent_at: Option<Instant>,
    turns_unanswered: u32,
    /// The last answer had no node in it.
    knows_no_vcpu: bool,
}

impl Uplink {
    pub fn note(&mut self, reply: &FrameReply) {
        match reply {
            FrameReply::TablePool(pool) => self.blocks = pool.iter().map(|it| it.block).collect(),
            FrameReply::GroupPool(pool) => self.group_blocks.clone_from(pool),
            _ => {}
        }
    }

    pub fn blocks(&self) -> u64 {
        (self.blocks.len() + self.group_blocks.len()) as u64
    }

    /// With groups, it also asks where the vCPUs are.
    fn lines(&self, ram: &RamMap, groups: Option<&[VcpuGroup]>) -> Vec<GuestMessage> {
        let blocks = self.blocks.iter().chain(self.group_blocks.iter().map(|it| &it.block));
        let tables = blocks.filter_map(|&block| ram.guest_block(block)).collect();
        let homes = |groups: &[VcpuGroup]| {
            let home = |it: &GroupBlock| {
                ram.guest_block(it.block).zip(groups.get(usize::from(it.group.0))?.host_node)
            };
            GuestMessage::Homes(self.group_blocks.iter().filter_map(home).collect())
        };
        [GuestMessage::Tables(tables)].into_iter().chain(groups.map(homes)).collect()
    }

    fn send(&mut self, path: &Path, groups: Option<&[VcpuGroup]>) -> anyhow::Result<()> {
        let mut port = self.port.take().map_or_else(|| Port::open(path), Ok)?;
        let turns = self.turns_unanswered;
        let asks = turns < MAX_UNANSWERED || turns.is_multiple_of(MAX_UNANSWERED);
        let lines = self.lines(&port.ram, groups.filter(|_| asks));
        let result = lines.iter().try_for_each(|it| port.file.write_all(it.encode().as_bytes()));
        let is_unheard = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        self.port = (result.is_ok() || is_unheard).then_some(port);
        self.turns_unanswered =
            if groups.is_some() && result.is_ok() { turns.wrapping_add(1) } else { 0 };
        ensure!(!is_unheard, "no daemon listens on the host");
        Ok(result?)
    }

    fn hear(&mut self) -> Option<VcpuNodes> {
        let nodes = self.port.as_mut()?.answer()?;
        (self.turns_unanswered, self.knows_no_vcpu) = (0, nodes.iter().all(Option::is_none));
        Some(nodes)
    }

    fn complaint(&self) -> Option<&'static str> {
        if self.turns_unanswered > MAX_UNANSWERED {
            Some(
                "the host does not say where the vCPUs are: its daemon is older, or does not manage this machine",
            )
        } else {
            self.knows_no_vcpu
                .then_some("the host finds no vCPU threads: QEMU needs -name debug-threads=on")
        }
    }
}

impl Daemon {
    /// Takes the host's answer, and tells it where the pool is, if that is due.
    pub fn call_hypervisor(&mut self) {
        let asks = self.engine.group_source() == GroupSource::AskHost;
        if let Some(nodes) = asks.then(|| self.uplink.hear()).flatten() {
            self.step(Event::VcpuNodes(nodes));
        }
        let (uplink, wanted) = (&mut self.uplink, self.config.hypervisor_port.as_ref());
        uplink.port.take_if(|port| Some(&port.path) != wanted);
        let complaint = uplink.complaint().filter(|_| asks && wanted.is_some());
        self.health.set(HealthCondition::VcpuNodes, complaint.map(Into::into));
        let Some(path) = wanted else {
            return self.health.set(HealthCondition::HypervisorPort, None);
        };
        if uplink.sent_at.is_none_or(|time| time.elapsed() >= INTERVAL) {
            uplink.sent_at = Some(Instant::now());
            let result = uplink.send(path, asks.then(|| self.engine.vcpu_groups()));
            let message = |error| format!("cannot reach the host by {}: {error}", path.display());
            self.health.set(HealthCondition::HypervisorPort, result.err().map(message));
        }
    }
}
