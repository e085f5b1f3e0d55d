//! The account that a command runs as under `sudo`.

#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::unistd::{self, Gid, Uid};

use crate::host::User;

#[derive(Debug)]
pub struct Account {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    user: Option<User>,
}

impl Account {
    /// Whoever ran `sudo`, if that is how we became root.
    pub fn invoking_user() -> io::Result<Option<Self>> {
        let id = |name| match std::env::var(name).ok().map(|text| text.parse::<u32>()) {
            Some(Err(_)) => Err(io::Error::other(format!("{name} is not a number"))),
            parsed => Ok(parsed.and_then(Result::ok)),
        };
        let Some(uid) = id("SUDO_UID")?
            .map(Uid::from_raw)
            .filter(|uid| !uid.is_root() && Uid::effective().is_root())
        else {
            return Ok(None);
        };
        let user = User::find(uid);
        let gid = id("SUDO_GID")?.map(Gid::from_raw).or(user.as_ref().map(|user| user.gid));
        let gid = gid.ok_or_else(|| io::Error::other("SUDO_UID is set and SUDO_GID is not"))?;
        let groups = match &user {
            Some(user) => user.groups(gid)?,
            None => vec![gid],
        };
        Ok(Some(Self { uid, gid, groups, user }))
    }

    /// Has the command run as this account, with no way back to root.
    pub fn apply_to(self, command: &mut Command) {
        if let Some(user) = &self.user {
            command.env("USER", &user.name).env("LOGNAME", &user.name).env("HOME", &user.home);
        }
        let drop_privileges = move || {
            unistd::setgroups(&self.groups)?;
            unistd::setgid(self.gid)?;
            Ok(unistd::setuid(self.uid)?)
        };
        // SAFETY: these calls allocate nothing, and the standard library makes the same after a fork.
        unsafe { command.pre_exec(drop_privileges) };
    }
}
