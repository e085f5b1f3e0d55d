//! Threads on the other nodes that keep using one page while its mapping changes.

#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::{ptr, thread};

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::support::area::Area;
use crate::support::physical::try_frame;
use crate::support::process::{Child, Process};
use crate::support::sys::stay_on_cpu;
use crate::tables::Tables;

/// In r10 during a probe, whose r11 then says where to go on after a fault.
const PROBING: i64 = 0x7072_6f62;

/// What the page's first word must allow, and hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Nothing,
    ReadOnly(u32),
    Writable(u32),
}

extern "C" fn skip_probe(_: i32, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes the interrupted context, which only this handler uses.
    let registers = unsafe { &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs };
    if registers[libc::REG_R10 as usize] != PROBING {
        std::process::abort();
    }
    registers[libc::REG_R10 as usize] = registers[libc::REG_ERR as usize];
    registers[libc::REG_RIP as usize] = registers[libc::REG_R11 as usize];
}

pub fn survive_probes() {
    let action = SigAction::new(SigHandler::SigAction(skip_probe), SaFlags::empty(), SigSet::all());
    // SAFETY: the handler touches only its context.
    unsafe { sigaction(Signal::SIGSEGV, &action) }.unwrap();
}

/// Reads the word, or adds to it. A fault gives the processor's error code.
pub fn probe(addr: u64, add: Option<u32>) -> Result<u32, i64> {
    let (value, outcome): (u32, i64);
    // SAFETY: the page is a test's own, and `skip_probe` turns a fault into a jump to the end.
    unsafe {
        asm!(
            "lea r11, [rip + 3f]",
            "test {writes:e}, {writes:e}",
            "jz 2f",
            "lock xadd [{addr}], {value:e}",
            "jmp 3f",
            "2: mov {value:e}, [{addr}]",
            "3:",
            addr = in(reg) addr,
            writes = in(reg) u32::from(add.is_some()),
            value = inout(reg) add.unwrap_or(0) => value,
            inout("r10") PROBING => outcome,
            out("r11") _,
        );
    }
    if outcome == PROBING { Ok(value) } else { Err(outcome) }
}

/// `fourth` is a timeout or a count, and the second futex is the first.
pub fn futex(addr: u64, operation: i32, value: u32, fourth: usize, last: i32) -> nix::Result<i64> {
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel checks the address, and callers pass a live timeout or none.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_futex, addr, operation, value, fourth, addr, last)
    })
}

fn view_by_instructions(addr: u64) -> View {
    match (probe(addr, None), probe(addr, Some(0))) {
        (Err(_), Err(_)) => View::Nothing,
        (Ok(value), Err(_)) => View::ReadOnly(value),
        (_, Ok(value)) => View::Writable(value),
    }
}

/// The kernel makes both accesses with faults disabled. A wait can only confirm a guess.
fn view_by_futexes(addr: u64, guess: u32) -> View {
    let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    let timeout = ptr::from_ref(&at_once).expose_provenance();
    let add_nothing = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0);
    let written = futex(addr, libc::FUTEX_WAKE_OP, 0, 0, add_nothing);
    let value = match futex(addr, libc::FUTEX_WAIT, guess, timeout, 0) {
        Err(Errno::EFAULT) if written.is_err() => return View::Nothing,
        // Another watcher's write wakes a waiter.
        Ok(_) | Err(Errno::ETIMEDOUT) => guess,
        _ => !guess,
    };
    if written.is_ok() { View::Writable(value) } else { View::ReadOnly(value) }
}

pub struct Watch {
    pub addr: u64,
    /// Whether the watchers go on using the page during a change.
    racing: AtomicBool,
    over: AtomicBool,
    /// The number of the latest question, and its right answer.
    question: Mutex<(u32, View)>,
    asked: AtomicU32,
    answers: Mutex<Vec<View>>,
    watchers: usize,
}

impl Watch {
    /// Runs rounds of `body` on CPU 0 of a replicated child. Every other round races the watchers.
    pub fn run(lab: &Tables, page: usize, mut body: impl FnMut(&Self, &mut Area)) {
        const ROUNDS: usize = 12;
        Child::spawn(|_| {
            let (me, mut area) = (Process::current(), Area::empty(4));
            let watch = &Self {
                addr: area.pointer(page).expose_provenance() as u64,
                racing: false.into(),
                over: false.into(),
                question: Mutex::new((0, View::Nothing)),
                asked: 0.into(),
                answers: Mutex::default(),
                watchers: lab.cpus().skip(1).count(),
            };
            survive_probes();
            stay_on_cpu(0);
            lab.replicate(&me);
            thread::scope(|scope| {
                let _end = EndOnDrop(watch);
                lab.cpus().skip(1).for_each(|cpu| drop(scope.spawn(move || watch.watch(cpu))));
                for round in 0..ROUNDS {
                    watch.racing.store(round % 2 == 1, SeqCst);
                    body(watch, &mut area);
                }
            });
            assert!(lab.replicas(&me).iter().all(|it| it.faults > 0 && it.flushes > 0));
        })
        .join();
    }

    pub fn is_racing(&self) -> bool {
        self.racing.load(SeqCst)
    }

    /// Asserts that all see this, the watchers first, and that the kernel has the page that they saw.
    #[track_caller]
    pub fn expect(&self, view: View) {
        let number = self.asked.load(SeqCst) + 1;
        *self.question.lock().unwrap() = (number, view);
        self.asked.store(number, SeqCst);
        while self.answers.lock().unwrap().len() < 2 * self.watchers {
            thread::yield_now();
        }
        let answers = std::mem::take(&mut *self.answers.lock().unwrap());
        assert!(answers.iter().all(|&seen| seen == view), "{answers:?}, and not {view:?}");
        assert!(view == View::Nothing || try_frame(&Process::current(), self.addr).is_some());
        assert_eq!(view_by_instructions(self.addr), view);
    }

    /// Gives the word a value that it never had, and asserts that all see it.
    #[track_caller]
    pub fn renew(&self) -> u32 {
        let value = self.asked.load(SeqCst) + 1;
        probe(self.addr, Some(value.wrapping_sub(probe(self.addr, None).unwrap()))).unwrap();
        self.expect(View::Writable(value));
        value
    }

    fn watch(&self, cpu: usize) {
        stay_on_cpu(cpu);
        let mut answered = 0;
        while !self.over.load(SeqCst) {
            if self.asked.load(SeqCst) != answered {
                let (number, view) = *self.question.lock().unwrap();
                let guess = if let View::ReadOnly(it) | View::Writable(it) = view { it } else { 0 };
                // Whichever comes first meets what the change left in the replica.
                let seen = if (number / 3) % 2 == 0 {
                    [view_by_futexes(self.addr, guess), view_by_instructions(self.addr)]
                } else {
                    [view_by_instructions(self.addr), view_by_futexes(self.addr, guess)]
                };
                self.answers.lock().unwrap().extend(seen);
                answered = number;
            } else if self.is_racing() {
                view_by_instructions(self.addr);
            }
        }
    }
}

/// So that a failed assertion does not leave the watchers running.
struct EndOnDrop<'a>(&'a Watch);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        self.0.over.store(true, SeqCst);
    }
}
