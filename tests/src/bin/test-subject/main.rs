//! A process that shapes its memory as a test orders: one JSON line in, one number out.

#![allow(unsafe_code)]

mod arena;
mod guest;
mod objects;
mod tricks;

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{env, thread};

use hugepaged_tests::order::{ARENA_START, Order};
use nix::sys::prctl;

use crate::arena::Arena;

fn main() {
    let arena = Arc::new(Mutex::new(Arena::default()));
    let heated = Arc::clone(&arena);
    thread::spawn(move || {
        loop {
            let is_busy = heated.lock().unwrap().work();
            // A short sleep lets an order take the lock.
            thread::sleep(Duration::from_micros(if is_busy { 20 } else { 5000 }));
        }
    });

    let (jobs, inbox) = mpsc::sync_channel::<Box<dyn FnOnce() + Send>>(0);
    thread::spawn(move || inbox.into_iter().for_each(|job| job()));

    let (mut fork, mut pins) = (None, Vec::new());
    println!("0");
    for line in io::stdin().lines() {
        let order = serde_json::from_str(&line.unwrap()).unwrap();
        let mut arena = arena.lock().unwrap();
        let mut answer = 0;
        match order {
            Order::Reserve { regions } => arena.reserve(regions),
            Order::Fill { regions, pages } => arena.fill(regions, pages),
            Order::FillInThread { regions, is_new } => {
                let (done, result) = mpsc::channel();
                let mut taken = std::mem::take(&mut *arena);
                let fill = move || {
                    taken.fill(regions, 512);
                    done.send(taken).unwrap();
                };
                if is_new {
                    drop(thread::spawn(fill))
                } else {
                    jobs.send(Box::new(fill)).unwrap()
                }
                *arena = result.recv().unwrap();
            }
            Order::Touch { regions, pages } => arena.touch(regions, pages),
            Order::Rewrite(regions) => arena::rewrite(regions),
            Order::Work(work) => arena.work = work,
            Order::ReadHoles(regions) => arena.read_holes(regions),
            Order::Purge { regions, keep } => arena.purge(regions, keep, libc::MADV_DONTNEED),
            Order::FreeLazily { regions, keep } => arena.purge(regions, keep, libc::MADV_FREE),
            Order::Remap { regions, to } => arena.remap(regions, to, 0),
            Order::RemapUnaligned { regions, to } => arena.remap(regions, to, 100),
            Order::UnmapTails { regions, keep } => arena.unmap_tails(regions, keep),
            Order::Share(regions) => arena::share(regions),
            Order::Attach { regions } => {
                _ = objects::attach(ARENA_START, arena::length(&(0..regions)))
            }
            Order::MapObject { path, regions, first_page, how } => {
                objects::map(&path, regions, first_page, how)
            }
            Order::MapAnywhere { regions, is_sysv } => {
                answer = objects::map_anywhere(regions, is_sysv)
            }
            Order::Adopt { regions, pages } => arena.adopt(regions, pages),
            Order::Punch { regions, keep } => arena.purge(regions, keep, libc::MADV_REMOVE),
            Order::DropHeads { regions, pages } => objects::drop_heads(regions, pages),
            Order::MapByPtes(regions) => objects::map_by_ptes(regions),
            Order::Seal(regions) => objects::seal(regions),
            Order::TryCollapse(region) => answer = objects::try_collapse(region).into(),
            Order::DisableThpExceptAdvised => answer = tricks::disable_thp_except_advised().into(),
            Order::StackWithMarker(regions) => answer = tricks::run_on_marked_stack(regions).into(),
            Order::RegisterNotifier => _ = guest::create_machine(),
            Order::ExitMainThread => {
                drop(arena);
                println!("0");
                tricks::exit_thread()
            }
            Order::Heat(regions) => arena.hot = regions,
            Order::Advise { regions, advice } => arena::advise(regions, advice),
            Order::Unmap(region) => arena.unmap(region),
            Order::Pin(region) => pins.push(tricks::pin(region)),
            Order::Unpin => pins.clear(),
            Order::Lock(regions) => tricks::lock(regions),
            Order::RegisterUserfaultfd(regions) => tricks::register_userfaultfd(regions),
            Order::DisableThp(disabled) => prctl::set_thp_disable(disabled).unwrap(),
            Order::RunInRealTime => [tricks::run_in_real_time, || ()]
                .into_iter()
                .for_each(|job| jobs.send(Box::new(job)).unwrap()),
            Order::Fork => {
                answer = fork.insert(tricks::fork(Duration::MAX)).as_raw().unsigned_abs().into()
            }
            Order::EndFork => tricks::end(fork.take().unwrap()),
            Order::Threads { count, deep } => tricks::start_threads(count, deep),
            Order::Churn(count) => tricks::churn(count),
            Order::MapShared { path, regions } => tricks::map_shared(&path, regions),
            Order::MapHugetlb(regions) => tricks::map_hugetlb(regions),
            Order::FillAlike(regions) => arena::fill_alike(regions),
            Order::RunGuest(regions) => guest::run(regions, 1, &[None]),
            Order::RunWideGuest { regions, cpus } => {
                guest::run(regions, 512, &Vec::from_iter(cpus.into_iter().map(Some)))
            }
            Order::Fragment(regions) => tricks::fragment(regions),
            Order::Scatter { regions, percent_freed } => tricks::scatter(regions, percent_freed),
            Order::Rename(name) => std::fs::write("/proc/self/comm", name).unwrap(),
            Order::Exec => {
                panic!("{}", Command::new("/proc/self/exe").args(env::args().skip(1)).exec())
            }
            Order::Verify => answer = arena.verify(true),
            Order::VerifyData => answer = arena.verify(false),
        }
        println!("{answer}");
    }
}
