//! Feeds entries to an engine, and matches their processes against the rules as the daemon would.

use std::collections::BTreeMap;

use hugepaged_config::Config;
use hugepaged_policy::{Command, Engine, Event, ProcessSettings, Settings, Time};
use hugepaged_types::{Failure, ProcessId, Reply};

use crate::{Entry, Error, Header, RecordedProcess};

pub(super) struct Player {
    pub engine: Engine,
    config: Config,
    /// `config` replaces every recorded config.
    is_fixed: bool,
    dry_run: bool,
    pub known: BTreeMap<ProcessId, RecordedProcess>,
}

impl Player {
    pub fn new(header: &Header, config: Option<&Config>) -> Self {
        Self {
            engine: Engine::new(Settings::default()),
            config: config.cloned().unwrap_or_default(),
            is_fixed: config.is_some(),
            dry_run: header.dry_run,
            known: BTreeMap::new(),
        }
    }

    pub fn settings_for(&self, seen: &RecordedProcess) -> ProcessSettings {
        self.config.match_rules(&seen.info, seen.scope).settings
    }

    pub fn play(&mut self, time: Time, entry: Entry) -> Result<Vec<Command>, Error> {
        if let Entry::Gone(id) | Entry::Replied(id, Reply::Failed(Failure::Gone)) = &entry {
            self.known.remove(id);
        }
        let event = match entry {
            Entry::Configured(text) => {
                if !self.is_fixed {
                    self.config = Config::parse("config", &text)?;
                }
                Event::Configured {
                    settings: Settings { dry_run: self.dry_run, ..self.config.settings.clone() },
                    processes: self
                        .known
                        .values()
                        .map(|seen| (seen.id, self.settings_for(seen)))
                        .collect(),
                }
            }
            Entry::Renamed(seen)
                if self
                    .known
                    .get(&seen.id)
                    .is_some_and(|old| self.settings_for(old) == self.settings_for(&seen)) =>
            {
                self.known.insert(seen.id, seen);
                return Ok(Vec::new());
            }
            Entry::Process(seen) | Entry::Renamed(seen) => {
                let (id, settings, cgroups) =
                    (seen.id, self.settings_for(&seen), seen.cgroups.clone());
                self.known.insert(id, seen);
                Event::Process { id, settings, cgroups }
            }
            Entry::Tick => Event::Tick,
            Entry::Paused(pause) => Event::Paused(pause),
            Entry::Host(host) => Event::Host(host),
            Entry::Memory(readings) => Event::Memory(readings),
            Entry::Resized(id) => Event::Resized(id),
            Entry::Idle(id, is_idle) => Event::Idle(id, is_idle),
            Entry::CpuUsed(used) => Event::CpuUsed(used),
            Entry::Gone(id) => Event::Gone(id),
            Entry::Replied(id, reply) => Event::Replied(id, reply),
            Entry::FramesReplied(reply) => Event::FramesReplied(reply),
            Entry::StartJob(request) => Event::StartJob(request),
            Entry::StartCompaction(request) => Event::StartCompaction(request),
            Entry::CancelJob => Event::CancelJob,
            Entry::EstimateBenefit(ids) => Event::EstimateBenefit(ids),
            Entry::GuestTables(id, blocks) => Event::GuestTables(id, blocks),
            Entry::GuestHomes(id, homes) => Event::GuestHomes(id, homes),
            Entry::VcpuNodes(nodes) => Event::VcpuNodes(nodes),
            Entry::Began(_)
            | Entry::Asked(..)
            | Entry::AskedFrames(_)
            | Entry::Decided(_)
            | Entry::Ended(_) => {
                return Ok(Vec::new());
            }
        };
        Ok(self.engine.step(time, event))
    }
}
