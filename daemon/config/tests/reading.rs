//! Files as people write and save them.

use std::fs;

use hugepaged_config::{Config, Error, Source};
use hugepaged_policy::{Mode, PolicyChoice};
use hugepaged_types::{Bytes, Share};
use proptest::prelude::*;

const EVERY_PUBLIC_KEY: &str = r#"
[defaults]
mode = "ignore"
[promotion]
policy = "sequential"
max_huge = "256MiB"
rate = "1GiB/s"
min_resident = "0%"
max_added_rss = "2%"
fault = "2MiB"
[bloat]
high_watermark = "85%"
low_watermark = "70%"
[overhead]
walk_events = ["r1001008", "1:0x2"]
walk_unit = "walks"
[gigantic]
enabled = false
[coalesce]
enabled = false
[page_tables]
migrate = true
replicate = false
[[rule]]
name = "search"
unit = "search.service"
mode = "manage"
max_huge = "4GiB"
min_huge = "1GiB"
weight = 3
replicate_page_tables = false
"#;

fn load(bytes: impl AsRef<[u8]>) -> Result<Config, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Source::file(file.path()).load()
}

#[test]
fn an_empty_file_gives_the_defaults() {
    let config = load("").unwrap();
    assert_eq!(config, Config::default());
    assert_eq!(config.defaults.mode, Mode::Observe);
    assert_eq!(config.defaults.min_resident, Share::percent(90));
}

#[test]
fn the_effective_config_reads_back_the_same() {
    let config = load(EVERY_PUBLIC_KEY).unwrap();
    assert_eq!(config.settings.promotion.policy, PolicyChoice::Sequential);
    assert_eq!(config.rules[0].max_huge, Some(Bytes::gib(4)));
    assert_eq!(load(config.to_table().to_string()).unwrap(), config);
}

#[test]
fn the_packaged_config_spells_out_the_defaults() {
    let packaged = include_str!("../../../packaging/config.toml");
    assert_eq!(load(packaged).unwrap(), Config::default());
    let (tables, _example_rule) = packaged.split_once("#[[rule]]").unwrap();
    let uncommented: Vec<&str> = tables
        .lines()
        .filter(|line| !line.starts_with("# "))
        .map(|line| line.trim_start_matches('#'))
        .collect();
    assert_eq!(load(uncommented.join("\n")).unwrap(), Config::default());
}

#[test]
fn encodings_and_line_ends_make_no_difference() {
    let crlf = EVERY_PUBLIC_KEY.replace('\n', "\r\n");
    let marked = format!("\u{feff}{crlf}");
    let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        crlf.into_bytes(),
        marked.into_bytes(),
        utf16,
        EVERY_PUBLIC_KEY.replace('\n', "\r").into_bytes(),
    ] {
        assert_eq!(load(bytes).unwrap(), load(EVERY_PUBLIC_KEY).unwrap());
    }
}

#[test]
fn every_spelling_of_a_size_is_binary() {
    for spelling in [
        "\"4G\"",
        "\"4 GiB\"",
        "\"4gib\"",
        "\"4GB\"",
        "\" 4096m \"",
        "\"4.0g\"",
        "\"4Gi\"",
        "4294967296",
    ] {
        let config = load(format!("[promotion]\nmax_huge = {spelling}")).unwrap();
        assert_eq!(config.settings.promotion.max_huge, Bytes::gib(4), "{spelling}");
    }
}

#[test]
fn refusals_name_the_line_and_the_cause() {
    let cases: &[(&[u8], usize, &str)] = &[
        (b"[promotion]\nmax_hueg = \"1G\"", 2, "did you mean `max_huge`?"),
        (b"\n[promotoin]", 2, "did you mean `promotion`?"),
        (b"policy = \"off\"", 1, "belongs under [promotion]"),
        (b"[promotion]\r\n\r\nmax_huge = 4G", 3, "quotes"),
        (b"[promotion]\nmax_huge = 4", 2, "less than one huge page"),
        (b"[promotion]\nmax_huge = \"1,5G\"", 2, "expected a size"),
        (b"[promotion]\nmax_huge = \"-1G\"", 2, "expected a size"),
        (b"[promotion]\nmax_huge = \"99999999999T\"", 2, "expected a size"),
        (b"[promotion]\nrate = \"0/s\"", 2, "at least"),
        (b"[promotion]\nrate = \"1G/min\"", 2, "expected a rate"),
        (b"[promotion]\nmin_resident = 0.9", 2, "expected a share"),
        (b"[promotion]\nmin_resident = \"NaN%\"", 2, "expected a share"),
        (b"[promotion]\nmax_added_rss = 2", 2, "expected a share"),
        (b"[promotion]\npolicy = \"cover", 2, "string"),
        ("[promotion]\npolicy = “off”".as_bytes(), 2, "straight quotes"),
        (b"[bloat]\nhigh_watermark = \"60%\"", 2, "low_watermark (70%) must be below"),
        (b"[[rule]]\ncomm = \"sixteen-bytes-xx\"", 2, "15 bytes"),
        (b"\n\n[[rule]]\nname = \"cut off\"", 3, "matches every process"),
        (b"[rule]\ncomm = \"a\"", 1, "[[rule]]"),
        ("[promotion]\npolicy =\u{a0}'off'".as_bytes(), 2, "non-breaking"),
        (b"[[rule]]\ncomm = 'a'\nmin_huge = '2G'\nmax_huge = '1G'", 1, "above its max_huge"),
        (b"[[rule]]\ncomm = 'a'\nweight = 0", 3, "from 1 to"),
        (b"[overhead]\nwalk_events = ['dtlb']", 2, "raw event"),
        (b"version = 2", 1, "version = 1"),
        (b"version = '1'", 1, "without quotes"),
        (b"\n# caf\xe9", 2, "UTF-8"),
    ];
    for &(text, line, cause) in cases {
        let error = load(text).unwrap_err();
        assert!(
            error.line == Some(line) && error.cause.contains(cause),
            "{}: {error}",
            text.escape_ascii()
        );
    }
}

