//! Runs a recording through the engine again, and compares the decisions.
//!
//! As long as the engine asks what the recorded one asked, the recorded replies are its answers, and
//! the replay is exact. Otherwise the replay starts over on a model of the processes.

mod history;
mod model;
mod player;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use hugepaged_config::{Config, ProcessInfo};
use hugepaged_policy::Action;
use hugepaged_types::{Bytes, ProcessId, Region};

use crate::{Decision, Ending, Entry, Error, Header, Reader};
pub use model::Guesses;
use player::Player;

/// The decisions about one process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    done: BTreeMap<(Action, Region), u64>,
    pub refused: u64,
}

impl Tally {
    pub fn bytes(&self, action: Action) -> Bytes {
        let counts = self.done.iter().filter(|((own, _), _)| *own == action);
        Bytes::regions(counts.map(|(_, count)| count).sum::<u64>())
    }

    /// The number of actions that only one of the two runs took.
    pub fn differences(&self, other: &Self) -> u64 {
        let surplus = |a: &Self, b: &Self| -> u64 {
            a.done
                .iter()
                .map(|(key, count)| count.saturating_sub(*b.done.get(key).unwrap_or(&0)))
                .sum()
        };
        surplus(self, other) + surplus(other, self)
    }
}

type Tallies = BTreeMap<ProcessId, Tally>;

fn count(tallies: &mut Tallies, decision: Decision) {
    let tally = tallies.entry(decision.process).or_default();
    if decision.is_done {
        *tally.done.entry((decision.action, decision.region)).or_default() += 1;
    } else {
        tally.refused += 1;
    }
}

/// Counts the decisions about each object for the process that mapped it first.
fn fold_objects(tallies: &mut Tallies, known: &BTreeMap<ProcessId, ProcessInfo>) {
    for object in known.keys().filter(|id| id.is_object()) {
        let mapper = known.range(object..).map(|(&id, _)| id).find(|id| !id.is_object());
        if let Some(mapper) = mapper.filter(|id| id.generation == object.generation)
            && let Some(Tally { done, refused }) = tallies.remove(object)
        {
            let sum = tallies.entry(mapper).or_default();
            sum.refused += refused;
            done.into_iter().for_each(|(key, count)| *sum.done.entry(key).or_default() += count);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Comparison {
    pub header: Header,
    pub length: Duration,
    /// Why the recording ends, or else what is wrong with the rest of the file.
    pub end: Result<Ending, String>,
    /// Each process that anything was decided about: recorded, then replayed.
    pub processes: Vec<(ProcessId, ProcessInfo, [Tally; 2])>,
    /// `None` if the replay is exact.
    pub guesses: Option<Guesses>,
}

/// With no `config`, each recorded config applies from the time at which it was loaded.
pub fn replay(file: &[u8], config: Option<&Config>) -> Result<Comparison, Error> {
    let mut reader = Reader::new(file)?;
    let (mut recorded, mut info) = (Tallies::new(), BTreeMap::new());
    for (_, entry) in &mut reader {
        match entry {
            Entry::Decided(decision) => count(&mut recorded, decision),
            Entry::Process(seen) | Entry::Renamed(seen) => _ = info.insert(seen.id, seen.info),
            _ => {}
        }
    }
    let (mut replayed, guesses) = if is_followed_exactly(file, config)? {
        (recorded.clone(), None)
    } else {
        let (tallies, guesses) = model::replay(file, config)?;
        (tallies, Some(guesses))
    };
    fold_objects(&mut recorded, &info);
    fold_objects(&mut replayed, &info);
    let processes = info.into_iter().filter_map(|(id, info)| {
        let tallies = [recorded.remove(&id), replayed.remove(&id)];
        tallies
            .iter()
            .any(Option::is_some)
            .then(|| (id, info, tallies.map(Option::unwrap_or_default)))
    });
    Ok(Comparison {
        length: reader.latest.since(reader.first),
        end: reader.ending.ok_or_else(|| reader.damage.unwrap_or_default()),
        header: reader.header,
        processes: processes.collect(),
        guesses,
    })
}

/// Whether the engine makes each recorded request and decision, at its step, and no other.
fn is_followed_exactly(file: &[u8], config: Option<&Config>) -> Result<bool, Error> {
    let reader = Reader::new(file)?;
    if !reader.header.is_from_start {
        return Ok(false);
    }
    let mut player = Player::new(&reader.header, config);
    let mut unmatched = VecDeque::new();
    for (time, entry) in reader {
        if entry.is_command() {
            if unmatched.pop_front() != Some(entry) {
                return Ok(false);
            }
        } else if unmatched.is_empty() {
            unmatched.extend(player.play(time, entry)?.iter().filter_map(Entry::of_command));
        } else {
            return Ok(false);
        }
    }
    Ok(unmatched.is_empty())
}
