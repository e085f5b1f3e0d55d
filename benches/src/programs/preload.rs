//! Chooses the pages of a program that has no option for it, through `preload/pages.c`.

use std::{
    ffi::OsStr,
    fs::File,
    io::Write,
    os::fd::AsRawFd,
    process::{self, Command},
    sync::OnceLock,
};

use anyhow::{Context, Result};
use nix::sys::{
    memfd::{MFdFlags, memfd_create},
    signal::Signal,
};

use super::Pages;
use crate::process::Process;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/pages.so"));

/// On base pages, it gets no huge page until it is allowed to. On huge pages, glibc's malloc asks
/// for them, and other allocators must be told by the caller.
pub fn command(program: impl AsRef<OsStr>, pages: Pages) -> Result<Command> {
    let mut command = Command::new(program);
    load_library(&mut command)?;
    match pages {
        Pages::Base => command.env("HUGEPAGED_BENCH_BASE_PAGES", "1"),
        Pages::Huge => set_glibc_switch(&mut command),
    };
    Ok(command)
}

fn load_library(command: &mut Command) -> Result<&mut Command> {
    let library = library_file().context("unpacking the preload library")?;
    Ok(command.env("LD_PRELOAD", format!("/proc/{}/fd/{}", process::id(), library.as_raw_fd())))
}

pub fn set_glibc_switch(command: &mut Command) -> &mut Command {
    command.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
}

/// Advises huge pages for all the anonymous memory that the program maps through libc.
pub fn set_all_huge(command: &mut Command) -> Result<&mut Command> {
    Ok(set_glibc_switch(load_library(command)?).env("HUGEPAGED_BENCH_ALL_HUGE", "1"))
}

pub fn allow_huge_pages(process: &Process) -> Result<()> {
    process.signal(Signal::SIGURG)
}

/// Which leaves the job to khugepaged.
pub fn advise_huge_pages(process: &Process) -> Result<()> {
    process.signal(Signal::SIGWINCH)
}

/// A memory file leaves nothing behind, and loads where /tmp is mounted `noexec`.
fn library_file() -> Result<&'static File> {
    static FILE: OnceLock<File> = OnceLock::new();
    if let Some(file) = FILE.get() {
        return Ok(file);
    }
    let mut file = File::from(memfd_create("pages.so", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(LIBRARY)?;
    Ok(FILE.get_or_init(|| file))
}
