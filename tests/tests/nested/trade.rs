//! Trident-PV: a guest gathers a gigabyte without copying it.

use std::fs;

use hugepaged_mmshim::Device;
use hugepaged_mmshim::abi::EVACUATE_TRADE;
use hugepaged_tests::harness::lab::{Setting, vmstat};
use hugepaged_tests::harness::{Daemon, Subject, eventually};
use hugepaged_tests::order::{Order, Work};
use hugepaged_types::Bytes;

use crate::machine::{self, Peer};

/// As a compaction does it.
fn evacuate_last_region(subject: &Subject) {
    let block = subject.frames(511..512)[0];
    let step =
        Device::open().unwrap().evacuate(block..block + 512, &[], 512, EVACUATE_TRADE).unwrap();
    assert_eq!((step.held, step.copied), (1, 0));
    assert_ne!(subject.frames(511..512)[0], block);
}

fn guest(host: &mut Peer) {
    let mut subject = Subject::reserving(512);
    subject.advise(0..512, libc::MADV_HUGEPAGE);
    subject.order(Order::Touch { regions: 0..512, pages: 512 });
    subject.order(Order::Work(Work::Tap(512)));
    host.meet();
    evacuate_last_region(&subject);
    let blocks =
        |subject: &Subject| Vec::from_iter(subject.frames(0..512).into_iter().step_by(512));
    host.tell(blocks(&subject));
    host.meet();

    let before = vmstat("pgmigrate_success");
    let daemon = Daemon::managing(&subject, "gigantic.enabled = true\nhypervisor.trade = true");
    let explanation = || daemon.text(&format!("explain --pid {}", subject.pid()));
    assert!(eventually(|| subject.gigantic() == Bytes::GIGABYTE), "{}", explanation());
    let copied = Bytes::pages((vmstat("pgmigrate_success") - before).cast_unsigned());
    println!("the guest copied {copied}");
    assert!(copied >= Bytes::regions(4u64) && copied.0 < Bytes::GIGABYTE.0 / 100, "{copied}");
    assert!(daemon.metric("traded_bytes_total") > Bytes::mib(500).0);
    host.tell(blocks(&subject));
    host.meet();
    subject.verify();
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn a_gigabyte_is_traded_but_for_what_the_host_refuses_and_is_then_one_page_on_both_levels() {
    machine::run(Bytes::gib(6), guest, |machine| {
        let _no_collapse = Setting::new(
            "/sys/kernel/mm/transparent_hugepage/khugepaged/scan_sleep_millisecs",
            "3600000",
        );
        let daemon = machine.daemon("guests.trade = true\npromotion.policy = 'off'");
        assert!(eventually(|| daemon.row(machine.pid)["guest"]["second_level"].is_object()));
        machine.guest.meet();
        let before: Vec<u64> = machine.guest.hear();
        // The host refuses blocks on small pages. Booting may have left one or two.
        let small = || Vec::from_iter((0..512).filter(|&region| !machine.is_huge(before[region])));
        for region in [3, 100, 101, 510] {
            if small().len() < 4 {
                machine.split(before[region]);
            }
        }
        let refused = small();
        let backing: Vec<_> = before.iter().map(|&block| machine.backing(block)).collect();
        machine.guest.meet();

        let after: Vec<u64> = machine.guest.hear();
        let copied = (0..512).filter(|&region| machine.backing(after[region]) != backing[region]);
        assert_eq!(copied.collect::<Vec<_>>(), refused);
        let moved = before.iter().zip(&after).filter(|(before, after)| before != after).count();
        println!(
            "{moved} blocks moved in the guest, and all but four kept their frames on the host"
        );
        let trades =
            |outcome| daemon.metric(&format!(r#"guest_trades_total{{outcome="{outcome}"}}"#));
        assert!(eventually(|| trades("done") + 4 >= moved as u64 && trades("refused") >= 4));

        daemon.reload(&machine.listening("gigantic.enabled = true\nguests.gigantic = true"));
        let entries = || fs::read_to_string("/sys/kernel/debug/kvm/pages_1g").unwrap();
        let is_one_page =
            || machine.smaps("AnonPudMapped") >= Bytes::GIGABYTE && entries() != "0\n";
        assert!(
            eventually(is_one_page),
            "{}",
            daemon.text(&format!("explain --pid {}", machine.pid))
        );
        machine.guest.meet();
    });
}
