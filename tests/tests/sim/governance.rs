//! What the kernel is told about a process, where it can be told.

use hugepaged_policy::{Event, FaultChoice, Host, Mode, Pause, ProcessSettings, Settings};
use hugepaged_tests::sim::{Sim, SimRegion};
use hugepaged_types::{Bytes, FaultSize, ThpOverride};

#[test]
fn a_grant_ends_before_memory_does_and_everything_is_given_back() {
    let mut settings = Settings::default();
    settings.promotion.fault = FaultChoice::Huge;
    let mut sim = Sim::new(settings.clone());
    sim.send(Event::Host(Host { can_promote: true, can_override_thp: true, ..Host::default() }));
    let id = sim.spawn([SimRegion::HOT; 50]);
    let after = |sim: &mut Sim, event| {
        sim.send(event);
        sim.run(2.0);
        sim.kernel.processes[&id].governance
    };
    let managed =
        |fault| ThpOverride { excludes_khugepaged: true, fault, ..ThpOverride::default() };
    for (memory, fault) in [
        (1000, Some(FaultSize::Huge)),
        (130, None),
        (110, Some(FaultSize::Base)),
        (1000, Some(FaultSize::Huge)),
    ] {
        sim.kernel.host_memory = Bytes::mib(memory);
        assert_eq!(after(&mut sim, Event::Tick), managed(fault), "{memory} MiB");
    }
    assert_eq!(after(&mut sim, Event::Paused(Pause::UntilResumed)), ThpOverride::default());
    assert_eq!(after(&mut sim, Event::Paused(Pause::No)), managed(Some(FaultSize::Huge)));
    let ignored = vec![(id, ProcessSettings { mode: Mode::Ignore, ..Default::default() })];
    assert_eq!(
        after(&mut sim, Event::Configured { settings, processes: ignored }),
        ThpOverride::default()
    );
    assert_eq!(sim.engine.next_wake(), None, "it is forgotten");
}
