//! Compiles the library of `--preload`, which the daemon embeds.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const SOURCE: &str = "preload/align.c";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let library =
        PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("align.so");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-O2", "-s", "-Wall", "-Wextra", SOURCE, "-o"]).arg(library);
    assert!(compiler.status().is_ok_and(|it| it.success()), "cc cannot compile {SOURCE}");
}
