//! The processes have gone by the end, so the summary shows an earlier moment: the last one at the
//! size that marked the run, which is neither a short spike at its start nor its winding down.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hugepaged_policy::{State, Time};
use hugepaged_types::Bytes;

/// A smaller run gets no list of states.
const MIN_RESIDENT: Bytes = Bytes::mib(16);

#[derive(Default)]
pub struct Snapshot {
    bytes_by_state: BTreeMap<State, Bytes>,
    peak: Bytes,
    /// Byte-seconds up to the snapshot, and since.
    weight: f64,
    weight_since: f64,
    considered_at: Time,
}

impl Snapshot {
    pub fn consider(&mut self, bytes_by_state: BTreeMap<State, Bytes>, now: Time) {
        let resident: Bytes = bytes_by_state.values().copied().sum();
        self.weight_since += resident.0 as f64 * now.since(self.considered_at).as_secs_f64();
        self.considered_at = now;
        if resident * 10 >= self.peak * 9 {
            self.peak = self.peak.max(resident);
        } else if self.weight_since > self.weight {
            self.peak = resident;
        } else {
            return;
        }
        self.weight += std::mem::take(&mut self.weight_since);
        self.bytes_by_state = bytes_by_state;
    }

    /// The states that hold 2% of the peak or more, largest first.
    pub fn largest_states(&self) -> Vec<(State, Bytes)> {
        if self.peak < MIN_RESIDENT {
            return Vec::new();
        }
        let states = self.bytes_by_state.iter().map(|(&state, &bytes)| (state, bytes));
        let mut states: Vec<_> = states.filter(|&(_, bytes)| bytes * 50 >= self.peak).collect();
        states.sort_by_key(|&(_, bytes)| Reverse(bytes));
        states
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Each phase is its seconds, its state and its MiB.
    fn shown(phases: &[(u64, State, u64)]) -> Vec<(State, Bytes)> {
        let (mut snapshot, mut now) = (Snapshot::default(), Time::default());
        for &(seconds, state, size) in phases {
            for _ in 0..seconds {
                now = now + Duration::from_secs(1);
                snapshot.consider(BTreeMap::from([(state, Bytes::mib(size))]), now);
            }
        }
        snapshot.largest_states()
    }

    #[test]
    fn a_spike_at_the_start_gives_way_to_the_steady_state() {
        let phases = [(1, State::Measuring, 2048), (60, State::Huge, 1024)];
        assert_eq!(shown(&phases), [(State::Huge, Bytes::mib(1024))]);
    }

    #[test]
    fn winding_down_does_not_replace_the_steady_state() {
        let phases = [(10, State::Huge, 1024), (3, State::Sparse, 512), (60, State::Cold, 20)];
        assert_eq!(shown(&phases), [(State::Huge, Bytes::mib(1024))]);
    }
}
