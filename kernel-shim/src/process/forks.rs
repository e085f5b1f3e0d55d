//! The host's forks, from the kernel's process events connector (`linux/cn_proc.h`). An event names
//! the parent of a process even after that parent has exited, which `/proc` cannot.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use bytemuck::{Pod, Zeroable};
use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags, NetlinkAddr, sockopt};

use crate::{Error, Result};

/// The inode of the first PID namespace, whose numbers the events use.
const PROC_PID_INIT_INO: u64 = 0xEFFF_FFFC;
/// The socket buffer holds some 20,000 forks. The kernel allocates only what is queued.
const BUFFER_BYTES: usize = 8 << 20;

/// `struct nlmsghdr`, then `struct cn_msg`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Header {
    netlink_length: u32,
    netlink_rest: [u32; 3],
    id: [u32; 2],
    sequence_and_ack: [u32; 2],
    length: u16,
    flags: u16,
}

/// The header, then a `struct proc_event` that holds a fork.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct ForkMessage {
    header: Header,
    what: u32,
    cpu_and_time: [u32; 3],
    parent_pid: i32,
    parent_tgid: i32,
    child_pid: i32,
    child_tgid: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fork {
    pub parent: i32,
    pub child: i32,
}

#[derive(Debug)]
pub struct Forks(OwnedFd);

impl Forks {
    /// Subscribing needs `CONFIG_PROC_EVENTS`, the host's PID and network namespaces, and before
    /// Linux 6.6 root.
    pub fn subscribe() -> Result<Self> {
        let path = "/proc/self/ns/pid";
        if std::fs::metadata(path).map_err(Error::file(path))?.ino() != PROC_PID_INIT_INO {
            return Err(Error::Unsupported("process events need the host's PID namespace".into()));
        }
        Self::open().map_err(Error::call("subscribing to process events"))
    }

    fn open() -> nix::Result<Self> {
        let kind = libc::SOCK_DGRAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_CONNECTOR) };
        // SAFETY: socket returns a new descriptor.
        let fd = unsafe { OwnedFd::from_raw_fd(Errno::result(fd)?) };
        keep_only_new_processes(&fd)?;
        socket::setsockopt(&fd, sockopt::RcvBufForce, &BUFFER_BYTES)
            .or_else(|_| socket::setsockopt(&fd, sockopt::RcvBuf, &BUFFER_BYTES))?;
        socket::bind(fd.as_raw_fd(), &NetlinkAddr::new(0, libc::CN_IDX_PROC))?;
        send(&fd, libc::PROC_CN_MCAST_LISTEN)?;
        Ok(Self(fd))
    }

    /// The forks since the last call, in order. `None` if the kernel has dropped some.
    pub fn take(&self) -> Option<Vec<Fork>> {
        let mut forks = Some(Vec::new());
        let mut message = ForkMessage::default();
        loop {
            let buffer = bytemuck::bytes_of_mut(&mut message);
            match socket::recvfrom::<NetlinkAddr>(self.0.as_raw_fd(), buffer) {
                Ok((_, sender)) => {
                    let is_from_kernel = sender.is_some_and(|sender| sender.pid() == 0);
                    if is_from_kernel && let Some(forks) = &mut forks {
                        forks.push(Fork { parent: message.parent_tgid, child: message.child_tgid });
                    }
                }
                Err(Errno::ENOBUFS) => forks = None,
                Err(_) => return forks,
            }
        }
    }
}

impl Drop for Forks {
    /// The kernel counts its listeners, and makes no events when it has none.
    fn drop(&mut self) {
        let _ = send(&self.0, libc::PROC_CN_MCAST_IGNORE);
    }
}

fn send(fd: &OwnedFd, operation: libc::proc_cn_mcast_op) -> nix::Result<()> {
    let header = Header {
        netlink_length: 40,
        id: [libc::CN_IDX_PROC, libc::CN_VAL_PROC],
        length: 4,
        ..Header::default()
    };
    let message = [bytemuck::bytes_of(&header), &operation.to_ne_bytes()].concat();
    socket::send(fd.as_raw_fd(), &message, MsgFlags::empty()).map(drop)
}

/// Has the kernel drop new threads, and every event but a fork, before they fill the buffer.
fn keep_only_new_processes(fd: &OwnedFd) -> nix::Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_MISC, BPF_RET, BPF_W, BPF_X};
    const BPF_TAX: u32 = 0;
    let instruction = |code: u32, k: u32, skipped_if_false| libc::sock_filter {
        code: u16::try_from(code).expect("opcodes are small"),
        jt: 0,
        jf: skipped_if_false,
        k,
    };
    let load = |offset: usize| {
        instruction(BPF_LD | BPF_W | BPF_ABS, u32::try_from(offset).expect("it is small"), 0)
    };
    let mut program = [
        load(std::mem::offset_of!(ForkMessage, what)),
        // Classic BPF loads words as big-endian.
        instruction(BPF_JMP | BPF_JEQ | BPF_K, libc::PROC_EVENT_FORK.to_be(), 5),
        load(std::mem::offset_of!(ForkMessage, child_pid)),
        instruction(BPF_MISC | BPF_TAX, 0, 0),
        load(std::mem::offset_of!(ForkMessage, child_tgid)),
        instruction(BPF_JMP | BPF_JEQ | BPF_X, 0, 1),
        instruction(BPF_RET | BPF_K, u32::MAX, 0),
        instruction(BPF_RET | BPF_K, 0, 0),
    ];
    let filter = libc::sock_fprog {
        len: u16::try_from(program.len()).expect("it is short"),
        filter: program.as_mut_ptr(),
    };
    // SAFETY: the kernel copies `filter` and the program that it points to, and both outlive the call.
    let result = unsafe {
        libc::setsockopt(
            fd.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_ATTACH_FILTER,
            (&raw const filter).cast(),
            libc::socklen_t::try_from(size_of_val(&filter)).expect("it is small"),
        )
    };
    Errno::result(result).map(drop)
}
