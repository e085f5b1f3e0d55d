//! Finds which vCPUs share a node of their host, from how long a cache line takes between them
//! (section 3.3.4 of vMitosis).

#[cfg(test)]
pub(super) mod tests;

use std::collections::BTreeMap;
use std::iter;

use hugepaged_types::{Cpu, MAX_GROUPS, Transfer};

use crate::model::VcpuGroups;

/// Each vCPU is timed against this many others, so the pairs grow in line with the vCPUs.
const LANDMARKS: usize = 2 * MAX_GROUPS;
/// A transfer between groups takes at least this many times as long as one within a group.
const MIN_CONTRAST: f64 = 1.5;
/// Of the pairs between groups, this share must be slow.
const MIN_AGREEMENT: f64 = 0.8;
/// Two CPUs that are closer than this share a core.
const SIBLING_SECONDS: f64 = 35e-9;
/// The thresholds that are tried lie this far apart, and within this factor of the median.
const THRESHOLD_STEP: f64 = 1.2;
const THRESHOLD_RANGE: f64 = 12.0;
/// Interference only adds time, so a slow pair is the likelier to be false.
const QUICK_VOTE: i32 = 3;
const SLOW_VOTE: i32 = -2;
const VOTING_ROUNDS: usize = 4;

/// The pairs to time. Landmarks come from each known group in turn, and from the vCPUs of none, so
/// a group that one round has missed is found by the next.
pub(crate) fn pairs_to_time(
    cpus: &[Cpu],
    known: &VcpuGroups,
    random: &mut fastrand::Rng,
) -> Vec<[Cpu; 2]> {
    let mut order = cpus.to_vec();
    random.shuffle(&mut order);
    let mut drawn = BTreeMap::<_, usize>::new();
    let turn = |cpu| *drawn.entry(known.of(cpu)).and_modify(|count| *count += 1).or_default();
    let mut order: Vec<_> = order.iter().copied().map(turn).zip(order.iter().copied()).collect();
    order.sort_by_key(|&(turn, _)| turn);
    let landmarks = order.iter().enumerate().take(LANDMARKS);
    landmarks
        .flat_map(|(index, &(_, landmark))| {
            order[index + 1..].iter().map(move |it| [landmark, it.1])
        })
        .collect()
}

/// The coarsest grouping that the times bear out, or else one group. Pairs may be missing, and a
/// vCPU of which too little is known is left out.
pub(crate) fn group_by_latency(cpus: &[Cpu], transfers: &[Transfer]) -> Vec<Vec<Cpu>> {
    let graph = Graph::new(cpus, transfers);
    let typical = median(graph.pairs.iter().map(|&(_, time)| time).collect());
    let highest = typical.filter(|time| *time > 0.0).map(|time| time * THRESHOLD_RANGE);
    let thresholds = iter::successors(highest, |threshold| Some(threshold / THRESHOLD_STEP))
        .take_while(|threshold| Some(threshold * THRESHOLD_RANGE) > typical);
    let found =
        thresholds.filter(|&threshold| graph.is_divided_by(threshold)).find_map(|threshold| {
            // A threshold amid the slow times joins some groups by chance. One between the two kinds does not.
            let rough = graph.contrast(&graph.vote(threshold))?;
            graph.groups(&graph.vote(rough.midpoint()))
        });
    found.unwrap_or_else(|| Vec::from_iter((!graph.cpus.is_empty()).then(|| graph.cpus.clone())))
}

fn median(mut times: Vec<f64>) -> Option<f64> {
    let middle = times.len().checked_sub(1)? / 2;
    Some(*times.select_nth_unstable_by(middle, f64::total_cmp).1)
}

/// Typical times, in seconds.
#[derive(Clone, Copy)]
struct Contrast {
    within: f64,
    between: f64,
}

impl Contrast {
    fn midpoint(self) -> f64 {
        (self.within * self.between).sqrt()
    }
}

/// CPUs go by their index here, and CPUs with the same label are in one set.
struct Graph {
    cpus: Vec<Cpu>,
    pairs: Vec<([usize; 2], f64)>,
    neighbours: Vec<Vec<(usize, f64)>>,
}

