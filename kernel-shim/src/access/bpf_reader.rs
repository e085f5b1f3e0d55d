//! Loads and calls `bpf/reader.bpf.c`.

use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use hugepaged_types::{Bytes, Region, Span, VirtAddr};
use libbpf_rs::btf::{Btf, types};
use libbpf_rs::{ErrorKind, MapCore, MapFlags, MapHandle, ObjectBuilder};

use crate::host::PhysicalLayout;
use crate::scratch::Scratch;
use crate::sync::lock;
use crate::{Error, Process, Result, sys};

#[allow(dead_code, non_camel_case_types, reason = "it is generated from bpf/reader.h")]
mod header {
    include!(concat!(env!("OUT_DIR"), "/reader.rs"));
}
use header::{MAX_REPORTS, REPORT_HUGE, REPORT_RESUME, request as Request};
pub(super) use header::{mapping_report as VmaReport, region_report as RegionReport};

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/reader.bpf.o"));
const BTF: &str = "/sys/kernel/btf/vmlinux";
const ITERATOR_BUFFER: usize = 32 << 10;
const MAX_MAPPINGS: usize = 1 << 21;
/// The top of RAM is read again after this long, since memory hotplug raises it.
const PHYSICAL_LAYOUT_MAX_AGE: Duration = Duration::from_secs(60);

/// Whether the kernel was built with `CONFIG_READ_ONLY_THP_FOR_FS`. `None` without BTF.
pub(crate) fn kernel_has_read_only_thp() -> Option<bool> {
    libbpf_rs::set_print(None);
    let btf = Btf::from_path(BTF).ok()?;
    let mapping = btf.type_by_name::<types::Struct<'_>>("address_space")?;
    Some(mapping.iter().any(|member| member.name.is_some_and(|name| name == "nr_thps")))
}

impl RegionReport {
    pub fn region(&self) -> Region {
        Region::containing(VirtAddr(self.addr))
    }

    pub fn is_huge(&self) -> bool {
        u32::from(self.flags) & REPORT_HUGE != 0
    }

    /// The last report of a walk, which says only where the walk stopped.
    fn is_resume(&self) -> bool {
        u32::from(self.flags) == REPORT_RESUME
    }
}

/// The walk's maps serve one caller at a time. A walk takes no lock, so no caller waits long.
struct Walker {
    request: MapHandle,
    physical: PhysicalLayout,
    physical_read_at: Instant,
}

pub(super) struct Reader {
    scan: OwnedFd,
    mappings: OwnedFd,
    walker: Mutex<Walker>,
}

fn libbpf_error(error: libbpf_rs::Error) -> Error {
    Error::Unsupported(match error.kind() {
        ErrorKind::PermissionDenied => {
            "loading needs root (CAP_BPF and CAP_PERFMON), and a kernel that is not locked down"
                .into()
        }
        _ => format!("the kernel refuses the program: {error}"),
    })
}

/// Reads an iterator's reports up to its last one, or to the end of the file.
fn run<T: Pod>(program: &OwnedFd, process: &Process, is_last: fn(&T) -> bool) -> Result<Vec<T>> {
    let mut iterator = sys::iterate_task(program.as_fd(), process.thread())
        .map_err(Error::call("attaching a BPF iterator"))?;
    let mut reports = Vec::new();
    let mut buffer = vec![T::zeroed(); ITERATOR_BUFFER / size_of::<T>()];
    while !reports.last().is_some_and(is_last) {
        let length = iterator.read(bytemuck::cast_slice_mut(&mut buffer));
        match length.map_err(Error::call("running a BPF iterator"))? / size_of::<T>() {
            0 => break,
            count => reports.extend_from_slice(&buffer[..count]),
        }
        if reports.len() > MAX_MAPPINGS {
            return Err(Error::Unsupported(format!("it has over {MAX_MAPPINGS} mappings")));
        }
    }
    Ok(reports)
}

impl Reader {
    pub fn load(ourselves: &Process) -> Result<Self> {
        if !Path::new(BTF).exists() {
            return Err(Error::Unsupported(format!("the kernel has no BTF ({BTF})")));
        }
        libbpf_rs::set_print(None);
        let object = ObjectBuilder::default()
            .open_memory(OBJECT)
            .and_then(|open| open.load())
            .map_err(libbpf_error)?;
        let program = |name: &str| {
            let program = object.progs().find(|program| program.name() == name);
            let fd = program.expect("the object has this program").as_fd().try_clone_to_owned();
            fd.map_err(Error::call("dup"))
        };
        let request =
            object.maps().find(|map| map.name() == "request").expect("the object has this map");
        let mut walker = Walker {
            request: MapHandle::try_from(&request).map_err(libbpf_error)?,
            physical: PhysicalLayout::read(Path::new("/"))?,
            physical_read_at: Instant::now(),
        };

        let cookie = 0x6875_6765_0000_0000 | u64::from(ourselves.pid().cast_unsigned());
        let scratch = Scratch::new(1, cookie)?;
        walker.submit(Request {
            cookie_addr: scratch.region().start().0,
            cookie,
            ..Request::zeroed()
        })?;
        if run::<u8>(&program("calibrate")?, ourselves, |_| true)?.is_empty() {
            return Err(Error::Unsupported("the kernel's direct map was not found".into()));
        }
        Ok(Self {
            scan: program("scan")?,
            mappings: program("mappings")?,
            walker: Mutex::new(walker),
        })
    }

    /// Whether this kernel has `PR_THP_DISABLE_EXCEPT_ADVISED`, by the program's own test.
    pub fn kernel_has_advised_mode() -> bool {
        libbpf_rs::set_print(None);
        Btf::from_path(BTF)
            .is_ok_and(|btf| btf.type_by_name::<types::Enum<'_>>("tva_type").is_some())
    }

    pub fn vmas(&self, process: &Process) -> Result<Vec<VmaReport>> {
        run(&self.mappings, process, |report| report.end == 0)
    }

    /// Walks a bounded part of the spans, and returns the region at which it stopped.
    pub fn scan(
        &self,
        process: &Process,
        spans: &[Span],
        limit: usize,
    ) -> Result<(Vec<RegionReport>, Region)> {
        let max_reports = (limit as u64).min(MAX_REPORTS.into());
        let mut request = Request { max_reports, ..Request::zeroed() };
        let mut end = Region::FIRST;
        for (slot, span) in request.spans.iter_mut().zip(spans) {
            *slot = header::span { start: span.start.start().0, end: span.end.start().0 };
            request.nr_spans += 1;
            end = span.end;
        }
        let mut walker = lock(&self.walker);
        walker.submit(request)?;
        let mut reports = run(&self.scan, process, RegionReport::is_resume)?;
        match reports.pop() {
            Some(last) if last.is_resume() => Ok((reports, last.region().min(end))),
            _ => Err(Error::Gone),
        }
    }
}

impl Walker {
    fn submit(&mut self, mut request: Request) -> Result<()> {
        if self.physical_read_at.elapsed() > PHYSICAL_LAYOUT_MAX_AGE {
            self.physical.ram_top = PhysicalLayout::read_ram_top(Path::new("/"))?;
            self.physical_read_at = Instant::now();
        }
        request.phys_mask = (1 << self.physical.address_bits) - Bytes::PAGE.0;
        request.ram_top = Bytes::pages(self.physical.ram_top.0).0;
        request.five_levels = self.physical.five_levels.into();
        let key = 0u32.to_ne_bytes();
        self.request.update(&key, bytemuck::bytes_of(&request), MapFlags::ANY).map_err(libbpf_error)
    }
}
