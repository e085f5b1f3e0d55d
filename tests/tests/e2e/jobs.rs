//! `hugepagectl promote`, `demote` and `reclaim`.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use hugepaged_tests::harness::{Daemon, Subject, eventually, program, splitting_frees};
use hugepaged_tests::needs_real_kernel;
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;

fn knowing(subject: &Subject, config: &str) -> Daemon {
    let daemon = Daemon::managing(subject, config);
    assert!(eventually(|| !daemon.row(subject.pid()).is_null()));
    daemon
}

#[test]
fn promote_takes_cold_memory_up_to_its_max_and_keeps_the_guards() {
    needs_real_kernel!();
    let mut subject = Subject::reserving(8);
    subject.fill(0..2, 16);
    let daemon = knowing(&subject, "[[rule]]\nmode = 'observe'");
    subject.fill(2..8, 512);
    let pid = subject.pid();
    assert!(
        daemon.text(&format!("promote --pid {pid} --dry-run")).starts_with("would promote 12 MiB")
    );
    assert_eq!(subject.huge(), Bytes::ZERO);
    let result = daemon.json(&format!("promote --pid {pid} --max 8M"));
    assert_eq!(
        [&result["changed_bytes"], &result["skipped_bytes"]["sparse"]],
        [Bytes::mib(8).0, Bytes::pages(32u64).0]
    );
    assert_eq!(subject.huge_among(0..8), [2, 3, 4, 5]);
    subject.verify();
}

#[test]
fn promote_stops_at_the_budget() {
    needs_real_kernel!();
    let mut subject = Subject::reserving(8);
    subject.fill(0..8, 512);
    let daemon = knowing(&subject, "promotion.max_huge = '6MiB'");
    for flag in [" --dry-run", ""] {
        let text = daemon.text(&format!("promote --pid {}{flag}", subject.pid()));
        assert!(
            text.contains(" 6 MiB, adding") && text.contains("skipped 10 MiB: max-huge"),
            "{text}"
        );
    }
    assert_eq!(subject.huge(), Bytes::mib(6));
}

#[test]
fn what_demote_has_split_stays_split_until_promote() {
    needs_real_kernel!();
    let mut subject = Subject::hot(6);
    let daemon = knowing(&subject, "");
    daemon.wait_for_state(subject.pid(), "huge", Bytes::mib(12));
    let pid = subject.pid();
    assert_eq!(daemon.text(&format!("demote --pid {pid} --dry-run")), "would split 12 MiB\n");
    assert_eq!(
        daemon.text(&format!("demote --pid {pid} --max 4MiB")),
        "split 4 MiB, freeing 0 B\n"
    );
    daemon.wait_for_scans([subject.pid()]);
    assert_eq!((subject.huge(), daemon.bytes_in(pid, "demoted")), (Bytes::mib(8), Bytes::mib(4)));
    daemon.text(&format!("promote --pid {pid}"));
    assert_eq!(subject.huge(), Bytes::mib(12));
    subject.verify();
}

#[test]
fn reclaim_frees_bloat_without_pressure_up_to_its_max() {
    needs_real_kernel!();
    let mut subject = Subject::bloated(10, 256);
    subject.order(Order::Touch { regions: 0..2, pages: 512 });
    let daemon = knowing(&subject, "");
    let (pid, before) = (subject.pid(), subject.anonymous());
    if !splitting_frees() {
        return assert!(!daemon.ctl(&format!("reclaim --pid {pid}")).status.success());
    }
    assert_eq!(
        daemon.json(&format!("reclaim --pid {pid} --dry-run"))["freed_bytes"],
        Bytes::mib(8).0
    );
    assert_eq!(
        daemon.json(&format!("reclaim --pid {pid} --max 3M"))["freed_bytes"],
        Bytes::mib(3).0
    );
    assert_eq!(subject.anonymous() + Bytes::mib(3), before);
    assert!(daemon.text(&format!("reclaim --pid {pid}")).contains("skipped 4 MiB: in-use"));
    assert_eq!(subject.huge_among(0..10), [0, 1]);
    subject.verify();
}

#[test]
fn a_long_job_shows_progress_and_ends_with_its_client_or_a_pause() {
    needs_real_kernel!();
    let mut subject = Subject::reserving(64);
    subject.fill(0..64, 512);
    let daemon = knowing(&subject, "promotion.rate = '2MiB/s'");
    let start = || {
        let mut command = Command::new(program("hugepagectl"));
        command
            .args(["promote", &format!("--pid={}", subject.pid()), "--socket"])
            .arg(daemon.socket());
        let mut client = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(client.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.next().unwrap().contains("% of "));
        (client, lines)
    };
    let dry_run = || daemon.ctl(&format!("demote --dry-run --pid {}", subject.pid()));

    let (mut client, _lines) = start();
    assert!(String::from_utf8_lossy(&dry_run().stderr).contains("still running"));
    client.kill().unwrap();
    client.wait().unwrap();
    assert!(eventually(|| dry_run().status.success()));

    let (mut client, lines) = start();
    daemon.text("pause");
    assert!(lines.last().unwrap().contains("stopped early: the daemon is paused"));
    assert!(!client.wait().unwrap().success() && subject.huge() < Bytes::regions(48u64));
}
