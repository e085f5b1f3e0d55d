//! Programs whose hot memory is shared or a file's: with the daemon, after a bare collapse, and
//! twice with neither, as a control.

use std::{slice, time::Instant};

use anyhow::Result;
use hugepaged_tests::harness::TreeMemory;

use crate::{
    collapse::CollapseLoop,
    daemon::Daemon,
    host,
    programs::{Load, Program, compiled, jvm, postgres},
    round,
    size::{GIB, MIB, mebibytes},
    statistics::Spread,
    target::{Bound, judge},
};

const SECONDS: u32 = 30;
/// The daemon is given this long, in which its program runs alone.
const RAMP_SECONDS: f64 = 20.0;

type Start = fn(Load) -> Result<Box<dyn Program>>;

/// One round. Speeds are steady rates, as ratios.
struct Figures {
    /// Infinite if the wanted share was not reached.
    seconds_to_huge: f64,
    huge_share: f64,
    speed: f64,
    control_speed: f64,
    speed_against_floor: f64,
    memory: f64,
    page_tables: [f64; 3],
}

fn huge_share(program: &dyn Program) -> f64 {
    let memory = TreeMemory::of(program.pid());
    (memory.pmd_mapped.0 as f64 / program.hot_bytes().unwrap_or(memory.mapped.0) as f64).min(1.0)
}

/// Runs the program until that share of its hot memory is huge.
fn ramp(program: &mut Box<dyn Program>, wanted: f64) -> Result<f64> {
    let started = Instant::now();
    while started.elapsed().as_secs_f64() < RAMP_SECONDS {
        round::take_turns(slice::from_mut(program), 1)?;
        if huge_share(&**program) >= wanted {
            return Ok(started.elapsed().as_secs_f64());
        }
    }
    Ok(f64::INFINITY)
}

fn measure(start: Start, load: Load, wanted: f64, number: u16) -> Result<Figures> {
    let mut programs = (0..4).map(|_| start(load)).collect::<Result<Vec<_>>>()?;
    // So that no peer always gets the first pick of memory.
    programs.rotate_left(usize::from(number) % 4);
    let [base, control, managed, floor] = [0, 1, 2, 3];
    // The others warm up as long as the managed one does.
    let daemon = Daemon::attach(&[programs[managed].pid()], "", &[])?;
    let started = Instant::now();
    let seconds_to_huge = ramp(&mut programs[managed], wanted)?;
    let warm_up = u32::try_from(started.elapsed().as_secs())?;
    let collapse = CollapseLoop::on_everything(programs[floor].pid());
    for peer in [base, control, floor] {
        round::take_turns(slice::from_mut(&mut programs[peer]), warm_up)?;
    }
    collapse.stop()?;

    let series = round::take_turns(&mut programs, load.seconds)?;
    let speed =
        |peer: usize, against: usize| series[peer].whole_rate() / series[against].whole_rate();
    let [alone, with_daemon, collapsed] =
        [base, managed, floor].map(|peer| TreeMemory::of(programs[peer].pid()));
    let figures = Figures {
        seconds_to_huge,
        huge_share: huge_share(&*programs[managed]),
        speed: speed(managed, base),
        control_speed: speed(control, base),
        speed_against_floor: speed(managed, floor),
        memory: with_daemon.total().0 as f64 / alone.total().0 as f64,
        page_tables: [alone, with_daemon, collapsed].map(|it| mebibytes(it.page_tables.0)),
    };
    daemon.stop()?;
    programs.iter_mut().try_for_each(|program| program.finish())?;
    Ok(figures)
}

struct Rounds(Vec<Figures>);

impl Rounds {
    fn run(start: Start, bytes: u64, wanted: f64, rounds: u16) -> Result<Self> {
        let load = Load { bytes: host::affordable_size(bytes * 4)? / 4, seconds: SECONDS };
        let all = (0..rounds).map(|number| measure(start, load, wanted, number));
        let all = Self(all.collect::<Result<_>>()?);
        let show = |name, figure| all.of(figure).map(|spread| println!("{name}: {spread:.3}"));
        println!("Size: {} MiB", mebibytes(load.bytes));
        show("Speed against no daemon", |it| it.speed);
        show("No daemon against no daemon", |it| it.control_speed);
        show("MiB of page tables with no daemon", |it| it.page_tables[0]);
        show("MiB of page tables with the daemon", |it| it.page_tables[1]);
        show("MiB of page tables after a bare collapse", |it| it.page_tables[2]);
        judge(
            "share of the hot part on huge pages",
            Bound::AtLeast(wanted),
            all.of(|it| it.huge_share),
        );
        judge("seconds until then", Bound::AtMost(RAMP_SECONDS), all.of(|it| it.seconds_to_huge));
        judge("PSS and page tables against no daemon", Bound::AtMost(1.02), all.of(|it| it.memory));
        Ok(all)
    }

    fn of(&self, figure: fn(&Figures) -> f64) -> Option<Spread> {
        Spread::of(self.0.iter().map(figure))
    }
}

pub fn postgres(rounds: u16) -> Result<()> {
    let all = Rounds::run(postgres::selects, 512 * MIB, 0.95, rounds)?;
    let saving = all.of(|it| it.page_tables[0] / it.page_tables[1]);
    judge("times fewer page tables", Bound::AtLeast(10.0), saving);
    judge("speed against no daemon", Bound::AtLeast(1.0), all.of(|it| it.speed));
    Ok(())
}

fn against_floor(start: Start, bytes: u64, rounds: u16) -> Result<()> {
    let all = Rounds::run(start, bytes, 0.9, rounds)?;
    judge(
        "speed against a bare collapse",
        Bound::AtLeast(0.98),
        all.of(|it| it.speed_against_floor),
    );
    Ok(())
}

pub fn zgc(rounds: u16) -> Result<()> {
    against_floor(jvm::on_zgc, 512 * MIB, rounds)
}

pub fn lmdb(rounds: u16) -> Result<()> {
    against_floor(compiled::lmdb, GIB, rounds)
}

pub fn code(rounds: u16) -> Result<()> {
    against_floor(compiled::code, 64 * MIB, rounds)
}
