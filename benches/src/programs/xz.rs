//! `xz -9`, whose tables fill as it reads. Every peer gets the same text, in the same pieces.

use std::{io::Write, process::Stdio};

use anyhow::Result;
use nix::fcntl::{FcntlArg, fcntl};

use super::{Load, Pages, Program, preload};
use crate::process::Process;

const BYTES_PER_TURN: usize = 192 << 10;
/// Noise that touches all of its hash table, as the first minute of a long job would.
const WARM_UP_BYTES: usize = 512 << 10;
const VOCABULARY: f64 = 1e6;

struct Xz {
    process: Process,
    random: fastrand::Rng,
}

pub fn compress(_: Load, pages: Pages) -> Result<Box<dyn Program>> {
    let mut command = preload::command("xz", pages)?;
    let mut process = Process::spawn_with(command.args(["-9", "--threads=1"]), Stdio::null())?;
    // So that a write returns only when xz has nearly caught up.
    fcntl(process.stdin(), FcntlArg::F_SETPIPE_SZ(8192))?;
    let (mut random, mut noise) = (fastrand::Rng::with_seed(1), vec![0; WARM_UP_BYTES]);
    random.fill(&mut noise);
    process.stdin().write_all(&noise)?;
    Ok(Box::new(Xz { process, random }))
}

/// At least so many bytes of words whose frequencies follow Zipf's law.
pub fn prose(bytes: usize, random: &mut fastrand::Rng) -> String {
    let mut text = String::new();
    while text.len() < bytes {
        let mut word = fastrand::Rng::with_seed(VOCABULARY.powf(random.f64()).floor().to_bits());
        text.extend((0..word.usize(2..12)).map(|_| word.lowercase()).chain([' ']));
    }
    text
}

impl Program for Xz {
    fn process(&self) -> &Process {
        &self.process
    }

    fn turn(&mut self) -> Result<u64> {
        let text = prose(BYTES_PER_TURN, &mut self.random);
        self.process.stdin().write_all(text.as_bytes())?;
        Ok(text.len() as u64)
    }

    fn finish(&mut self) -> Result<()> {
        self.process.finish()
    }
}
