//! `record` and `replay`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Output};

use hugepaged_tests::harness::{Daemon, Launch, Subject, eventually, program, public_copy};
use hugepaged_tests::needs_real_kernel;
use hugepaged_types::Bytes;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::NOBODY;

/// Runs `hugepagectl replay` without root, and with no daemon to ask.
fn replay(folder: &Path, file: &[u8], config: Option<&str>) -> (Value, Output) {
    fs::set_permissions(folder, fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(folder.join("copy"), file).unwrap();
    fs::write(folder.join("other.toml"), config.unwrap_or("")).unwrap();
    let mut command = Command::new(public_copy("hugepagectl", folder));
    command.uid(NOBODY).gid(NOBODY).current_dir(folder).args(["replay", "--json", "copy"]);
    let output = command.args(config.map(|_| "--config=other.toml")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    (serde_json::from_slice(&output.stdout).unwrap(), output)
}

fn promoted(replay: &Value) -> [Bytes; 2] {
    ["recorded", "replayed"]
        .map(|run| Bytes(replay["processes"][0][run]["promoted_bytes"].as_u64().unwrap_or(0)))
}

#[test]
fn a_run_replays_exactly_through_its_config_and_by_estimate_through_another() {
    needs_real_kernel!();
    let folder = tempfile::tempdir().unwrap();
    let (path, config) = (folder.path().join("run"), "promotion.max_huge = '16MiB'");
    let subject = Subject::hot(12);
    let mut daemon =
        Launch::on([subject.pid()]).config(config).flag("--record").flag(&path).start();
    daemon.wait_for_state(subject.pid(), "max-huge", Bytes::regions(4u64));
    daemon.wait_for_state(subject.pid(), "huge", Bytes::regions(8u64));
    daemon.reload(config);
    daemon.text("report");
    daemon.signal(Signal::SIGTERM);
    assert!(daemon.exit_status().success());
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    let file = fs::read(&path).unwrap();

    for same in [None, Some(config)] {
        let (exact, _) = replay(folder.path(), &file, same);
        assert_eq!([&exact["exact"], &exact["cannot_know"]], [&json!(true), &json!([])], "{exact}");
        assert_eq!(promoted(&exact), [subject.huge(); 2]);
    }
    let (other, _) = replay(folder.path(), &file, Some(""));
    assert_eq!(
        (promoted(&other), &other["differences"]),
        ([8u64, 12].map(Bytes::regions), &json!(4))
    );
    assert!(other["cannot_know"][0].as_str().unwrap().contains("never tried"), "{other}");

    let (cut, output) = replay(folder.path(), &file[..file.len() - 100], None);
    assert!(cut["exact"] == true && cut["damage"].is_string(), "{cut}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("cut off"));
}

#[test]
fn a_running_daemon_is_recorded_for_root_and_no_file_is_overwritten() {
    needs_real_kernel!();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("later");
    let mut subject = Subject::reserving(6);
    let daemon = Daemon::managing(&subject, "");
    let record = format!("record {}", path.display());
    let mut client = Command::new(program("hugepagectl"));
    let mut client =
        client.args(record.split(' ')).arg("--socket").arg(daemon.socket()).spawn().unwrap();
    assert!(eventually(|| fs::metadata(&path).is_ok_and(|file| file.len() > 0)));
    subject.fill(0..6, 512);
    subject.heat(0..4);
    daemon.wait_for_huge(&subject, 4);
    let refusal = |output: Output| String::from_utf8(output.stderr).unwrap();
    assert!(refusal(daemon.ctl(&format!("{record}-2"))).contains("another client"));
    daemon.wait_for_scans([subject.pid()]);
    kill(Pid::from_raw(client.id().cast_signed()), Signal::SIGINT).unwrap();
    assert!(client.wait().unwrap().success());

    assert!(refusal(daemon.ctl(&record)).contains("File exists"));
    let (replayed, _) = replay(folder.path(), &fs::read(&path).unwrap(), None);
    assert_eq!((promoted(&replayed), &replayed["differences"]), ([subject.huge(); 2], &json!(0)));
    assert_eq!(replayed["ending"], "it was stopped");
    let public = daemon.socket().with_file_name("denied");
    assert!(
        refusal(daemon.ctl_as(NOBODY, &format!("record {}", public.display())))
            .contains("only root")
    );
    assert!(!public.exists());
    assert!(daemon.text(&format!("{record}-3 --for 100ms")).contains("it was stopped"));
}

#[test]
fn a_clients_recording_is_whole_when_the_daemon_exits() {
    needs_real_kernel!();
    let folder = tempfile::tempdir().unwrap();
    let (path, subject) = (folder.path().join("tail"), Subject::hot(2));
    let daemon = Daemon::managing(&subject, "");
    let mut client = Command::new(program("hugepagectl"));
    let mut client =
        client.arg("record").arg(&path).arg("--socket").arg(daemon.socket()).spawn().unwrap();
    assert!(eventually(|| fs::metadata(&path).is_ok_and(|file| file.len() > 0)));
    drop(subject);
    assert!(client.wait().unwrap().success());
    let (replayed, _) = replay(folder.path(), &fs::read(&path).unwrap(), None);
    assert!(replayed["damage"].is_null() && replayed["ending"].is_string(), "{replayed}");
}

#[test]
fn a_command_that_cannot_start_leaves_no_recording() {
    needs_real_kernel!();
    let folder = tempfile::tempdir().unwrap();
    let mut daemon = Command::new(program("hugepaged"));
    daemon.current_dir(&folder).args(["--socket=socket", "--record=run", "--", "./missing"]);
    assert_eq!(daemon.output().unwrap().status.code(), Some(127));
    assert!(!folder.path().join("run").exists());
}
