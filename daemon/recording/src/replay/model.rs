//! Answers an engine's requests from the recorded history, and counts what it has to guess.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hugepaged_config::Config;
use hugepaged_policy::{Command, Host, Mode, Time};
use hugepaged_types::{
    Access, ActionResult, Bytes, Failure, Measurement, MemoryReading, PAGES_PER_REGION, ProcessId,
    PromotionRequest, Refusal, Region, RegionSample, Reply, Request, ScanResult, Span, Usage,
    ZeroCount,
};

use super::history::{self, Heat, ProcessHistory};
use super::player::Player;
use super::{Tallies, count};
use crate::{Decision, Entry, Error, Reader};

/// The simulated duration of a request, and of each action in it.
const REQUEST_TIME: Duration = Duration::from_micros(500);
const ACTION_TIME: Duration = Duration::from_millis(1);
/// How far away a region may lie, to lend its heat to one that was never sampled.
const NEIGHBOURS: usize = 64;

type Regions = BTreeSet<(ProcessId, Region)>;

/// What the model had to assume, because the recording does not show it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Guesses {
    /// Regions whose promotion was never tried, and is taken to succeed.
    pub promotions: Regions,
    /// Huge pages never searched for zeroes, and taken to hold only those that the replay filled
    /// in.
    pub contents: Regions,
    /// Regions that were never sampled, and are taken to be as hot as a neighbour.
    pub borrowed_heat: Regions,
    /// Regions that were never sampled, like all their neighbours, and so are left alone.
    pub unknown_heat: Regions,
    /// Processes that were never scanned, because they were ignored or inaccessible.
    pub unseen: BTreeSet<ProcessId>,
    /// Processes whose cgroups were not read, and are taken to have no limit.
    pub unlimited: BTreeSet<ProcessId>,
    /// The recorded kernel could arrange physical memory or override THP, and the model cannot.
    pub lacks_shim: bool,
}

/// What the replayed engine has done to a region.
#[derive(Clone, Copy)]
struct Change {
    at: Time,
    huge: bool,
    resident: u16,
}

struct Model<'a> {
    id: ProcessId,
    history: &'a ProcessHistory,
    changes: BTreeMap<Region, Change>,
    cleared_at: BTreeMap<Region, Time>,
}

