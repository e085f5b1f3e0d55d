//! The host's users, as its name service knows them.
//!
//! A static program that loads the modules of another glibc crashes, so it asks the host's tools.

use std::ffi::{CString, OsStr};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nix::unistd::{self, Gid, Uid};

const IS_STATIC: bool = cfg!(target_feature = "crt-static");

#[derive(Debug, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub gid: Gid,
    pub home: PathBuf,
}

impl User {
    pub fn find(uid: Uid) -> Option<Self> {
        if IS_STATIC { Self::by_getent(uid) } else { Self::by_libc(uid) }
    }

    /// The user's groups, and this one.
    pub fn groups(&self, gid: Gid) -> io::Result<Vec<Gid>> {
        if IS_STATIC {
            self.groups_by_id(gid)
        } else {
            Ok(unistd::getgrouplist(&CString::new(self.name.as_str())?, gid)?)
        }
    }

    fn by_libc(uid: Uid) -> Option<Self> {
        let user = unistd::User::from_uid(uid).ok()??;
        Some(Self { name: user.name, gid: user.gid, home: user.dir })
    }

    fn by_getent(uid: Uid) -> Option<Self> {
        let line = output_of("/usr/bin/getent", &["passwd", &uid.to_string()]).ok()?;
        let fields: Vec<_> = line.split(|&byte| byte == b':').collect();
        let [name, _, _, gid, _, home, _] = fields[..] else { return None };
        Some(Self {
            name: String::from_utf8_lossy(name).into(),
            gid: Gid::from_raw(str::from_utf8(gid).ok()?.parse().ok()?),
            home: OsStr::from_bytes(home).into(),
        })
    }

    fn groups_by_id(&self, gid: Gid) -> io::Result<Vec<Gid>> {
        let line = output_of("/usr/bin/id", &["-G", "--", &self.name])?;
        let line = String::from_utf8_lossy(&line);
        let listed = line.split_whitespace().filter_map(|it| it.parse().ok()).map(Gid::from_raw);
        // `id` adds the user's primary group, which `gid` replaces.
        Ok([gid].into_iter().chain(listed.filter(|&it| it != gid && it != self.gid)).collect())
    }
}

fn output_of(program: &str, arguments: &[&str]) -> io::Result<Vec<u8>> {
    let mut command = Command::new(program);
    command.args(arguments).env_clear().stdin(Stdio::null()).stderr(Stdio::null());
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let mut output = Vec::new();
    let read = child.stdout.take().expect("it is piped").read_to_end(&mut output);
    // This fails where our caller ignores SIGCHLD, and the output is as good.
    let _ = child.wait();
    read.and(Ok(output))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_hosts_tools_agree_with_libc() {
        let set = |groups: Vec<Gid>| BTreeSet::from_iter(groups.into_iter().map(Gid::as_raw));
        for uid in [0, 1, 65534, 4_000_000, Uid::effective().as_raw()].map(Uid::from_raw) {
            assert_eq!(User::by_getent(uid), User::by_libc(uid));
            let Some(user) = User::by_libc(uid) else { continue };
            for gid in [user.gid, Gid::from_raw(4242)] {
                assert_eq!(set(user.groups_by_id(gid).unwrap()), set(user.groups(gid).unwrap()));
            }
        }
        assert_eq!(User::by_getent(Uid::from_raw(0)).unwrap().name, "root");
    }
}
