//! A guest's RAM as the memory of a managed process.

use std::thread;
use std::time::Duration;

use hugepaged_tests::harness::lab::{self, Setting};
use hugepaged_tests::harness::{Daemon, Subject, eventually, let_the_kernel_settle};
use hugepaged_tests::order::{Order, Work};
use hugepaged_types::Bytes;

use crate::machine::{self, Peer};

/// Each region is one block of the guest's. Returns their first frames.
fn on_blocks(regions: u64) -> (Subject, Vec<u64>) {
    let mut subject = Subject::reserving(regions);
    subject.advise(0..regions, libc::MADV_HUGEPAGE);
    subject.order(Order::Touch { regions: 0..regions, pages: 512 });
    assert_eq!(subject.huge(), Bytes::regions(regions));
    let blocks = subject.frames(0..regions).into_iter().step_by(512).collect();
    (subject, blocks)
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn hot_ram_is_promoted_and_cold_ram_and_a_balloon_are_left() {
    promotes_only_hot_full_ram("ram", "ballooned");
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn case_36_so_is_ram_on_a_memfd() {
    promotes_only_hot_full_ram("memfd", "sparse");
}

fn promotes_only_hot_full_ram(backend: &str, state_of_balloon: &str) {
    let guest = |host: &mut Peer| {
        let (mut subject, blocks) = on_blocks(24);
        // The balloon takes the smallest free pieces first, and the advice splits what is left.
        subject.order(Order::Purge { regions: 0..8, keep: 504 });
        subject.advise(0..8, libc::MADV_COLD);
        subject.heat(0..16);
        host.tell(blocks);
        host.meet();
        subject.order(Order::VerifyData);
    };
    let _base_pages = machine::host_on_base_pages();
    machine::run_on(backend, machine::SMALL, guest, |machine| {
        let blocks: Vec<u64> = machine.guest.hear();
        let (ballooned, hot, cold) = (&blocks[..8], &blocks[8..16], &blocks[16..]);
        let has_hole =
            |&block: &u64| (block + 504..block + 512).any(|it| machine.backing(it).is_none());
        machine.monitor("balloon 608");
        assert!(eventually(|| ballooned.iter().any(has_hole)));
        let_the_kernel_settle();
        let ballooned: Vec<_> = ballooned.iter().copied().filter(has_hole).collect();

        let daemon = machine.daemon("promotion.override_never = true");
        let explanation = || daemon.text(&format!("explain --pid {}", machine.pid));
        assert!(eventually(|| machine.count_huge(hot) == 8), "{}", explanation());
        daemon.wait_for_scans([machine.pid]);
        assert!(ballooned.iter().all(has_hole));
        assert_eq!(machine.count_huge(cold), 0);
        assert!(explanation().contains(state_of_balloon), "{}", explanation());
        println!("{} hot blocks kept their balloon", ballooned.len());
        machine.guest.meet();
    });
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn the_host_takes_back_what_the_guest_frees_and_zeroes() {
    let guest = |host: &mut Peer| {
        let (mut kept, _) = on_blocks(4);
        drop(on_blocks(100));
        host.meet();
        host.meet();
        let _daemon = Daemon::managing(&kept, "hypervisor.zero_free = true");
        host.meet();
        kept.verify();
    };
    machine::run(machine::SMALL, guest, |machine| {
        machine.guest.meet();
        let always_recovering = "bloat.high_watermark = '0.2%'\nbloat.low_watermark = '0.1%'";
        let daemon = machine.daemon(always_recovering);
        let mut before = Bytes::UNLIMITED;
        assert!(eventually(|| {
            daemon.wait_for_scans([machine.pid]);
            daemon.metric("freed_bytes_total") > 0
                && std::mem::replace(&mut before, machine.smaps("Rss")) <= before
        }));
        machine.guest.meet();
        let has_fallen = eventually(|| machine.smaps("Rss") + Bytes::mib(120) < before);
        println!("the guest's RSS went from {before} to {}", machine.smaps("Rss"));
        assert!(has_fallen, "{}", daemon.text(&format!("explain --pid {}", machine.pid)));
        machine.guest.meet();
    });
}

/// Making a 1 GiB page drops second-level tables hundreds of times. Here KVM alone does that, so
/// on an unpatched host a guest that stops is not the shim's fault.
#[test]
#[ignore = "a control for the emulator: see docs/contributing/lab.md"]
fn control_a_guest_outlasts_the_loss_of_its_second_level_tables() {
    const DROPS: usize = 2000;
    let guest = |host: &mut Peer| {
        let (mut subject, _) = on_blocks(64);
        subject.order(Order::Work(Work::Tap(64)));
        while host.hear() {
            lab::run("/bin/true");
            subject.order(Order::VerifyData);
            host.tell(());
        }
    };
    machine::run(machine::SMALL, guest, |machine| {
        // Each change of this drops the tables of every machine.
        let switch = "/sys/module/kvm/parameters/nx_huge_pages";
        let dropper = thread::spawn(|| {
            for _ in 0..DROPS / 2 {
                let _changed = Setting::new(switch, "force");
                thread::sleep(Duration::from_millis(50));
            }
        });
        while !dropper.is_finished() {
            machine.guest.tell(true);
            machine.guest.hear::<()>();
        }
        dropper.join().unwrap();
        machine.guest.tell(false);
    });
}
