//! A simulated kernel and clock around the real engine.

mod kernel;
mod memory;
mod placement;
mod process;
mod region;
mod replicas;
mod tables;
mod tape;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hugepaged_policy::{
    Action, Command, Engine, Event, Host, Notice, ProcessSettings, Settings, State, Time,
};
use hugepaged_types::{Bytes, DomainId, MemoryReading, ProcessId, Region, Usage};

pub use kernel::Kernel;
pub use memory::Memory;
pub use process::SimProcess;
pub use region::SimRegion;
pub use replicas::{Replication, SimHypervisor, SimReplicas};
pub use tape::Tape;

/// A limited cgroup that tests may put processes in.
pub const CGROUP: DomainId = DomainId(1);
const READING_INTERVAL: Duration = Duration::from_millis(500);

pub struct Sim {
    pub engine: Engine,
    pub kernel: Kernel,
    pub now: Time,
    pub notices: Vec<(Time, Notice)>,
    /// In real time, for the scale benchmark.
    pub slowest_step: Duration,
    pub time_in_engine: Duration,
    pub tape: Option<Tape>,
    replies: BTreeMap<(Time, Option<ProcessId>), Event>,
    next_reading: Time,
    spawned: u16,
}

impl Sim {
    pub fn new(settings: Settings) -> Self {
        Self::start(settings, None)
    }

    /// The config judges each process, whatever it is spawned with.
    pub fn recorded(config: &str) -> Self {
        let tape = Tape::new(config);
        let settings = tape.config.settings.clone();
        let mut sim = Self::start(Settings::default(), Some(tape));
        sim.send(Event::Configured { settings, processes: Vec::new() });
        sim
    }

    fn start(settings: Settings, tape: Option<Tape>) -> Self {
        let mut sim = Self {
            tape,
            engine: Engine::new(settings),
            kernel: Kernel::default(),
            now: Time::default(),
            notices: Vec::new(),
            slowest_step: Duration::ZERO,
            time_in_engine: Duration::ZERO,
            replies: BTreeMap::new(),
            next_reading: Time::default(),
            spawned: 0,
        };
        sim.send(Event::Host(Host { can_promote: true, splitting_frees: true, ..Host::default() }));
        sim
    }

    /// With the patched kernel, on this physical memory.
    pub fn on_shim(settings: Settings, memory: Memory) -> Self {
        let mut sim = Self::new(settings);
        sim.kernel.memory = memory;
        sim.send(Event::Host(Host {
            can_promote: true,
            splitting_frees: true,
            can_override_thp: true,
            can_reserve: true,
            can_move: true,
            has_gigantic_pages: true,
            ..Host::default()
        }));
        sim
    }

    pub fn spawn(&mut self, regions: impl IntoIterator<Item = SimRegion>) -> ProcessId {
        self.spawn_with(ProcessSettings::default(), false, regions)
    }

    pub fn spawn_with(
        &mut self,
        settings: ProcessSettings,
        in_cgroup: bool,
        regions: impl IntoIterator<Item = SimRegion>,
    ) -> ProcessId {
        self.admit(settings, SimProcess::new(regions.into_iter().collect(), in_cgroup))
    }

    pub fn admit(&mut self, settings: ProcessSettings, process: SimProcess) -> ProcessId {
        let in_cgroup = process.in_cgroup;
        self.spawned += 1;
        let id = ProcessId { generation: self.spawned.into(), pid: self.spawned.into() };
        let id = if process.object.is_some() { id.object(id.pid) } else { id };
        self.kernel.processes.insert(id, process);
        self.send(Event::Process {
            id,
            settings: self.tape.as_ref().map_or(settings, |tape| tape.judge(id)),
            cgroups: in_cgroup.then_some(CGROUP).into_iter().collect(),
        });
        id
    }

    pub fn exit(&mut self, id: ProcessId) {
        self.kernel.processes.remove(&id);
        self.send(Event::Gone(id));
    }

