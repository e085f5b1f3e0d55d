//! `config check`: loads a config as the daemon would, and warns of what has no effect.

use std::path::{Path, PathBuf};

use crate::files::{DROP_IN_FOLDER, DropIns, MAIN_FILE, is_drop_in_name};
use crate::input::Pipes;
use crate::{Config, Error, Source};

#[derive(Debug)]
pub struct Checked {
    pub config: Config,
    /// The drop-ins that were read, in order.
    pub drop_ins: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

/// The config that `file` is a drop-in of, if it is one.
fn owner_of(file: &Path) -> Option<Source> {
    let folder = std::path::absolute(file).ok()?.parent()?.to_owned();
    let is_drop_in = folder.ends_with(DROP_IN_FOLDER)
        && is_drop_in_name(file.file_name()?)
        && file.symlink_metadata().is_ok();
    is_drop_in.then(|| Source { file: folder.with_file_name(MAIN_FILE), may_be_missing: true })
}

/// `drop_in_folder` takes the place of the one that goes with `file`.
pub fn check(file: &Path, drop_in_folder: Option<&Path>) -> Result<Checked, Error> {
    let source = match owner_of(file) {
        Some(owner) if drop_in_folder.is_none() => owner,
        _ => Source::file(file),
    };
    let drop_ins = drop_in_folder.map_or_else(|| source.drop_ins(), DropIns::list)?;
    let builder = source.build(&drop_ins, Pipes::Allowed)?;
    let places = builder.rule_places.clone();
    let config = builder.finish()?;

    let mut warnings = Vec::new();
    let beside = source.file.with_file_name(DROP_IN_FOLDER);
    if drop_in_folder.is_none()
        && !source.file.ends_with(MAIN_FILE)
        && DropIns::list(&beside).is_ok_and(|unread| !unread.files.is_empty())
    {
        warnings.push(format!(
            "{}: not read, as drop-ins go only with a file named {MAIN_FILE}; --drop-ins adds them",
            beside.display()
        ));
    }
    for path in &drop_ins.misnamed {
        warnings.push(format!("{}: not read, as its name does not end in .toml", path.display()));
    }
    for shadowed in config.shadowed_rules() {
        let [(place, rule), (earlier_place, earlier)] =
            [shadowed.rule, shadowed.by].map(|index| (&places[index], &config.rules[index].name));
        let but = if shadowed.may_decide_for_redis { ", except to Redis and its kin" } else { "" };
        warnings.push(format!(
            "{place}: rule `{rule}` never applies{but}: it is shadowed by rule `{earlier}` \
             ({earlier_place}), which matches the same processes first"
        ));
    }
    for key in config.keys_without_effect() {
        warnings.push(format!("this config key has no effect: {key}"));
    }
    Ok(Checked { config, drop_ins: drop_ins.files, warnings })
}
