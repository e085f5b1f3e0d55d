//! The packaged config is also the man page of the keys, so it has to show them all.

use hugepaged_config::{Config, Source};
use toml::Table;

const PACKAGED: &str = include_str!("../../config.toml");
const MANUAL: &str = include_str!("../../../docs/config.md");

/// Switches on each `#key = value`, and with `examples` also each `#   key = value`, which is how
/// a key with no default is shown.
fn uncommented(examples: bool) -> String {
    let lines = PACKAGED.lines().filter_map(|line| match line.strip_prefix("#   ") {
        Some(example) => examples.then_some(example),
        None => (!line.starts_with("# ")).then(|| line.trim_start_matches('#')),
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// The names in the first column of the manual's tables.
fn documented_keys() -> Vec<&'static str> {
    let cells = MANUAL.lines().filter_map(|line| line.strip_prefix("| `")?.split(" | ").next());
    cells.flat_map(|cell| cell.split(", ")).map(|key| key.trim_matches('`')).collect()
}

#[test]
fn it_shows_every_documented_key() {
    let shown: Table = uncommented(true).parse().unwrap();
    let keys = documented_keys();
    assert!(keys.contains(&"defaults.mode") && keys.contains(&"unit"), "misread: {keys:?}");
    let is_missing = |key: &&str| match key.split_once('.') {
        Some((table, key)) => shown.get(table).and_then(|table| table.get(key)).is_none(),
        None => shown["rule"].as_array().unwrap().iter().all(|rule| rule.get(key).is_none()),
    };
    let missing: Vec<_> = keys.into_iter().filter(is_missing).collect();
    assert!(missing.is_empty(), "packaging/config.toml lacks {missing:?}");
}

#[test]
fn it_shows_every_default_as_the_daemon_spells_it() {
    let mut shown: Table = uncommented(false).parse().unwrap();
    shown.remove("rule");
    let defaults = Config::default().to_table();
    for (name, default) in &defaults {
        assert_eq!(shown.get(name), Some(default), "in [{name}]");
    }
}

#[test]
fn its_examples_are_valid() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, uncommented(true)).unwrap();
    let config = Source::file(file.path()).load().unwrap();
    assert_eq!(config.rules[0].name, "search");
    assert!(config.mechanisms.events().is_some());
}
