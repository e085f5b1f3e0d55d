//! The twin suite's program for any `malloc`, which `LD_PRELOAD` chooses. `harness::twin` has the phases.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::hint::black_box;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, io, thread};

use nix::sys::signal::{Signal, kill};
use nix::sys::{prctl, wait};
use nix::unistd::{self, ForkResult, Pid};

const RECORD: usize = 64 << 10;

type Record = Vec<Box<[u8]>>;

fn record(random: &mut fastrand::Rng) -> Record {
    let size = 512 << random.u8(..5);
    (0..RECORD / size).map(|_| vec![1; size].into()).collect()
}

/// Each allocator has its own call for this, and each of these ignores or accepts a 1. jemalloc
/// needs none.
fn give_memory_back() {
    for name in
        [c"malloc_trim", c"MallocExtension_ReleaseFreeMemory", c"mi_collect"].map(CStr::as_ptr)
    {
        // SAFETY: `name` is a C string.
        let symbol = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name) };
        // SAFETY: each is null, or a C function that takes at most one integer.
        let release: Option<extern "C" fn(usize)> = unsafe { std::mem::transmute(symbol) };
        release.into_iter().for_each(|release| release(1));
    }
}

fn fork() -> Pid {
    // SAFETY: the child only makes system calls.
    match unsafe { unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            let _ = prctl::set_pdeathsig(Signal::SIGKILL);
            loop {
                unistd::pause();
            }
        }
    }
}

fn main() {
    let count: usize = env::args().nth(1).unwrap().parse().unwrap();
    let records = Arc::new(Mutex::new(Vec::<Record>::new()));
    let read = Arc::clone(&records);
    thread::spawn(move || {
        loop {
            for object in read.lock().unwrap().iter().flatten() {
                object.iter().step_by(4096).for_each(|byte| _ = black_box(*byte));
            }
            thread::sleep(Duration::from_millis(100));
        }
    });

    let (mut random, mut child) = (fastrand::Rng::with_seed(1), None);
    println!("0");
    for line in io::stdin().lines() {
        let mut records = records.lock().unwrap();
        match line.unwrap().as_str() {
            "grow" => records.extend((0..count).map(|_| record(&mut random))),
            "churn" => (0..count).for_each(|_| {
                let index = random.usize(..count);
                records[index].clear();
                records[index] = record(&mut random);
            }),
            "fork" => {
                child = Some(fork());
                records.iter_mut().step_by(4).flatten().for_each(|object| object.fill(2));
            }
            "reap" => {
                kill(child.unwrap(), Signal::SIGKILL).unwrap();
                wait::waitpid(child.take(), None).unwrap();
            }
            "shrink" => {
                records.retain(|_| random.u8(..8) == 0);
                give_memory_back();
            }
            "regrow" => {
                records.extend((0..count * 3 / 8).map(|_| vec![vec![3; 4 * RECORD].into()]))
            }
            other => panic!("no phase is called {other}"),
        }
        println!("{}", child.map_or(0, Pid::as_raw));
    }
}
