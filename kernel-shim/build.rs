//! Compiles the BPF page-table reader, and generates the types that it shares with Rust.

use std::path::PathBuf;
use std::{env, process};

use bindgen::callbacks::{DeriveInfo, ParseCallbacks};

const SOURCE: &str = "bpf/reader.bpf.c";

#[derive(Debug)]
struct PlainData;

impl ParseCallbacks for PlainData {
    fn add_derives(&self, _: &DeriveInfo<'_>) -> Vec<String> {
        vec!["bytemuck::Pod".into(), "bytemuck::Zeroable".into()]
    }
}

fn main() {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    if process::Command::new(&clang).arg("--version").output().is_err() {
        println!(
            "cargo::error=hugepaged needs clang 14 or later to build its BPF program, and `{clang}` \
             does not run. Install it (Debian and Ubuntu: apt install clang), or name it in CLANG."
        );
        return;
    }
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    libbpf_cargo::SkeletonBuilder::new()
        .source(SOURCE)
        .clang(clang)
        .clang_args(["-Wall", "-Werror"])
        .obj(out_dir.join("reader.bpf.o"))
        .build()
        .unwrap_or_else(|error| panic!("cannot compile {SOURCE}: {error:#}"));
    let types = bindgen::builder()
        .headers(["bpf/kernel_types.h", "bpf/reader.h"])
        .allowlist_file("bpf/reader.h")
        .generate_comments(false)
        .parse_callbacks(Box::new(PlainData))
        .generate()
        .expect("bpf/reader.h is valid C");
    types.write_to_file(out_dir.join("reader.rs")).expect("OUT_DIR is writable");
}