impl Model<'_> {
    /// The region as it would be with no daemon.
    fn natural(&self, region: Region, now: Time) -> Option<RegionSample> {
        let time = now.max(self.history.seen_whole_at.unwrap_or(now));
        *self.history.regions.get(&region)?.pages.at(time)?
    }

    fn sample(&mut self, region: Region, now: Time) -> Option<RegionSample> {
        let natural = self.natural(region, now);
        let Some(&change) = self.changes.get(&region) else { return natural };
        // The process undoes a change by releasing pages.
        let before = self.natural(region, change.at).map_or(0, |sample| sample.resident);
        let Some(sample) = natural.filter(|sample| sample.resident >= before) else {
            self.changes.remove(&region);
            return natural;
        };
        Some(RegionSample { huge: change.huge, resident: change.resident, ..sample })
    }

    fn heat(&self, region: Region, time: Time, guesses: &mut Guesses) -> Option<Heat> {
        let regions = &self.history.regions;
        if let Some(&own) = regions.get(&region).and_then(|history| history.heat.around(time)) {
            return Some(own);
        }
        let above = regions.range(region..).take(NEIGHBOURS);
        let near = above.chain(regions.range(..region).rev().take(NEIGHBOURS));
        let sampled =
            near.filter_map(|(&other, history)| Some((other, *history.heat.around(time)?)));
        let nearest = sampled.min_by_key(|(other, _)| other.0.abs_diff(region.0));
        let guessed =
            if nearest.is_some() { &mut guesses.borrowed_heat } else { &mut guesses.unknown_heat };
        guessed.insert((self.id, region));
        nearest.map(|(_, heat)| heat)
    }

    fn read(&mut self, region: Region, now: Time, guesses: &mut Guesses) -> Option<RegionSample> {
        let (sample, cleared_at) = (self.sample(region, now)?, *self.cleared_at.get(&region)?);
        let Heat { touched, after } = self.heat(region, now, guesses)?;
        let so_far =
            u128::from(touched) * now.since(cleared_at).as_micros() / after.as_micros().max(1);
        let touched = match u16::try_from(so_far).unwrap_or(touched).min(touched) {
            1.. if sample.huge => PAGES_PER_REGION,
            pages => pages,
        };
        Some(RegionSample { access: Access::Touched(touched), ..sample })
    }

    fn scan(
        &mut self,
        from: Region,
        limit: usize,
        now: Time,
        guesses: &mut Guesses,
    ) -> Option<ScanResult> {
        let history = self.history;
        let mut footprint = *history.footprints.around(now)?;
        let mut known = history.regions.range(from..).map(|(&region, _)| region);
        let sample = |region| {
            let read = history.scans_read_bits.then(|| self.read(region, now, guesses));
            read.flatten().or_else(|| self.sample(region, now))
        };
        let regions: Vec<_> = known.by_ref().filter_map(sample).take(limit).collect();
        // The recorded RSS reflects the recorded daemon's actions, so the replay's may be larger.
        let in_slice: Bytes = regions.iter().map(|sample| Bytes::pages(sample.resident)).sum();
        footprint.anonymous = footprint.anonymous.max(in_slice);
        let span = Span { start: from, end: known.next().unwrap_or(Region::END) };
        Some(ScanResult { span, regions, footprint, guest_ram: history.guest_ram.clone() })
    }

    fn promote(
        &mut self,
        promotion: PromotionRequest,
        now: Time,
        guesses: &mut Guesses,
    ) -> Result<u16, Refusal> {
        let sample = self.sample(promotion.region, now).ok_or(Refusal::Unmapped)?;
        if sample.huge {
            return Err(Refusal::AlreadyHuge);
        } else if sample.holes() > promotion.max_holes {
            return Err(Refusal::TooSparse);
        }
        match self.history.regions[&promotion.region].outcomes.around(now) {
            Some(&outcome) => outcome?,
            None => _ = guesses.promotions.insert((self.id, promotion.region)),
        }
        self.changes
            .insert(promotion.region, Change { at: now, huge: true, resident: PAGES_PER_REGION });
        Ok(sample.holes())
    }

    fn zeroes(&mut self, region: Region, now: Time, guesses: &mut Guesses) -> Result<u16, Refusal> {
        self.sample(region, now).filter(|sample| sample.huge).ok_or(Refusal::NotHuge)?;
        Ok(self.history.regions[&region].zeroes.unwrap_or_else(|| {
            guesses.contents.insert((self.id, region));
            self.natural(region, now).map_or(0, |sample| sample.holes())
        }))
    }

    fn demote(&mut self, region: Region, now: Time, guesses: &mut Guesses) -> Result<u16, Refusal> {
        let freed = self.zeroes(region, now, guesses)?;
        self.changes
            .insert(region, Change { at: now, huge: false, resident: PAGES_PER_REGION - freed });
        Ok(freed)
    }

    fn answer(&mut self, request: Request, now: Time, guesses: &mut Guesses) -> Reply {
        let result = |region, outcome| ActionResult { region, outcome, took: ACTION_TIME };
        match request {
            Request::Scan { from, limit } => match self.scan(from, limit, now, guesses) {
                Some(scan) => Reply::Scanned(scan),
                None => {
                    guesses.unseen.insert(self.id);
                    Reply::Failed(Failure::Denied)
                }
            },
            Request::ClearAccessed(mut regions) | Request::ClearAccessedNoSplit(mut regions) => {
                regions.retain(|&region| self.heat(region, now, guesses).is_some());
                self.cleared_at.extend(regions.iter().map(|&region| (region, now)));
                Reply::Cleared(regions)
            }
            Request::ReadAccessed(regions) => Reply::Read(
                regions.into_iter().filter_map(|r| self.read(r, now, guesses)).collect(),
            ),
            Request::MeasureOverhead { .. } => {
                let recorded = self.history.measurements.around(now).cloned();
                Reply::Measured(recorded.unwrap_or(Measurement::Probed(Vec::new())))
            }
            Request::Promote(promotions) => {
                let promote =
                    |it: PromotionRequest| result(it.region, self.promote(it, now, guesses));
                Reply::Promoted(promotions.into_iter().map(promote).collect())
            }
            Request::CountZeroes(regions) | Request::CountAllZeroes(regions) => {
                let count = |region| ZeroCount { region, pages: self.zeroes(region, now, guesses) };
                Reply::Zeroes(regions.into_iter().map(count).collect())
            }
            Request::Demote(regions) => Reply::Demoted(
                regions.into_iter().map(|r| result(r, self.demote(r, now, guesses))).collect(),
            ),
            Request::FindPartial(_) => Reply::Partial(Vec::new()),
            Request::Remap(_) => Reply::Remapped(0),
            Request::StopCounting => Reply::CountingStopped,
            Request::Locate { .. } => Reply::Located(None),
            _ => Reply::Failed(Failure::Other("a replay has no patched kernel".into())),
        }
    }
}

struct Simulation<'a> {
    player: Player,
    histories: &'a BTreeMap<ProcessId, ProcessHistory>,
    no_history: &'a ProcessHistory,
    models: BTreeMap<ProcessId, Model<'a>>,
    replies: BTreeMap<(Time, ProcessId), Reply>,
    now: Time,
    tallies: Tallies,
    guesses: Guesses,
}

