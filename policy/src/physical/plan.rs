//! The one picture of physical memory that every user of it goes by: what each gigabyte holds,
//! which are spoken for, and which to empty next (section 5.1.3 of Trident).

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use hugepaged_types::{Census, Gigabyte, GigabyteId};

use super::anchors::Anchors;
use super::phys_map::PhysMap;
use crate::interface::{Blocker, Selection};
use crate::model::GIGABYTE;
use crate::prelude::*;

/// A count of physical memory serves at least this long, and counting uses at most 5% of a core.
const CENSUS_LIFE: Duration = Duration::from_secs(2);
const CENSUS_DUTY: DutyCycle = DutyCycle(20);

/// How long what an operator had made free is kept from being filled by us.
const KEPT: Duration = Duration::from_secs(600);

/// The terms on which a gigabyte is wanted.
#[derive(Clone, Copy, Debug)]
pub(super) struct Constraints {
    pub node: Option<Node>,
    pub selection: Selection,
    pub drop_cache: bool,
    /// It is to be a 1 GiB page. Each block that is emptied then gets filled from the same node,
    /// which makes room for the next, and smaller anchors make way.
    pub is_for_page: bool,
}

impl Constraints {
    pub fn on(node: impl Into<Option<Node>>, host: &HostState) -> Self {
        let selection = host.settings.gigantic.selection;
        Self { node: node.into(), selection, drop_cache: false, is_for_page: false }
    }

