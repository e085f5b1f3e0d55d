//! MGLRU's aging of a leaf.

use std::hint::black_box;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use crate::gigabyte::{PAGES, region};
use crate::rig::Rig;
use crate::support::cgroup::Cgroup;
use crate::support::guest::{MGLRU, Setting, read, wait_until, write};
use crate::support::process::Child;
use crate::support::sys::stay_on_cpu;

const GENERATIONS: &str = "/sys/kernel/debug/lru_gen";

/// The id of the test's cgroup, and its generations on a node: their numbers and anonymous pages.
fn generations(node: usize) -> (usize, Vec<(usize, usize)>) {
    let text = read(GENERATIONS);
    // The last test's is listed first, until it has gone offline.
    let cgroup = text.rsplit("memcg ").find(|it| it.contains("/mmshim-test")).unwrap();
    let field = |line: &str, index| line.split_whitespace().nth(index).unwrap().parse().unwrap();
    let lines = cgroup.split(" node ").nth(node + 1).unwrap().lines().skip(1);
    (field(cgroup, 0), lines.map(|line| (field(line, 0), field(line, 2))).collect())
}

/// Returns the anonymous pages that the walks found in use.
fn age() -> usize {
    let age_node = |node| {
        let (id, before) = generations(node);
        let &(youngest, _) = before.last().unwrap();
        write(GENERATIONS, &format!("+ {id} {node} {youngest} 1 1"));
        generations(node).1.iter().find(|&&(number, _)| number == youngest).unwrap().1
    };
    (0..2).map(age_node).sum()
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn aging_keeps_a_leaf_and_sees_whether_it_is_used() {
    let (rig, cgroup, _mglru) = (Rig::enter(), Cgroup::create(), Setting::new(MGLRU, "y"));
    Child::spawn(|_| {
        cgroup.join();
        let memory = rig.leaf();
        age();
        for used in [false, true, false] {
            if used {
                memory.check(region(300));
            }
            let young = age();
            assert!(memory.has_leaf());
            assert!(if used { young >= PAGES } else { young < PAGES / 8 }, "{young} pages");
        }
    })
    .join();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_leaf_that_never_leaves_the_tlb_stays_young() {
    let (rig, cgroup, _mglru) = (Rig::enter(), Cgroup::create(), Setting::new(MGLRU, "y"));
    Child::spawn(|_| {
        cgroup.join();
        let (memory, reads) = (rig.leaf(), AtomicU64::new(0));
        let (word, is_over) = (&memory.words(0)[0], AtomicBool::new(false));
        stay_on_cpu(0);
        let young = thread::scope(|scope| {
            scope.spawn(|| {
                stay_on_cpu(1);
                while !is_over.load(Relaxed) {
                    black_box(word.load(Relaxed));
                    reads.fetch_add(1, Relaxed);
                }
            });
            let young = [(); 4].map(|()| {
                let before = reads.load(Relaxed);
                wait_until("it has read again", || reads.load(Relaxed) > before + 1);
                age()
            });
            is_over.store(true, Relaxed);
            young
        });
        assert!(young[1..].iter().all(|&pages| pages >= PAGES), "{young:?}");
    })
    .join();
}