impl Simulation<'_> {
    fn play(&mut self, entry: Entry) -> Result<(), Error> {
        for command in self.player.play(self.now, entry)? {
            match command {
                Command::Submit(id, request) => {
                    let model = self.models.entry(id).or_insert_with(|| Model {
                        id,
                        history: self.histories.get(&id).unwrap_or(self.no_history),
                        changes: BTreeMap::new(),
                        cleared_at: BTreeMap::new(),
                    });
                    let reply = model.answer(request, self.now, &mut self.guesses);
                    let took = match &reply {
                        Reply::Promoted(all) | Reply::Demoted(all) => {
                            all.iter().map(|r| r.took).sum()
                        }
                        _ => Duration::ZERO,
                    };
                    self.replies.insert((self.now + REQUEST_TIME + took, id), reply);
                }
                Command::Emit(notice) => {
                    Decision::of(&notice).into_iter().for_each(|d| count(&mut self.tallies, d))
                }
                Command::Cancel(_) | Command::SubmitFrames(_) => {}
            }
        }
        Ok(())
    }

    fn run_until(&mut self, end: Time) -> Result<(), Error> {
        loop {
            let reply_at = self.replies.first_key_value().map(|((time, _), _)| *time);
            // Time passes even for an engine that always wants another step.
            let wake =
                self.player.engine.next_wake().map(|time| time.max(self.now + REQUEST_TIME / 8));
            let Some(next) = reply_at.into_iter().chain(wake).min().filter(|&next| next <= end)
            else {
                self.now = end;
                return Ok(());
            };
            self.now = next;
            let reply = self.replies.first_entry().filter(|_| reply_at == Some(next));
            let entry = reply.map(|reply| reply.remove_entry());
            self.play(entry.map_or(Entry::Tick, |((_, id), reply)| Entry::Replied(id, reply)))?;
        }
    }

    /// Adds the missing cgroups as unlimited: the daemon reads only those of managed processes.
    fn add_unread_cgroups(&mut self, readings: &mut Vec<MemoryReading>) {
        let mut read: BTreeSet<_> = readings.iter().map(|reading| reading.domain).collect();
        for seen in self.player.known.values() {
            let missing = seen.cgroups.iter().filter(|&&domain| read.insert(domain));
            readings.extend(missing.map(|&domain| MemoryReading {
                domain,
                usage: Usage::Unlimited,
                stalled: None,
                is_swapping: false,
                is_reclaiming: false,
            }));
        }
    }
}

pub(super) fn replay(file: &[u8], config: Option<&Config>) -> Result<(Tallies, Guesses), Error> {
    let histories = history::gather(Reader::new(file)?);
    let reader = Reader::new(file)?;
    let mut simulation = Simulation {
        player: Player::new(&reader.header, config),
        histories: &histories,
        no_history: &ProcessHistory::default(),
        models: BTreeMap::new(),
        replies: BTreeMap::new(),
        now: reader.first,
        tallies: Tallies::new(),
        guesses: Guesses::default(),
    };
    let (mut ever_read, mut managed) = (BTreeSet::new(), BTreeMap::new());
    for (time, entry) in reader {
        simulation.run_until(time)?;
        if let Entry::Process(seen) | Entry::Renamed(seen) = &entry
            && simulation.player.settings_for(seen).mode == Mode::Manage
        {
            managed.insert(seen.id, seen.cgroups.clone());
        }
        let entry = match entry {
            Entry::Replied(id, Reply::Failed(Failure::Gone)) => Entry::Gone(id),
            Entry::Tick
            | Entry::Replied(..)
            | Entry::FramesReplied(_)
            | Entry::StartCompaction(_) => continue,
            Entry::Host(host) => {
                let stock = Host {
                    can_promote: host.can_promote,
                    splitting_frees: host.splitting_frees,
                    thp_never: host.thp_never,
                    clearing_is_harmful: host.clearing_is_harmful,
                    clearing_deactivates: host.clearing_deactivates,
                    ..Host::default()
                };
                simulation.guesses.lacks_shim |= Host { can_prefault: false, ..host } != stock;
                Entry::Host(stock)
            }
            Entry::Memory(mut readings) => {
                ever_read.extend(readings.iter().map(|reading| reading.domain));
                simulation.add_unread_cgroups(&mut readings);
                Entry::Memory(readings)
            }
            other => other,
        };
        simulation.play(entry)?;
    }
    managed.retain(|_, cgroups| cgroups.iter().any(|domain| !ever_read.contains(domain)));
    simulation.guesses.unlimited = managed.into_keys().collect();
    Ok((simulation.tallies, simulation.guesses))
}
