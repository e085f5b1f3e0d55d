//! The handle on `/dev/mmshim`, the patched kernel's device, that features share.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::{self, Status};
use hugepaged_types::{Block, Refusal, Region, Span, VmaExclusion};

use crate::{Error, Outcome, Process, Result};

const REQUIRED: u64 = abi::CAP_SCAN
    | abi::CAP_PROMOTE
    | abi::CAP_DEMOTE
    | abi::CAP_LAZY_FREE
    | abi::CAP_LIMIT_FAULTS
    | abi::CAP_ALIGN_SHMEM;

/// The shim's Kconfig options, each with a capability that only it gives.
const LAYERS: [(&str, u64); 9] = [
    ("core", abi::CAP_SCAN),
    ("reserve", abi::CAP_LOOSE_BLOCKS),
    ("physical", abi::CAP_FRAMES),
    ("gigantic", abi::CAP_GIGANTIC),
    ("coalesce", abi::CAP_ANCHOR),
    ("tables", abi::CAP_TABLES),
    ("table_pool", abi::CAP_TABLE_POOL),
    ("replicas", abi::CAP_REPLICATE),
    ("guests", abi::CAP_GUESTS),
];

/// The device, or its absence on a stock kernel.
#[derive(Clone, Default)]
pub(crate) struct Shim(Option<Arc<Device>>);

impl Shim {
    /// `None` on a kernel without the patch.
    pub fn open() -> Option<Result<Self>> {
        let shim = match Device::open() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            Err(error) => return Some(Err(Error::file("/dev/mmshim")(error))),
            Ok(device) => Self(Some(Arc::new(device))),
        };
        if !shim.has(REQUIRED) {
            return Some(Err(Error::Unsupported(
                "/dev/mmshim is from an older patch; rebuild the kernel with this release's".into(),
            )));
        }
        Some(Ok(shim))
    }

    /// Whether the device has all of these `CAP_*` bits.
    pub fn has(&self, capabilities: u64) -> bool {
        self.0.as_ref().is_some_and(|it| it.info().capabilities & capabilities == capabilities)
    }

    pub fn layers(&self) -> [(&'static str, bool); 9] {
        LAYERS.map(|(name, capability)| (name, self.has(capability)))
    }

    pub fn is_present(&self) -> bool {
        self.0.is_some()
    }

    pub fn device(&self) -> Result<&Device> {
        self.0.as_deref().ok_or_else(|| Error::Unsupported("this needs the patched kernel".into()))
    }

    /// Runs an ioctl on a process, where `ESRCH` means that the process has gone.
    pub fn call<T>(
        &self,
        name: &'static str,
        process: &Process,
        ioctl: impl FnOnce(&Device, BorrowedFd<'_>) -> io::Result<T>,
    ) -> Result<T> {
        ioctl(self.device()?, process.pidfd()).map_err(|cause| match cause.raw_os_error() {
            Some(libc::ESRCH) => Error::Gone,
            _ => Error::call(name)(cause),
        })
    }

    /// Up to `limit` occupied regions, and the region to resume at.
    pub fn scan_span(
        &self,
        process: &Process,
        span: Span,
        flags: u32,
        limit: usize,
    ) -> Result<(Vec<abi::Region>, Region)> {
        self.call("MMSHIM_IOC_SCAN", process, |device, fd| device.scan(fd, span, flags, limit))
    }

    /// Makes one region a huge page in `block`, and returns the item with its status.
    pub fn place(
        &self,
        process: &Process,
        item: abi::Item,
        block: Block,
        flags: u32,
    ) -> Result<abi::Item> {
        let mut items = [abi::Placement { item, frame: block.start().0 }];
        self.call("MMSHIM_IOC_PLACE", process, |device, fd| device.place(fd, &mut items, flags))?;
        Ok(items[0].item)
    }
}

pub(crate) fn item_at(region: Region) -> abi::Item {
    abi::Item { addr: region.start().0, ..Default::default() }
}

/// Translates an item's status.
pub(crate) fn outcome_of(status: u16) -> Outcome<()> {
    Err(match status.into() {
        Status::Done => return Ok(()),
        Status::AlreadyHuge => Refusal::AlreadyHuge,
        Status::NotHuge => Refusal::NotHuge,
        Status::Unmapped | Status::Unsuitable => Refusal::Unmapped,
        Status::Nohugepage => Refusal::Excluded(VmaExclusion::NoHugePage),
        Status::ThpDisabled => Refusal::ThpDisabled,
        Status::Userfaultfd => Refusal::Excluded(VmaExclusion::Userfaultfd),
        Status::ReadOnly => Refusal::Excluded(VmaExclusion::ReadOnly),
        Status::Locked => Refusal::Locked,
        Status::TooManyHoles => Refusal::TooSparse,
        Status::Shared => Refusal::Shared,
        Status::Swapped => Refusal::Swapped,
        Status::Pinned | Status::Busy | Status::Occupied => Refusal::Pinned,
        Status::NoMemory => Refusal::NoHugePageFree,
        Status::CgroupFull => Refusal::CgroupFull,
        Status::Scattered => Refusal::Scattered,
        Status::NotHeld => Refusal::NotHeld,
        Status::Unmovable => Refusal::Unmovable,
        Status::WrongNode => Refusal::WrongNode,
        Status::AlreadyThere | Status::Poisoned | Status::Failed => Refusal::Unexplained,
    })
}