#[test]
fn inputs_past_their_limits_are_refused() {
    assert!(load("#".repeat((1 << 20) + 1)).unwrap_err().cause.contains("1 MiB"));
    assert!(
        load("[[rule]]\ncomm = \"a\"\n".repeat(1001)).unwrap_err().cause.contains("limit of 1000")
    );
}

#[test]
fn drop_ins_override_keys_and_add_rules_in_name_order() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("conf.d")).unwrap();
    for (name, text) in [
        (
            "config.toml",
            "[promotion]\nmax_huge = \"1G\"\nrate = \"8M/s\"\n[bloat]\nhigh_watermark = \"20%\"",
        ),
        ("conf.d/20.toml", "[promotion]\nmax_huge = \"3G\"\n[[rule]]\nname = \"b\"\ncomm = \"b\""),
        (
            "conf.d/10.toml",
            "bloat.low_watermark = \"10%\"\npromotion.max_huge = \"2G\"\n[[rule]]\nname = \"a\"\ncomm = \"a\"",
        ),
        ("conf.d/30.toml.dpkg-old", "broken"),
        ("conf.d/.#20.toml", "broken"),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let config = Source::file(folder.path().join("config.toml")).load().unwrap();
    assert_eq!(config.settings.promotion.max_huge, Bytes::gib(3));
    assert_eq!(config.settings.promotion.bytes_per_second, Bytes::mib(8));
    assert_eq!(config.rules.iter().map(|rule| rule.name.as_str()).collect::<Vec<_>>(), ["a", "b"]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file_is_read_or_refused_with_a_line(cut in 0..EVERY_PUBLIC_KEY.len(), junk in ".{0,3}", keep_rest: bool) {
        let (head, rest) = EVERY_PUBLIC_KEY.split_at(cut);
        let text = format!("{head}{junk}{}", if keep_rest { rest } else { "" });
        match load(&text) {
            Ok(config) => prop_assert_eq!(load(config.to_table().to_string()).unwrap(), config),
            Err(error) => {
                prop_assert!(error.line.is_some_and(|line| line <= text.split(['\n', '\r']).count()), "{}", error);
                prop_assert!(!error.cause.contains(char::is_control), "{:?}", error);
            }
        }
    }

    #[test]
    fn sizes_and_shares_survive_printing(size in (2u64 << 20)..(1 << 60), share in 0..=1_000_000u32) {
        let mut config = Config::default();
        config.settings.promotion.max_huge = Bytes(size);
        config.defaults.min_resident = Share(share);
        prop_assert_eq!(load(config.to_table().to_string()).unwrap(), config);
    }
}

#[test]
fn vcpu_groups_are_off_unless_chosen_and_name_what_else_they_need() {
    use hugepaged_policy::GroupSource;
    let parse = |text: &str| Config::parse("test.toml", text);
    let rule = "[[rule]]\nname = 'a'\ncomm = 'a'\nreplicate_page_tables = true";
    for (groups, rest, source, lacking) in [
        ("off", "page_tables.replicate = true", GroupSource::Off, None),
        ("measure", rule, GroupSource::Measure, None),
        ("measure", "", GroupSource::Measure, Some("without page_tables.replicate")),
        ("ask-host", rule, GroupSource::AskHost, Some("without hypervisor.port")),
        ("ask-host", &format!("hypervisor.port = '/dev/p'\n{rule}"), GroupSource::AskHost, None),
    ] {
        let config = parse(&format!("hypervisor.vcpu_groups = '{groups}'\n{rest}")).unwrap();
        let keys = config.keys_without_effect();
        assert_eq!(config.settings.hypervisor.vcpu_groups, source);
        assert_eq!(keys.len(), usize::from(lacking.is_some()), "{keys:?}");
        assert!(keys.iter().zip(lacking).all(|(key, words)| key.contains(words)), "{keys:?}");
    }
    let defaults = parse("").unwrap();
    assert!(
        defaults.settings.hypervisor.vcpu_groups == GroupSource::Off
            && !defaults.replicates_tables()
    );
    let error = parse("hypervisor.vcpu_groups = 'host'").unwrap_err().to_string();
    assert!(error.contains("ask-host"), "{error}");
}
