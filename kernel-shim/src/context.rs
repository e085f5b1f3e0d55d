//! What every request on a process works with.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use hugepaged_mmshim::Device;
use hugepaged_types::{ActionResult, Refusal, Region, RegionSample};

use crate::access::sampler::Detail;
use crate::access::scanner::Scanner;
use crate::host::Topology;
use crate::{Cancel, Outcome, Process, Result, Shim};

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

    /// Acts on each item. After a stall, or a failure that the remaining items would only repeat,
    /// cancels those items, so that the engine can react first.
    pub fn run_batch<T: Copy>(
        &self,
        items: &[T],
        region_of: fn(T) -> Region,
        act: impl Fn(T) -> Result<Outcome>,
    ) -> Result<Vec<ActionResult>> {
        let mut results = Vec::with_capacity(items.len());
        let mut is_aborted = false;
        for &item in items {
            let started = Instant::now();
            let outcome = if is_aborted || self.cancel.is_cancelled() {
                Err(Refusal::Cancelled)
            } else {
                match act(item) {
                    Ok(outcome) => outcome,
                    Err(error) if results.is_empty() => return Err(error),
                    // Earlier results must be reported. The next request meets the error again.
                    Err(_) => Err(Refusal::Cancelled),
                }
            };
            let result = ActionResult { region: region_of(item), outcome, took: started.elapsed() };
            is_aborted |= result.stalled()
                || matches!(
                    outcome,
                    Err(Refusal::Cancelled
                        | Refusal::NoHugePageFree
                        | Refusal::CgroupFull
                        | Refusal::NotHeld)
                );
            results.push(result);
        }
        Ok(results)
    }
}
