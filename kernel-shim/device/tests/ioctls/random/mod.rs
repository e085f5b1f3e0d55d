//! Random calls, some of them mangled, against processes that keep changing their memory.
//!
//! `HUGEPAGED_SEED` fixes each thread's choices, though not how they interleave.
//! `HUGEPAGED_FUZZ_SECONDS` is the shortest run: it goes on until enough calls have succeeded.
//! A new primitive joins in `primitives.rs`, and a new way to change memory in `victim.rs`.

mod mangle;
mod primitives;
mod victim;

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use nix::errno::Errno;

use self::primitives::{PRIMITIVES, Primitive};
use crate::support::area::Area;
use crate::support::lab::{DEVICE, Lab};
use crate::support::process::{Child, Process};

/// How long past its time a run may go on in search of successes.
const PATIENCE: Duration = Duration::from_secs(120);

fn from_environment(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().expect(name))
}

#[derive(Debug, Default)]
struct Tally {
    successes: BTreeMap<&'static str, usize>,
    refusals: BTreeMap<String, usize>,
}

impl Tally {
    fn is_enough(&self) -> bool {
        let has_enough = |p: &Primitive| self.successes.get(p.name) >= Some(&p.least_successes);
        PRIMITIVES.iter().all(has_enough)
    }
}

fn call_once(rng: &mut Rng, device: &File, process: &Process, start: u64, tally: &Mutex<Tally>) {
    let weighted = PRIMITIVES.iter().flat_map(|p| std::iter::repeat_n(p, p.weight));
    let primitive = rng.choice(weighted.collect::<Vec<_>>()).unwrap();
    let mut call = (primitive.call)(rng, process, start);
    let mangled = rng.u8(..5) == 0;
    if mangled {
        mangle::mangle(rng, &mut call);
    }
    let result = call.run(device);
    let mut tally = tally.lock().unwrap();
    match result {
        // It may have meant anything, so it has only to do no harm.
        Ok(()) if mangled => {}
        Ok(()) => *tally.successes.entry(primitive.name).or_default() += (primitive.judge)(&call),
        Err(errno) => {
            let expected = match errno {
                Errno::ESRCH => true,
                Errno::EBUSY => ["govern", "replicate"].contains(&primitive.name),
                Errno::EINVAL | Errno::E2BIG | Errno::EFAULT | Errno::EBADF | Errno::ENOTTY => {
                    mangled
                }
                _ => false,
            };
            assert!(expected, "{errno} from {}", call.describe());
            *tally.refusals.entry(format!("{errno:?}")).or_default() += 1;
        }
    }
}

/// Goes on for as long as any victim lives, so that calls meet dying and dead ones too.
fn keep_calling(mut rng: Rng, victims: &[Child], start: u64, tally: &Mutex<Tally>) {
    let mut device = File::open(DEVICE).unwrap();
    while !victims.iter().all(Child::has_exited) {
        let victim = rng.choice(victims).unwrap();
        call_once(&mut rng, &device, victim, start, tally);
        if rng.u8(..100) == 0 {
            device = File::open(DEVICE).unwrap();
        }
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn random_calls_change_no_byte() {
    let _lab = Lab::enter();
    let seed = from_environment("HUGEPAGED_SEED", 1);
    let until =
        Instant::now() + Duration::from_secs(from_environment("HUGEPAGED_FUZZ_SECONDS", 15));
    println!("HUGEPAGED_SEED={seed}");
    let mut rng = Rng::with_seed(seed);
    let mut area = Area::empty(victim::REGIONS);
    let start = area.start();
    let tally = Mutex::new(Tally::default());
    while Instant::now() < until || !tally.lock().unwrap().is_enough() {
        assert!(Instant::now() < until + PATIENCE, "too few successes: {tally:?}");
        let victims =
            [rng.fork(), rng.fork()].map(|rng| Child::spawn(|_| victim::live(rng, &mut area)));
        thread::scope(|scope| {
            for rng in [rng.fork(), rng.fork()] {
                scope.spawn(|| keep_calling(rng, &victims, start, &tally));
            }
        });
        for victim in victims {
            victim.join();
        }
    }
    println!("{:?}", tally.into_inner().unwrap());
}
