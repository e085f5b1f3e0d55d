//! The account that a command runs as under `sudo`.

use std::ffi::CString;
use std::io;

use nix::unistd::{self, Gid, Uid, User};

#[derive(Debug)]
pub struct Account {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    pub(super) user: Option<User>,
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
        let user = User::from_uid(uid).ok().flatten();
        let gid = id("SUDO_GID")?.map(Gid::from_raw).or(user.as_ref().map(|user| user.gid));
        let gid = gid.ok_or_else(|| io::Error::other("SUDO_UID is set and SUDO_GID is not"))?;
        let groups = match &user {
            Some(user) => unistd::getgrouplist(&CString::new(user.name.as_str())?, gid)?,
            None => vec![gid],
        };
        Ok(Some(Self { uid, gid, groups, user }))
    }

    /// Switches to this account, and gives up root for good.
    pub(super) fn drop_privileges(&self) -> nix::Result<()> {
        unistd::setgroups(&self.groups)?;
        unistd::setgid(self.gid)?;
        unistd::setuid(self.uid)
    }
}
