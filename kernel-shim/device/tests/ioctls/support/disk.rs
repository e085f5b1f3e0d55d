//! An ext4 on a loop device.

use std::fs::{self, File};
use std::process::Command;

const IMAGE: &str = "/dev/shm/mmshim-test.ext4";
const MOUNT: &str = "/tmp/mmshim-test.ext4";

fn run(program: &str, arguments: &[&str]) {
    let mut command = Command::new(program);
    let output = command.args(arguments).env("PATH", "/usr/sbin:/usr/bin").output().unwrap();
    assert!(output.status.success(), "{program}: {output:?}");
}

/// It is unmounted when dropped.
pub struct Disk(());

impl Disk {
    pub fn new() -> Self {
        run("mkfs.ext4", &["-qF", "-b", "4096", IMAGE, "32M"]);
        fs::create_dir_all(MOUNT).unwrap();
        run("mount", &["-o", "loop", IMAGE, MOUNT]);
        Self(())
    }

    pub fn create(&self, name: &str) -> File {
        File::create_new(format!("{MOUNT}/{name}")).unwrap()
    }

    /// Writers sleep until the result is dropped.
    #[allow(dead_code, reason = "only the tables suite freezes")]
    pub fn freeze(&self) -> impl Drop {
        struct Frozen;
        impl Drop for Frozen {
            fn drop(&mut self) {
                run("fsfreeze", &["--unfreeze", MOUNT]);
            }
        }
        run("fsfreeze", &["--freeze", MOUNT]);
        Frozen
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        run("umount", &["--lazy", MOUNT]);
        fs::remove_file(IMAGE).unwrap();
    }
}
