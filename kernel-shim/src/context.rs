//! What every request on a process works with.

use std::io;
use std::os::fd::BorrowedFd;

use hugepaged_mmshim::Device;
use hugepaged_types::{Region, RegionSample};

use crate::access::sampler::Detail;
use crate::access::scanner::Scanner;
use crate::host::Topology;
use crate::{Cancel, Process, Result, Shim};

pub(crate) struct Context<'a> {
    pub process: &'a Process,
    pub scanner: &'a Scanner,
    pub topology: &'a Topology,
    pub shim: &'a Shim,
    pub cancel: &'a Cancel,
}

impl Context<'_> {
    /// Runs an ioctl of the shim on the process, unless that has called `exec` since it was opened.
    pub fn ioctl<T>(
        &self,
        name: &'static str,
        ioctl: impl FnOnce(&Device, BorrowedFd<'_>) -> io::Result<T>,
    ) -> Result<T> {
        self.process.ensure_alive()?;
        self.shim.call(name, self.process, ioctl)
    }

    /// A region's state just before or after an action. `None` if the region is empty.
    pub fn sample(&self, region: Region) -> Result<Option<RegionSample>> {
        let sample = self.scanner.read(self.process, &[region], Detail::Exact)?.pop();
        self.process.ensure_alive()?;
        Ok(sample)
    }
}
