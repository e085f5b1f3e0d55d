//! `--preload`: has the command load the library that aligns large shared mappings.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/align.so"));
const PACKAGED: &str = "/usr/lib/hugepaged/libhugepaged-align.so";
/// Every `exec` of the command's descendants loads it again, perhaps as another user and after the
/// daemon has gone. So the copy stays, in a folder that only root can write to.
const COPY: &str = "/var/lib/hugepaged/libhugepaged-align.so";

/// The command's `LD_PRELOAD`. What the caller preloads comes first, and so keeps its own `mmap`.
pub fn ld_preload() -> anyhow::Result<OsString> {
    let library = if Path::new(PACKAGED).exists() {
        PACKAGED
    } else {
        install(Path::new(COPY)).with_context(|| format!("--preload cannot write {COPY}"))?;
        COPY
    };
    let mut list = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    if !list.is_empty() {
        list.push(":");
    }
    list.push(library);
    Ok(list)
}

/// Replaces an older copy by a rename, since running programs have it mapped.
fn install(path: &Path) -> io::Result<()> {
    if fs::read(path).is_ok_and(|copy| copy == LIBRARY) {
        return Ok(());
    }
    let folder = path.parent().expect("the path is absolute");
    if !folder.exists() {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(LIBRARY)?;
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    file.persist(path)?;
    Ok(())
}