    /// Changes regions behind the engine's back.
    pub fn change(
        &mut self,
        id: ProcessId,
        regions: std::ops::Range<usize>,
        mut change: impl FnMut(&mut SimRegion),
    ) {
        let process = self.kernel.processes.get_mut(&id).unwrap();
        regions.for_each(|index| process.change(index, self.now, &mut change));
    }

    pub fn regions(&self, id: ProcessId) -> &[SimRegion] {
        self.kernel.processes[&id].regions()
    }

    /// By the simulated kernel's count.
    pub fn huge(&self, id: ProcessId) -> usize {
        self.regions(id).iter().filter(|region| region.huge).count()
    }

    /// Its 1 GiB pages, likewise.
    pub fn gigantic(&self, id: ProcessId) -> usize {
        self.regions(id).iter().filter(|region| region.gigantic).count() / 512
    }

    pub fn bytes_in(&self, id: ProcessId, state: State) -> Bytes {
        self.engine.report().process(id).unwrap().bytes_in(state)
    }

    /// Every attempt to promote, in order.
    pub fn attempts(&self) -> Vec<(Time, ProcessId, Region)> {
        self.actions(Action::Promote)
    }

    pub fn actions(&self, wanted: Action) -> Vec<(Time, ProcessId, Region)> {
        let attempt = |(time, notice): &(Time, Notice)| match notice {
            Notice::Acted { process, action, result, .. } if *action == wanted => {
                Some((*time, *process, result.region))
            }
            _ => None,
        };
        self.notices.iter().filter_map(attempt).collect()
    }

    pub fn resident(&self, id: ProcessId) -> Bytes {
        self.kernel.processes[&id].resident()
    }

    pub fn send(&mut self, event: Event) {
        let taped = self.tape.is_some().then(|| event.clone());
        let started = Instant::now();
        let commands = self.engine.step(self.now, event);
        self.slowest_step = self.slowest_step.max(started.elapsed());
        self.time_in_engine += started.elapsed();
        if let Some((tape, event)) = self.tape.as_mut().zip(taped) {
            tape.note(self.now, &event, &commands);
        }
        for command in commands {
            match command {
                Command::Submit(id, request) => {
                    let (reply, took) = self.kernel.execute(id, &request, self.now);
                    self.replies.insert((self.now + took, Some(id)), Event::Replied(id, reply));
                }
                Command::SubmitFrames(request) => {
                    let (reply, took) = self.kernel.execute_on_frames(&request);
                    self.replies.insert((self.now + took, None), Event::FramesReplied(reply));
                }
                // Batches take effect as they are asked for, so there is nothing left to cut short.
                Command::Cancel(_) => {}
                Command::Emit(notice) => self.notices.push((self.now, notice)),
            }
        }
    }

    pub fn run(&mut self, seconds: f64) {
        let end = self.now + Duration::from_secs_f64(seconds);
        loop {
            let next_reply = self.replies.first_key_value().map(|((time, _), _)| *time);
            let next = [next_reply, self.engine.next_wake()]
                .into_iter()
                .flatten()
                .fold(self.next_reading, Time::min);
            if next > end {
                return self.now = end;
            }
            self.now = self.now.max(next);
            if next == self.next_reading {
                self.next_reading = self.now + READING_INTERVAL;
                self.send(Event::Memory(self.readings()));
            } else if Some(next) == next_reply {
                let (_, reply) = self.replies.pop_first().unwrap();
                self.send(reply);
            } else {
                self.send(Event::Tick);
            }
        }
    }

    fn readings(&self) -> Vec<MemoryReading> {
        let reading = |domain, limit| {
            let members = self
                .kernel
                .processes
                .values()
                .filter(|process| domain == DomainId::HOST || process.in_cgroup);
            MemoryReading {
                domain,
                stalled: (domain == DomainId::HOST).then_some(self.kernel.host_stall),
                is_swapping: self.kernel.cgroup_swaps,
                is_reclaiming: self.kernel.is_reclaiming,
                usage: Usage::Limited { used: members.map(SimProcess::resident).sum(), limit },
            }
        };
        vec![
            reading(DomainId::HOST, self.kernel.host_memory),
            reading(CGROUP, self.kernel.cgroup_limit),
        ]
    }
}
