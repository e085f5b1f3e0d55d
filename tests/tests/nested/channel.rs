//! A guest that abuses its channel.

use std::fs::File;
use std::io::Write;

use hugepaged_tests::harness::eventually;
use hugepaged_types::Bytes;

use crate::machine::{self, Peer, port};

/// Writes whatever the host's half asks for.
fn guest(host: &mut Peer) {
    let mut port = File::options().write(true).open(port("org.hugepaged.0")).unwrap();
    while let Some(text) = host.hear::<Option<String>>() {
        port.write_all(text.as_bytes()).unwrap();
    }
}

fn naming(blocks: std::ops::Range<u32>) -> String {
    blocks.fold("tables/1".to_owned(), |line, block| format!("{line} {block}")) + "\n"
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel --full"]
fn malformed_out_of_range_greedy_and_flooding_messages_are_refused_and_counted() {
    let _base_pages = machine::host_on_base_pages();
    machine::run(Bytes::mib(256), guest, |machine| {
        let config = "promotion.policy = 'off'\npromotion.override_never = true";
        let daemon = machine.daemon(config);
        let refused = |why| daemon.metric(&format!(r#"guest_refusals_total{{reason="{why}"}}"#));
        let mut provoke = |text: String, why, count| {
            machine.guest.tell(Some(text));
            assert!(eventually(|| refused(why) >= count), "{why}: {}", daemon.text("ps"));
            hugepaged_tests::harness::smaps_rollup(machine.pid, "AnonHugePages")
        };
        let malformed = "hello\ntables/2 1\ntables/1 -1\n".to_owned();
        assert_eq!(provoke(malformed, "malformed", 3), Bytes::ZERO);
        assert_eq!(provoke("7".repeat(40_000) + "\n", "malformed", 5), Bytes::ZERO);
        provoke(naming(120..129) + "tables/1 4294967295\n", "out-of-range", 2);
        daemon.wait_for_scans([machine.pid]);
        assert_eq!(provoke(String::new(), "out-of-range", 2), Bytes::ZERO);
        provoke(naming(8..128), "over-quota", 1);

        // The quota is two blocks, and as many again may replace them.
        provoke((8..60).map(|block| naming(block..block + 1)).collect(), "flooding", 10);
        daemon.wait_for_scans([machine.pid]);
        let huge = machine.smaps("AnonHugePages");
        assert!((Bytes::REGION..=Bytes::regions(4u64)).contains(&huge), "{huge}");
        assert_eq!([refused("malformed"), refused("out-of-range")], [5, 2]);
        assert!(daemon.text("ps").contains("5 malformed, 2 out-of-range"));
        machine.guest.tell(None::<String>);
    });
}
