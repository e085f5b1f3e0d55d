//! A JVM that runs `java/Sessions.java`.

use std::{fs, process::Command};

use anyhow::Result;

use super::{Load, Pages, Program, TurnTaker, preload};

pub fn sessions(load: Load, pages: Pages) -> Result<Box<dyn Program>> {
    let mut java = preload::command("java", pages)?;
    java.args(["-Xmn64m", "-XX:+UseSerialGC"]);
    java.args((pages == Pages::Huge).then_some("-XX:+UseTransparentHugePages"));
    start(java, load)
}

/// ZGC keeps its heap in a memfd.
pub fn on_zgc(load: Load) -> Result<Box<dyn Program>> {
    let mut java = Command::new("java");
    java.arg("-XX:+UseZGC");
    start(java, load)
}

fn start(mut java: Command, load: Load) -> Result<Box<dyn Program>> {
    let source = tempfile::Builder::new().suffix(".java").tempfile()?;
    fs::write(&source, include_str!("../../java/Sessions.java"))?;
    let heap = load.bytes * 3 / 2 + (128 << 20);
    // A heap of fixed shape, so that peers differ in their pages alone.
    java.args([format!("-Xms{heap}"), format!("-Xmx{heap}")]);
    TurnTaker::start(java.arg(source.path()).arg(load.bytes.to_string()))
}
