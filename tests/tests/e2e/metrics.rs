//! The metrics, as Prometheus and its tools see them.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use hugepaged_tests::harness::{Daemon, Subject, eventually, patience};
use hugepaged_tests::needs_real_kernel;
use hugepaged_types::{Bytes, Refusal};
use serde_json::Value;

const ALERTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/alerts.yml");

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

/// Empty if nothing listens.
fn exchange(address: SocketAddr, request: &[u8]) -> String {
    let mut reply = Vec::new();
    if let Ok(mut stream) = TcpStream::connect(address) {
        stream.set_read_timeout(Some(patience())).unwrap();
        // The server may hang up before a long request has been sent.
        let _ = stream.write_all(request);
        let _ = stream.read_to_end(&mut reply);
    }
    String::from_utf8_lossy(&reply).into()
}

fn get(address: SocketAddr, path: &str) -> String {
    exchange(address, format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
}

fn config(address: SocketAddr) -> String {
    format!(
        "metrics.listen = '{address}'\n[[rule]]\nname = 'a \"b\"'\nmode = 'manage'\nmax_huge = '8MiB'"
    )
}

#[test]
fn the_endpoint_is_opt_in_follows_the_config_and_outlasts_bad_clients() {
    needs_real_kernel!();
    let (subject, first, second) = (Subject::hot(1), free_address(), free_address());
    let daemon = Daemon::managing(&subject, "");
    let taken = TcpListener::bind(first).unwrap();
    daemon.reload(&config(first));
    assert!(daemon.status()["warnings"].to_string().contains("cannot serve metrics"));
    drop(taken);
    daemon.reload(&config(first));

    let _silent: Vec<_> = (0..100).map(|_| TcpStream::connect(first).unwrap()).collect();
    assert!(exchange(first, b"\xff\xfe\r\n\r\n").contains(" 400 "));
    assert!(!get(first, &"/a".repeat(20_000)).contains(" 404 "));
    assert!(
        get(first, "/").contains(" 404 ")
            && exchange(first, b"POST /metrics HTTP/1.0\r\n\r\n").contains(" 405 ")
    );
    assert!(get(first, "/metrics").contains("\nhugepaged_healthy 1\n"));

    daemon.reload(&config(second));
    assert!(get(first, "/metrics").is_empty() && get(second, "/metrics").contains(" 200 "));
    daemon.reload("");
    assert!(get(second, "/metrics").is_empty());
}

#[test]
fn the_cpu_time_of_actions_is_told_apart_and_the_rest_is_monitoring() {
    needs_real_kernel!();
    let subject = Subject::hot(8);
    let daemon = Daemon::managing(&subject, "promotion.policy = 'off'");
    let split = || {
        let status = daemon.status();
        ["monitoring_cpu_seconds", "action_cpu_seconds"].map(|key| status[key].as_f64().unwrap())
    };
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(daemon.pid())).unwrap();
    let by_the_kernel = || std::time::Duration::from(clock.now().unwrap()).as_secs_f64();
    daemon.wait_for_scans([subject.pid()]);
    let [_, before] = split();

    daemon.reload("");
    daemon.wait_for_huge(&subject, 8);
    let used = by_the_kernel();
    // The totals follow the monitor's readings, and an action under way counts as monitoring.
    let adds_up = eventually(|| {
        let [monitoring, actions] = split();
        actions > before && (used..=by_the_kernel()).contains(&(monitoring + actions))
    });
    assert!(adds_up, "{:?} of {used}", split());
    assert!(daemon.text("metrics").contains("hugepaged_cpu_seconds_total{work=\"actions\"} "));
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn promtool_accepts_metrics_and_alerts_and_prometheus_scrapes_them() {
    needs_real_kernel!("prometheus", "promtool");
    let (subject, address, web) = (Subject::hot(6), free_address(), free_address());
    let daemon = Daemon::managing(&subject, &config(address));
    daemon.wait_for_state(subject.pid(), "huge", Bytes::regions(4u64));
    daemon.wait_for_state(subject.pid(), "rule-max-huge", Bytes::regions(2u64));

    let folder = tempfile::tempdir().unwrap();
    let (text, path) = (daemon.text("metrics"), |name| folder.path().join(name));
    fs::write(path("metrics"), &text).unwrap();
    for check in [&["metrics"][..], &["rules", ALERTS]] {
        let input = fs::File::open(path("metrics")).unwrap();
        let output =
            Command::new("promtool").arg("check").args(check).stdin(input).output().unwrap();
        // It only prints duplicate rules, and Ubuntu 22.04's has no `--lint-fatal`.
        let said = format!("{output:?}");
        assert!(output.status.success() && !said.contains("duplicate"), "{said}");
    }
    assert!(Refusal::all_names().all(|name| text.contains(&format!("reason=\"{name}\""))));
    let alerts = fs::read_to_string(ALERTS).unwrap();
    let words = alerts.split([' ', '{']).filter(|word| word.starts_with("hugepaged_"));
    words
        .chain(["reload-refused", "kind=\"fragmented"])
        .for_each(|name| assert!(text.contains(name), "{name}"));

    let scrape = format!(
        "{{rule_files: ['{ALERTS}'], scrape_configs: [{{job_name: hugepaged, scrape_interval: 1s, static_configs: [targets: ['{address}']]}}]}}"
    );
    fs::write(path("prometheus.yml"), scrape).unwrap();
    let mut command = Command::new("prometheus");
    command.current_dir(&folder).args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
    let _server = Server(
        command.arg(format!("--web.listen-address={web}")).stderr(Stdio::null()).spawn().unwrap(),
    );
    let query = |expression: &str| {
        let reply = get(web, &format!("/api/v1/query?query={expression}"));
        let body: Value = serde_json::from_str(reply.split_once("\r\n\r\n")?.1).ok()?;
        let sample = &body["data"]["result"][0];
        Some((
            sample["metric"]["rule"].as_str()?.to_owned(),
            sample["value"][1].as_str()?.parse::<u64>().ok()?,
        ))
    };
    assert!(eventually(|| query("hugepaged_actions_total").is_some()));
    let rule = String::from("a \"b\"");
    assert_eq!(query("hugepaged_budget_bytes"), Some((rule.clone(), subject.huge().0)));
    assert_eq!(query("hugepaged_actions_total%7Baction=%22promote%22%7D"), Some((rule, 4)));
}