    fn to_copy(self, gigabyte: &Gigabyte) -> Bytes {
        gigabyte.movable.saturating_sub(if self.drop_cache { gigabyte.clean } else { Bytes::ZERO })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Choice {
    pub source: GigabyteId,
    pub targets: Vec<GigabyteId>,
    pub to_copy: Bytes,
    pub to_drop: Bytes,
    /// The targets have no room for all of it at once.
    pub is_tight: bool,
}

#[derive(Clone, Copy, Debug)]
struct FailedSource {
    refusal: Refusal,
    failures: Failures,
    until: Time,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Plan {
    /// As counted, and then changed by what has been planned since.
    census: Census,
    pub(super) anchors: Anchors,
    kept_until: BTreeMap<GigabyteId, Time>,
    census_expires: Option<Time>,
    claimed: BTreeSet<GigabyteId>,
    failed: BTreeMap<GigabyteId, FailedSource>,
    /// Claimed, until the kernel has them back.
    pub to_release: BTreeSet<GigabyteId>,
}

impl Plan {
    pub fn counted(&mut self, census: Census, took: Duration, now: Time) {
        self.census = census;
        self.census_expires = Some(now + CENSUS_LIFE.max(CENSUS_DUTY.idle_after(took)));
    }

    pub fn needs_count(&self, now: Time) -> bool {
        self.census_expires.is_none_or(|time| time < now)
    }

    pub fn forget_count(&mut self) {
        self.census_expires = None;
    }

    pub fn is_claimed(&self, id: GigabyteId) -> bool {
        self.claimed.contains(&id)
    }

    fn is_anchored(&self, id: GigabyteId) -> bool {
        self.anchors.within(id.blocks()).next().is_some()
    }

    fn has_small_anchors_only(&self, id: GigabyteId) -> bool {
        self.anchors.within(id.blocks()).all(|anchor| anchor.span.length() < GIGABYTE)
    }

    pub fn keep_free(&mut self, id: GigabyteId, now: Time) {
        self.kept_until.insert(id, now + KEPT);
    }

    fn is_kept(&self, id: GigabyteId, now: Time) -> bool {
        self.kept_until.get(&id).is_some_and(|&until| now < until)
    }

    pub(super) fn phys_map(&self, now: Time) -> PhysMap {
        let kept = self.kept_until.keys().copied().filter(|&id| self.is_kept(id, now));
        PhysMap::new(&self.census, &self.claimed, kept.collect())
    }

    pub fn is_held(&self, id: GigabyteId) -> bool {
        self.census
            .gigabytes
            .get(id.0 as usize)
            .is_some_and(|counts| counts.held == Bytes::GIGABYTE)
    }

    fn on(&self, node: Option<Node>) -> impl Iterator<Item = (GigabyteId, &Gigabyte)> {
        let all = (0..).map(GigabyteId).zip(&self.census.gigabytes);
        all.filter(move |(_, counts)| counts.node.is_some() && counts.node == node.or(counts.node))
    }

    fn blocker(&self, id: GigabyteId, counts: &Gigabyte, now: Time) -> Option<Blocker> {
        let failed = self.failed.get(&id).filter(|failed| now < failed.until);
        (self.is_claimed(id).then_some(Blocker::Reserved))
            .or(Blocker::of(counts))
            .or(failed.map(|failed| Blocker::Failed(failed.refusal)))
            .or_else(|| self.is_anchored(id).then_some(Blocker::Anchored))
    }

    /// For when [`Self::claim`] has found nothing.
    pub(super) fn blockers(
        &self,
        constraints: Constraints,
        now: Time,
    ) -> impl Iterator<Item = (GigabyteId, Blocker)> {
        let why =
            move |(id, counts)| (id, self.blocker(id, counts, now).unwrap_or(Blocker::NoRoom));
        self.on(constraints.node).map(why)
    }

    /// Chooses the next gigabyte to empty, and counts it as emptied.
    pub(super) fn claim(&mut self, constraints: Constraints, now: Time) -> Option<Choice> {
        let choice = self.choose(constraints, now)?;
        let mut rest = choice.to_copy;
        for target in &choice.targets {
            let counts = &mut self.census.gigabytes[target.0 as usize];
            let part = rest.min(counts.free);
            counts.free = counts.free.saturating_sub(part);
            rest = rest.saturating_sub(part);
            counts.movable += part;
        }
        let source = &mut self.census.gigabytes[choice.source.0 as usize];
        *source = Gigabyte { node: source.node, held: Bytes::GIGABYTE, ..Gigabyte::default() };
        self.claimed.insert(choice.source);
        self.anchors.evict(choice.source.blocks());
        Some(choice)
    }

    fn choose(&self, constraints: Constraints, now: Time) -> Option<Choice> {
        let unclaimed = |node| self.on(node).filter(|(id, _)| !self.is_claimed(*id));
        let mut free = BTreeMap::<_, Bytes>::new();
        unclaimed(constraints.node).for_each(|(_, g)| *free.entry(g.node).or_default() += g.free);
        let fits = |g: &Gigabyte| constraints.to_copy(g) + g.free <= free[&g.node];

        let sources =
            self.on(constraints.node).filter(|&(id, counts)| match self.blocker(id, counts, now) {
                None => constraints.is_for_page || fits(counts),
                Some(Blocker::Anchored) => {
                    constraints.is_for_page && self.has_small_anchors_only(id)
                }
                Some(_) => false,
            });
        let (source, counts) = sources.min_by_key(|&(id, counts)| {
            let cost = match constraints.selection {
                Selection::Smart => (constraints.to_copy(counts), counts.movable),
                Selection::Sequential => (Bytes::ZERO, Bytes::ZERO),
            };
            (self.is_anchored(id), cost, id)
        })?;

        let is_tight = !fits(counts);
        let mut targets: Vec<_> = unclaimed(counts.node)
            .filter(|&(id, g)| id != source && (constraints.is_for_page || g.free > Bytes::ZERO))
            .collect();
        match constraints.selection {
            // What can never be emptied is filled first, however much room it has.
            Selection::Smart => targets.sort_by_key(|&(id, g)| {
                (self.blocker(id, g, now).is_none(), Reverse(constraints.to_copy(g)), Reverse(id))
            }),
            Selection::Sequential => targets.reverse(),
        }
        // What goes there would only have to move again.
        targets.sort_by_key(|&(id, _)| self.is_anchored(id) || self.is_kept(id, now));
        Some(Choice {
            source,
            targets: targets.into_iter().map(|(id, _)| id).collect(),
            to_copy: constraints.to_copy(counts),
            to_drop: counts.movable.saturating_sub(constraints.to_copy(counts)),
            is_tight,
        })
    }

    /// Gives a source up, and leaves it alone for longer each time.
    pub fn fail(&mut self, id: GigabyteId, refusal: Refusal, now: Time) {
        let mut failures = self.failed.get(&id).map(|it| it.failures).unwrap_or_default();
        let until = now + failures.add_costly(2);
        self.failed.insert(id, FailedSource { refusal, failures, until });
        self.to_release.insert(id);
        self.forget_count();
    }

    pub fn succeed(&mut self, id: GigabyteId) {
        self.failed.remove(&id);
    }

    pub fn released(&mut self, id: GigabyteId) {
        self.to_release.remove(&id);
        self.claimed.remove(&id);
        if let Some(counts) = self.census.gigabytes.get_mut(id.0 as usize) {
            // It may be a 1 GiB page by now, and is nobody's to use until the next count.
            counts.is_mapped = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const NOW: Time = Time(Duration::ZERO);

    fn constraints(selection: Selection) -> Constraints {
        Constraints { node: None, selection, drop_cache: false, is_for_page: false }
    }

    /// From the MiB in use, and whether one of them is unmovable.
    fn plan(occupancy: &[(u64, bool)]) -> Plan {
        let gigabyte = |&(used, has_unmovable): &(u64, bool)| Gigabyte {
            node: Some(Node(0)),
            free: Bytes::mib(1024 - used),
            movable: Bytes::mib(used - u64::from(has_unmovable)),
            unmovable: Bytes::mib(has_unmovable.into()),
            ..Gigabyte::default()
        };
        let gigabytes = occupancy.iter().map(gigabyte).collect();
        Plan { census: Census { gigabytes, zones: Vec::new() }, ..Plan::default() }
    }

    fn make(mut plan: Plan, selection: Selection, wanted: usize) -> (usize, Bytes) {
        let made: Vec<_> =
            (0..wanted).map_while(|_| plan.claim(constraints(selection), NOW)).collect();
        (made.len(), made.iter().map(|choice| choice.to_copy).sum())
    }

    #[test]
    fn the_emptiest_goes_to_the_unmovable_and_then_to_the_fullest() {
        let mut plan = plan(&[(600, false), (10, true), (100, false), (900, false)]);
        let choice = plan.claim(constraints(Selection::Smart), NOW).unwrap();
        assert_eq!((choice.source.0, choice.targets), (2, [1, 3, 0].map(GigabyteId).into()));
    }

    #[test]
    fn a_failed_source_is_passed_over_for_a_while() {
        let mut plan = plan(&[(100, false), (200, false), (1, true)]);
        let next = |plan: &Plan, seconds| {
            let now = Time(Duration::from_secs(seconds));
            plan.choose(constraints(Selection::Smart), now).unwrap().source.0
        };
        plan.fail(GigabyteId(0), Refusal::Pinned, NOW);
        assert_eq!([next(&plan, 15), next(&plan, 16)], [1, 0]);
        plan.fail(GigabyteId(0), Refusal::Pinned, NOW);
        assert_eq!([next(&plan, 63), next(&plan, 64)], [1, 0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn smart_selection_makes_the_most_and_copies_the_least(
            occupancy in prop::collection::vec((1..=1024u64, prop::bool::weighted(0.2)), 1..40),
            wanted in 1..40usize,
        ) {
            let (made, copied) = make(plan(&occupancy), Selection::Smart, wanted);
            let mut costs: Vec<u64> = occupancy.iter().filter(|g| !g.1).map(|g| g.0).collect();
            costs.sort_unstable();
            let free: u64 = occupancy.iter().map(|g| 1024 - g.0).sum();
            prop_assert_eq!(made, wanted.min(costs.len()).min((free / 1024).try_into().unwrap()));
            prop_assert_eq!(copied, Bytes::mib(costs[..made].iter().sum()));

            let baseline = make(plan(&occupancy), Selection::Sequential, wanted);
            prop_assert!(baseline.0 == made && baseline.1 >= copied);
        }
    }
}
