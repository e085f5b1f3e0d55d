//! PostgreSQL under `pgbench -S`, which is stopped between its turns.

use std::{fs, fs::File, io::Read, process::Stdio, thread};

use anyhow::{Context, Result};
use hugepaged_tests::harness::{Postgres, eventually};
use hugepaged_types::Bytes;
use nix::sys::signal::Signal;
use tempfile::TempDir;

use super::{Load, Program, TURN, compiled};
use crate::process::Process;

const CLIENTS: u16 = 64;

struct Selects {
    client: Process,
    /// It has a line for each transaction.
    log: File,
    server: Postgres,
    _folder: TempDir,
}

pub fn selects(load: Load) -> Result<Box<dyn Program>> {
    let folder = compiled::folder()?;
    let library = compiled::alignment_library(folder.path())?;
    let server = Postgres::start(
        Bytes(load.bytes),
        &["env".into(), format!("LD_PRELOAD={}", library.display())],
    );
    let mut pgbench = server.selects(CLIENTS);
    pgbench.arg("--log").arg("--log-prefix").arg(folder.path().join("log"));
    let client = Process::spawn_with(&mut pgbench, Stdio::null())?;
    let path = folder.path().join(format!("log.{}", client.pid()));
    eventually(|| fs::metadata(&path).is_ok_and(|log| log.len() > 0));
    client.signal(Signal::SIGSTOP)?;
    let log = File::open(path).with_context(|| client.log())?;
    Ok(Box::new(Selects { client, log, server, _folder: folder }))
}

impl Program for Selects {
    fn process(&self) -> &Process {
        &self.client
    }

    fn pid(&self) -> i32 {
        self.server.pid()
    }

    fn hot_bytes(&self) -> Option<u64> {
        Some(self.server.data.0)
    }

    fn turn(&mut self) -> Result<u64> {
        self.client.signal(Signal::SIGCONT)?;
        thread::sleep(TURN);
        self.client.signal(Signal::SIGSTOP)?;
        let mut lines = String::new();
        self.log.read_to_string(&mut lines)?;
        Ok(lines.matches('\n').count() as u64)
    }

    fn finish(&mut self) -> Result<()> {
        self.server.check();
        Ok(())
    }
}