impl Graph {
    fn new(cpus: &[Cpu], transfers: &[Transfer]) -> Self {
        let mut cpus = cpus.to_vec();
        cpus.sort_unstable();
        cpus.dedup();
        let pair = |transfer: &Transfer| {
            let [first, second] = transfer.between.map(|cpu| cpus.binary_search(&cpu).ok());
            (first != second).then_some(([first?, second?], transfer.time?.as_secs_f64()))
        };
        let pairs: Vec<_> = transfers.iter().filter_map(pair).collect();
        let mut neighbours = vec![Vec::new(); cpus.len()];
        for &([first, second], time) in &pairs {
            neighbours[first].push((second, time));
            neighbours[second].push((first, time));
        }
        Self { cpus, pairs, neighbours }
    }

    fn is_divided_by(&self, threshold: f64) -> bool {
        let quick = self.pairs.iter().filter(|(_, time)| *time <= threshold).count();
        (1..self.pairs.len()).contains(&quick)
    }

    /// Each CPU in turn joins the set in which its quick pairs most outweigh its slow ones, so one
    /// false time is outvoted.
    fn vote(&self, threshold: f64) -> Vec<usize> {
        let count = self.cpus.len();
        let mut labels: Vec<usize> = (0..count).collect();
        let mut votes = vec![0i32; count * (VOTING_ROUNDS + 1)];
        for round in 1..=VOTING_ROUNDS {
            for (cpu, neighbours) in self.neighbours.iter().enumerate() {
                for &(other, time) in neighbours {
                    votes[labels[other]] += if time <= threshold { QUICK_VOTE } else { SLOW_VOTE };
                }
                let tallies = neighbours
                    .iter()
                    .map(|&(other, _)| (-std::mem::take(&mut votes[labels[other]]), labels[other]));
                let best = tallies.min().filter(|(against, _)| *against < 0);
                labels[cpu] = best.map_or(round * count + cpu, |(_, label)| label);
            }
        }
        labels
    }

    fn times(&self, labels: &[usize], within: bool) -> Vec<f64> {
        let pairs = self.pairs.iter().filter(|([a, b], _)| (labels[*a] == labels[*b]) == within);
        pairs.map(|&(_, time)| time).collect()
    }

    /// `None` unless it is clear.
    fn contrast(&self, labels: &[usize]) -> Option<Contrast> {
        let (within, between) =
            (median(self.times(labels, true))?, median(self.times(labels, false))?);
        (between >= within * MIN_CONTRAST).then_some(Contrast { within, between })
    }

    /// `None` if the sets do not look like nodes.
    fn groups(&self, labels: &[usize]) -> Option<Vec<Vec<Cpu>>> {
        let contrast = self.contrast(labels)?;
        let between = self.times(labels, false);
        let slow = between.iter().filter(|&&time| time > contrast.midpoint()).count();

        let mut sets = BTreeMap::<usize, Vec<usize>>::new();
        labels
            .iter()
            .enumerate()
            .for_each(|(cpu, &label)| sets.entry(label).or_default().push(cpu));
        // A CPU that is alone may only have missed its peers.
        let is_known = |cpu: usize| 2 * self.neighbours[cpu].len() >= self.cpus.len();
        let mut sets: Vec<_> =
            sets.into_values().filter(|it| it.len() > 1 || is_known(it[0])).collect();
        sets.sort_unstable();

        let with_peers: usize = sets.iter().map(Vec::len).filter(|&size| size > 1).sum();
        let small = sets.iter().filter(|set| set.len() <= 2).count();
        let are_cores = contrast.within < SIBLING_SECONDS && 2 * small > sets.len();
        let are_nodes = (2..=MAX_GROUPS).contains(&sets.len())
            && slow as f64 >= between.len() as f64 * MIN_AGREEMENT
            && 2 * with_peers > self.cpus.len()
            && !are_cores;
        let cpus_of = |set: Vec<usize>| set.into_iter().map(|cpu| self.cpus[cpu]).collect();
        are_nodes.then(|| sets.into_iter().map(cpus_of).collect())
    }
}
