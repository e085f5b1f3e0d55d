//! How much more memory the host and each cgroup can give, and which of them want some back.

use std::collections::BTreeMap;
use std::iter;

use hugepaged_types::{Bytes, DomainId, MemoryReading, Share, Usage};

use super::regions::Allowance;
use crate::interface::{Bloat, Command, Notice, State};

#[derive(Debug)]
struct Domain {
    usage: Usage,
    /// What queued promotions may still add. `usage` can hold a part of it, so it starts no recovery.
    queued: Bytes,
    stalled: Share,
    is_swapping: bool,
    is_reclaiming: bool,
    /// Set above the high watermark, and cleared below the low one.
    is_full: bool,
    /// Set at the PSI threshold, and cleared at half of it.
    is_stalling: bool,
}

impl Domain {
    fn is_recovering(&self) -> bool {
        self.is_full || self.is_stalling
    }

    fn above(&self, watermark: Share) -> Bytes {
        match self.usage {
            Usage::Limited { used, limit } => used.saturating_sub(watermark.of(limit)),
            Usage::Unlimited | Usage::Unreadable => Bytes::ZERO,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Headroom {
    domains: BTreeMap<DomainId, Domain>,
}

fn with_host(cgroups: &[DomainId]) -> impl Iterator<Item = DomainId> {
    iter::once(DomainId::HOST).chain(cgroups.iter().copied())
}

impl Headroom {
    pub fn update(
        &mut self,
        readings: &[MemoryReading],
        bloat: &Bloat,
        commands: &mut Vec<Command>,
    ) {
        let mut earlier = std::mem::take(&mut self.domains);
        for reading in readings {
            let MemoryReading { domain: id, usage, stalled, is_swapping, is_reclaiming } = *reading;
            let (is_full, is_stalling) =
                earlier.remove(&id).map_or((false, false), |it| (it.is_full, it.is_stalling));
            let stalled = stalled.unwrap_or_default();
            let queued = Bytes::ZERO;
            let domain =
                Domain { usage, queued, stalled, is_swapping, is_reclaiming, is_full, is_stalling };
            self.domains.insert(id, domain);
        }
        let vanished = earlier.into_iter().filter(|(_, domain)| domain.is_recovering());
        commands.extend(vanished.map(|(id, _)| Command::Emit(Notice::RecoveryEnded(id))));
        self.update_recoveries(bloat, commands);
    }

    /// Starts and ends bloat recovery in each domain, by the watermarks and the PSI threshold.
    pub fn update_recoveries(&mut self, bloat: &Bloat, commands: &mut Vec<Command>) {
        for (&id, domain) in &mut self.domains {
            let was_recovering = domain.is_recovering();
            let watermark = if domain.is_full { bloat.low_watermark } else { bloat.high_watermark };
            domain.is_full = domain.above(watermark) > Bytes::ZERO;
            domain.is_stalling =
                domain.stalled.0 > bloat.psi_threshold.0 / if domain.is_stalling { 2 } else { 1 };
            match (was_recovering, domain.is_recovering()) {
                (false, true) => commands.push(Command::Emit(Notice::RecoveryStarted(id))),
                (true, false) => commands.push(Command::Emit(Notice::RecoveryEnded(id))),
                _ => {}
            }
        }
    }

    pub fn recovering(&self) -> impl Iterator<Item = DomainId> {
        self.domains.iter().filter(|(_, domain)| domain.is_recovering()).map(|(&id, _)| id)
    }

    pub fn used_on_host(&self) -> Option<Bytes> {
        match self.domains.get(&DomainId::HOST)?.usage {
            Usage::Limited { used, .. } => Some(used),
            Usage::Unlimited | Usage::Unreadable => None,
        }
    }

    fn domains_of(&self, cgroups: &[DomainId]) -> impl Iterator<Item = &Domain> {
        with_host(cgroups).filter_map(|id| self.domains.get(&id))
    }

    /// How much is wanted back from a process in these cgroups.
    pub fn wanted_back(&self, cgroups: &[DomainId], bloat: &Bloat) -> Bytes {
        let wanted = self.domains_of(cgroups).map(|domain| match domain {
            Domain { is_stalling: true, .. } => Bytes::UNLIMITED,
            Domain { is_full: true, .. } => domain.above(bloat.low_watermark),
            _ => Bytes::ZERO,
        });
        wanted.max().unwrap_or_default()
    }

    pub fn is_stalling(&self, cgroups: &[DomainId]) -> bool {
        self.domains_of(cgroups).any(|domain| domain.is_stalling)
    }

    /// Whether one of these cgroups sends pages to swap. One that is not read may, if anything does.
    pub fn may_be_swapping(&self, cgroups: &[DomainId]) -> bool {
        let reading = |id| self.domains.get(id).or_else(|| self.domains.get(&DomainId::HOST));
        cgroups.iter().filter_map(reading).any(|domain| domain.is_swapping)
    }

    pub fn is_reclaiming(&self, cgroups: &[DomainId]) -> bool {
        self.domains_of(cgroups).any(|domain| domain.is_reclaiming)
    }

    /// Whether these cgroups are known to have no limit.
    pub fn are_unlimited(&self, cgroups: &[DomainId]) -> bool {
        cgroups.iter().all(|id| self.domains.get(id).is_some_and(|it| it.usage == Usage::Unlimited))
    }

    pub fn is_scarce(&self, cgroups: &[DomainId], bloat: &Bloat) -> bool {
        self.domains_of(cgroups)
            .any(|domain| domain.is_stalling || domain.above(bloat.low_watermark) > Bytes::ZERO)
    }

    /// How much more a process in these cgroups can take before memory is scarce.
    pub fn room_below_low_watermark(&self, cgroups: &[DomainId], bloat: &Bloat) -> Bytes {
        let room = self.domains_of(cgroups).map(|domain| match domain.usage {
            _ if domain.is_recovering() => Bytes::ZERO,
            Usage::Limited { used, limit } => {
                bloat.low_watermark.of(limit).saturating_sub(used + domain.queued)
            }
            Usage::Unlimited => Bytes::UNLIMITED,
            Usage::Unreadable => Bytes::ZERO,
        });
        room.min().unwrap_or_default()
    }

    /// Fails where even a promotion that fills no hole is unsafe: the new page is charged before
    /// the old ones are freed.
    pub fn allowance(&self, cgroups: &[DomainId], bloat: &Bloat) -> Result<Allowance, State> {
        let mut allowance = Allowance { bytes: Bytes::UNLIMITED, reason: State::MemoryPressure };
        for id in with_host(cgroups) {
            let domain = self.domains.get(&id).ok_or(State::Measuring)?;
            match domain.usage {
                Usage::Limited { used, limit } => {
                    let ceiling = bloat.high_watermark.of(limit);
                    if used + Bytes::REGION > ceiling {
                        return Err(State::MemoryPressure);
                    }
                    let room = ceiling.saturating_sub(used + domain.queued + Bytes::REGION);
                    allowance.tighten(room, State::MemoryPressure);
                }
                Usage::Unreadable => allowance.tighten(Bytes::ZERO, State::LimitUnreadable),
                Usage::Unlimited => {}
            }
            if domain.is_recovering() {
                allowance.tighten(Bytes::ZERO, State::MemoryPressure);
            }
        }
        Ok(allowance)
    }

    /// Counts memory that we add, until the next reading shows it.
    pub fn charge(&mut self, cgroups: &[DomainId], added: Bytes) {
        self.adjust(cgroups, |used| used + added);
    }

    /// Counts memory that was charged before the last reading, and has yet to be added.
    pub fn carry_over(&mut self, cgroups: &[DomainId], queued: Bytes) {
        for id in with_host(cgroups) {
            self.domains.entry(id).and_modify(|domain| domain.queued += queued);
        }
    }

    pub fn credit(&mut self, cgroups: &[DomainId], freed: Bytes) {
        self.adjust(cgroups, |used| used.saturating_sub(freed));
    }

    fn adjust(&mut self, cgroups: &[DomainId], change: impl Fn(Bytes) -> Bytes) {
        for id in with_host(cgroups) {
            if let Some(Domain { usage: Usage::Limited { used, .. }, .. }) =
                self.domains.get_mut(&id)
            {
                *used = change(*used);
            }
        }
    }
}
