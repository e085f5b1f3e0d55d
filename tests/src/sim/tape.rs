//! Records a simulation as the daemon would record itself, running as a service with a config.

use hugepaged_config::{Config, ProcessInfo, Scope};
use hugepaged_policy::{Command, Event, ProcessSettings, Time};
use hugepaged_recording::{Encoder, Ending, Entry, Header, MAX_FILE_BYTES, RecordedProcess};
use hugepaged_types::{DomainId, ProcessId};

pub struct Tape {
    pub config: Config,
    entries: Vec<(Time, Entry)>,
}

/// Each process is named `pN`, where N is its PID.
fn recorded(id: ProcessId, cgroups: Vec<DomainId>) -> RecordedProcess {
    let info = ProcessInfo { comm: format!("p{}", id.pid), ..ProcessInfo::default() };
    RecordedProcess { id, info, scope: Scope::Service, cgroups }
}

impl Tape {
    pub(super) fn new(config: &str) -> Self {
        let header = Header { is_from_start: true, ..Header::default() };
        Self {
            config: Config::parse("test", config).unwrap(),
            entries: vec![(Time::default(), Entry::Began(header))],
        }
    }

    pub(super) fn judge(&self, id: ProcessId) -> ProcessSettings {
        self.config.match_rules(&recorded(id, Vec::new()).info, Scope::Service).settings
    }

    pub(super) fn note(&mut self, now: Time, event: &Event, commands: &[Command]) {
        let entry = match event {
            Event::Configured { .. } => Some(Entry::Configured(self.config.to_table().to_string())),
            Event::Process { id, cgroups, .. } => {
                Some(Entry::Process(recorded(*id, cgroups.clone())))
            }
            other => Entry::of_event(other),
        };
        let entries = entry.into_iter().chain(commands.iter().filter_map(Entry::of_command));
        self.entries.extend(entries.map(|entry| (now, entry)));
    }

    pub fn file(&self) -> Vec<u8> {
        self.file_within(MAX_FILE_BYTES)
    }

    pub fn file_within(&self, max_bytes: u64) -> Vec<u8> {
        let mut file = Vec::new();
        let mut encoder = Encoder::new(&mut file, max_bytes).unwrap();
        self.entries.iter().for_each(|(time, entry)| encoder.push(*time, entry).unwrap());
        encoder.finish(Ending::AsAsked).unwrap();
        file
    }
}
