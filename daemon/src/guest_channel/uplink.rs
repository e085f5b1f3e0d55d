//! The guest's end of the channel. Its lines are repeated, so a restarted host needs no handshake.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::ensure;
use hugepaged_kernel::host::RamMap;
use hugepaged_policy::VcpuGroup;
use hugepaged_types::{Block, FrameReply, GroupBlock, VcpuNodes};
use nix::fcntl::OFlag;

use super::protocol::{self, GuestMessage, MAX_LINE_BYTES};
use crate::health::{Health, HealthCondition};

const INTERVAL: Duration = Duration::from_secs(2);
/// After this many unanswered turns the guest warns, and asks only once in as many turns.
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

    /// The host's latest answer. A port that fails is noticed by the next write.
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
    pub fn on_frame_reply(&mut self, reply: &FrameReply) {
        match reply {
            FrameReply::TablePool(pool) => self.blocks = pool.iter().map(|it| it.block).collect(),
            FrameReply::GroupPool(pool) => self.group_blocks.clone_from(pool),
            _ => {}
        }
    }

    pub fn blocks(&self) -> u64 {
        (self.blocks.len() + self.group_blocks.len()) as u64
    }

    /// With `groups`, the lines also ask where the vCPUs are.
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
        let lines = self.lines(&port.ram, if asks { groups } else { None });
        let result = lines.iter().try_for_each(|it| port.file.write_all(it.encode().as_bytes()));
        let would_block = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        self.port = (result.is_ok() || would_block).then_some(port);
        self.turns_unanswered =
            if groups.is_some() && result.is_ok() { turns.wrapping_add(1) } else { 0 };
        ensure!(!would_block, "no daemon listens on the host");
        Ok(result?)
    }

    pub fn receive(&mut self) -> Option<VcpuNodes> {
        let nodes = self.port.as_mut()?.answer()?;
        self.turns_unanswered = 0;
        self.knows_no_vcpu = nodes.iter().all(Option::is_none);
        Some(nodes)
    }

    fn warning(&self) -> Option<&'static str> {
        if self.turns_unanswered > MAX_UNANSWERED {
            Some("the host does not say where the vCPUs are: it may not manage this machine")
        } else {
            self.knows_no_vcpu
                .then_some("the host finds no vCPU threads: QEMU needs -name debug-threads=on")
        }
    }

    /// Tells the host where the page-table pool is, if that is due. With `groups`, also asks the host
    /// where the vCPUs are.
    pub fn poll(&mut self, path: Option<&Path>, groups: Option<&[VcpuGroup]>, health: &mut Health) {
        self.port.take_if(|port| Some(port.path.as_path()) != path);
        let warning = if groups.is_some() && path.is_some() { self.warning() } else { None };
        health.set(HealthCondition::VcpuNodes, warning.map(Into::into));
        let Some(path) = path else {
            health.set(HealthCondition::HypervisorPort, None);
            return;
        };
        if self.sent_at.is_none_or(|time| time.elapsed() >= INTERVAL) {
            self.sent_at = Some(Instant::now());
            let message = |error| format!("cannot reach the host by {}: {error}", path.display());
            health.set(HealthCondition::HypervisorPort, self.send(path, groups).err().map(message));
        }
    }
}
