//! The programs of `c/`, which are compiled when they are needed: LMDB, large hot code, the many
//! mappers of one segment, and a crowd of idle processes.

use std::{
    fs::{self, File, Permissions},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use tempfile::TempDir;

use super::{Load, Program, TurnTaker};
use crate::process::Process;

/// dpkg writes a file in pieces of about this size, and the page cache gets no larger folios.
const PIECE_BYTES: usize = 32 << 10;

/// A folder on a disk, as `/tmp` may be tmpfs. Other users can read it.
pub fn folder() -> Result<TempDir> {
    let folder = tempfile::tempdir_in("/var/tmp")?;
    fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    Ok(folder)
}

fn compile(folder: &Path, name: &str, source: &str, flags: &[&str]) -> Result<PathBuf> {
    fs::write(folder.join("turns.h"), include_str!("../../c/turns.h"))?;
    fs::write(folder.join("source.c"), source)?;
    let mut compiler = Command::new("cc");
    compiler.current_dir(folder).args(["-O2", "-Wall", "source.c", "-o", "linked"]).args(flags);
    Process::spawn(&mut compiler)?.finish()?;

    let (linked, path) = (fs::read(folder.join("linked"))?, folder.join(name));
    let mut file = File::create(&path)?;
    linked.chunks(PIECE_BYTES).try_for_each(|piece| file.write_all(piece))?;
    file.set_permissions(Permissions::from_mode(0o755))?;
    file.sync_all()?;
    Ok(path)
}

/// The library of `hugepaged --preload`. Every peer loads it, so that they differ in pages alone.
pub(super) fn alignment_library(folder: &Path) -> Result<PathBuf> {
    let source = include_str!("../../../daemon/preload/align.c");
    compile(folder, "align.so", source, &["-shared", "-fPIC"])
}

/// The folder goes at once. Its files live on while the program maps them.
pub fn lmdb(load: Load) -> Result<Box<dyn Program>> {
    let folder = folder()?;
    let program = compile(folder.path(), "lmdb", include_str!("../../c/lmdb.c"), &["-llmdb"])?;
    TurnTaker::start(
        Command::new(program).arg(folder.path().join("data")).arg(load.bytes.to_string()),
    )
}

pub fn code(load: Load) -> Result<Box<dyn Program>> {
    let (folder, size) = (folder()?, format!("-DTEXT_BYTES={}", load.bytes));
    let flags = [size.as_str(), "-Wl,-z,max-page-size=0x200000"];
    let program = compile(folder.path(), "code", include_str!("../../c/code.c"), &flags)?;
    TurnTaker::start(&mut Command::new(program))
}

pub fn mappers(count: u16, load: Load) -> Result<Box<dyn Program>> {
    let folder = folder()?;
    let program = compile(folder.path(), "mappers", include_str!("../../c/mappers.c"), &[])?;
    let mut command = Command::new(program);
    command.env("LD_PRELOAD", alignment_library(folder.path())?);
    TurnTaker::start(command.args([count.to_string(), load.bytes.to_string()]))
}

pub fn crowd(count: u16, load: Load) -> Result<Box<dyn Program>> {
    let folder = folder()?;
    let program = compile(folder.path(), "crowd", include_str!("../../c/crowd.c"), &[])?;
    TurnTaker::start(Command::new(program).args([count.to_string(), load.bytes.to_string()]))
}

#[cfg(test)]
mod twins {
    use hugepaged_tests::harness::{Launch, TreeMemory, eventually};
    use hugepaged_tests::needs_real_kernel;
    use hugepaged_types::{Bytes, Share};

    use super::*;
    use crate::collapse::CollapseLoop;

    const LOAD: Load = Load { bytes: 64 << 20, seconds: 0 };

    /// A third copy gets a bare collapse, which shows what this kernel can do for such a file.
    fn compare(start: fn(Load) -> Result<Box<dyn Program>>) {
        let mut copies = [(); 3].map(|()| start(LOAD).unwrap());
        let pids = copies.each_ref().map(|copy| copy.pid());
        let daemon = Launch::on([pids[1]]).start();
        let mut work = || {
            copies.iter_mut().for_each(|copy| _ = copy.turn().unwrap());
            pids.map(TreeMemory::of)
        };
        work();
        CollapseLoop::on_everything(pids[2]).stop().unwrap();
        let is_done = eventually(|| {
            let [_, managed, floor] = work();
            managed.pmd_mapped >= Share::percent(90).of(floor.pmd_mapped)
        });
        let [alone, managed, floor] = work();
        assert!(is_done, "{floor:?}\n{}", daemon.text(&format!("explain --pid {}", pids[1])));
        assert!(
            managed.total() <= Share::percent(102).of(alone.total()) + Bytes::mib(4),
            "{alone:?} alone, {managed:?} managed"
        );
        daemon.text("status --check");
        copies.iter_mut().for_each(|copy| copy.finish().unwrap());
    }

    #[test]
    fn lmdb_holds_what_its_twin_does_and_its_file_is_on_huge_pages() {
        needs_real_kernel!("cc");
        compare(lmdb);
    }

    #[test]
    fn large_code_holds_what_its_twin_does_and_is_on_huge_pages() {
        needs_real_kernel!("cc");
        compare(code);
    }
}
