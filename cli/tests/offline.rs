//! What works with no daemon.

use std::process::{Command, Output};

fn ctl(arguments: &[&str], config: &str) -> Output {
    ctl_among(&[("a.toml", config)], arguments)
}

fn ctl_among(files: &[(&str, &str)], arguments: &[&str]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    Command::new(env!("CARGO_BIN_EXE_hugepagectl"))
        .current_dir(&folder)
        .args(arguments)
        .output()
        .unwrap()
}

#[test]
fn config_check_prints_the_effective_config() {
    let config = "promotion.max_huge = '4g'";
    let text = String::from_utf8(ctl(&["config", "check", "a.toml"], config).stdout).unwrap();
    assert!(
        text.contains("max_huge = \"4GiB\"") && text.contains("min_resident = \"90%\""),
        "{text}"
    );
    for arguments in
        [["--json", "config", "check", "a.toml"], ["config", "check", "a.toml", "--json"]]
    {
        let json: serde_json::Value =
            serde_json::from_slice(&ctl(&arguments, config).stdout).unwrap();
        assert_eq!(json["promotion"]["max_huge"], "4GiB");
    }
}

#[test]
fn errors_go_to_standard_error_and_name_their_cause() {
    for (arguments, cause) in [
        (&["config", "check", "a.toml"][..], "a.toml:2: unknown key `rat`"),
        (&["config", "check", "b.toml"], "b.toml: No such file"),
        (&["status", "--socket", "absent"], "cannot reach hugepaged at absent"),
    ] {
        let output = ctl(arguments, "[promotion]\nrat = 1");
        assert!(!output.status.success() && output.stdout.is_empty());
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}

/// Whether it succeeds, its output and its errors.
fn check(files: &[(&str, &str)], arguments: &[&str]) -> (bool, String, String) {
    let Output { status, stdout, stderr } =
        ctl_among(files, &[&["config", "check"], arguments].concat());
    (status.success(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

#[test]
fn config_check_takes_a_drop_in_with_the_rest_of_its_config() {
    let rule = "[[rule]]\nname = 'a'\ncomm = 'a'";
    let (is_valid, _, errors) =
        check(&[("config.toml", rule), ("conf.d/1.toml", rule)], &["conf.d/1.toml"]);
    assert!(!is_valid && errors.contains("1.toml:1: an earlier rule is named `a`"), "{errors}");

    // Alone, this one is below the default low watermark.
    let files = [
        ("conf.d/1.toml", "bloat.low_watermark = '10%'"),
        ("conf.d/2.toml", "bloat.high_watermark = '20%'"),
    ];
    let (is_valid, text, errors) = check(&files, &["conf.d/2.toml"]);
    assert!(is_valid && errors.is_empty() && text.contains("low_watermark = \"10%\""), "{errors}");
    assert!(!check(&files, &["conf.d/absent.toml"]).0);
}

#[test]
fn config_check_names_the_drop_ins_that_it_reads_and_those_that_it_does_not() {
    let files = [
        ("config.toml", ""),
        ("new.toml", ""),
        ("conf.d/1.toml", "promotion.max_huge = '3G'"),
        ("conf.d/2.conf", "broken"),
    ];
    for arguments in [&["config.toml"][..], &["new.toml", "--drop-ins", "conf.d"]] {
        let (is_valid, text, errors) = check(&files, arguments);
        assert!(is_valid && errors.contains("warning: conf.d/2.conf: not read"), "{errors}");
        assert!(text.starts_with("# With conf.d/1.toml\n") && text.contains("3GiB"), "{text}");
    }
    let (is_valid, text, errors) = check(&files, &["new.toml"]);
    assert!(is_valid && !text.contains("3GiB") && errors.contains("conf.d: not read"), "{errors}");
    assert!(!check(&files, &["new.toml", "--drop-ins", "absent"]).0);
}

#[test]
fn config_check_warns_of_a_shadowed_rule() {
    let files = [
        ("config.toml", "\n[[rule]]\nname = 'all'\ncomm = 'j*'"),
        ("conf.d/1.toml", "[[rule]]\ncomm = 'python'\n[[rule]]\nname = 'search'\ncomm = 'java'"),
    ];
    let (is_valid, _, errors) = check(&files, &["config.toml"]);
    assert!(is_valid);
    assert_eq!(
        errors,
        "hugepagectl: warning: conf.d/1.toml:3: rule `search` never applies: it is shadowed by \
         rule `all` (config.toml:2), which matches the same processes first\n"
    );
}
