//! HawkEye's table 9: a random walker and a streamer of equal coverage share a budget that fits one.

use std::thread;

use anyhow::Result;

use crate::{
    daemon::Daemon,
    host,
    peer::Peer,
    process::memory_of,
    programs::{Load, Program, Start, workload},
    report::{cell, new_table},
    round,
    size::GIB,
    statistics::Spread,
    target::{Bound, judge},
};

const POLICIES: [&str; 3] = ["sequential", "coverage", "mmu-overhead"];

struct Outcome {
    walkers_share: f64,
    /// The walker's and the streamer's, against their twins on 4 KiB pages.
    speeds: [f64; 2],
}

pub fn run(rounds: u16) -> Result<()> {
    let load = Load { bytes: 1 << (host::affordable_size(8 * GIB)? / 4).ilog2(), seconds: 18 };
    let mut outcomes: [Vec<Outcome>; POLICIES.len()] = Default::default();
    for round in 0..usize::from(rounds) {
        for index in (round..round + POLICIES.len()).map(|turn| turn % POLICIES.len()) {
            outcomes[index].push(run_under(POLICIES[index], load)?);
        }
    }

    let share = |outcomes: &[Outcome]| Spread::of(outcomes.iter().map(|it| it.walkers_share));
    let mut table =
        new_table(["policy", "walker's share of the budget", "walker's speed", "streamer's speed"]);
    for (policy, under_policy) in POLICIES.iter().zip(&outcomes) {
        let speed = |who: usize| cell(Spread::of(under_policy.iter().map(|it| it.speeds[who])), 2);
        table.add_row([(*policy).into(), cell(share(under_policy), 2), speed(0), speed(1)]);
    }
    println!("{table}\n");
    judge("the walker's share under mmu-overhead", Bound::AtLeast(0.85), share(&outcomes[2]));
    Ok(())
}

/// A copy for the daemon, and its twin.
type Twins = [Box<dyn Program>; 2];

fn prepare(start: Start, load: Load) -> Result<Twins> {
    Ok([round::prepare(start, load, Peer::Hugepaged)?, round::prepare(start, load, Peer::Base)?])
}

fn run_under(policy: &str, load: Load) -> Result<Outcome> {
    // The older of the two, which address order serves first.
    let mut streamers = prepare(|load, pages| workload::start("stream", load, pages), load)?;
    let mut walkers = prepare(workload::random, load)?;
    let pids = [streamers[0].process().pid(), walkers[0].process().pid()];
    let _daemon = Daemon::attach(
        &pids,
        &format!("[promotion]\npolicy = '{policy}'\nmax_huge = {}\n", load.bytes),
        &[],
    )?;
    let speed = |twins: &mut Twins| {
        round::take_turns(twins, load.seconds)
            .map(|all| all[0].steady_rate() / all[1].steady_rate())
    };
    let (walked, streamed) = thread::scope(|scope| {
        let streaming = scope.spawn(|| speed(&mut streamers));
        (speed(&mut walkers), streaming.join().expect("taking turns does not panic"))
    });
    Ok(Outcome {
        walkers_share: memory_of(pids[1])?.huge as f64 / load.bytes as f64,
        speeds: [walked?, streamed?],
    })
}
