//! The text formats of procfs, sysfs and cgroupfs.

use std::fs;
use std::path::Path;

use hugepaged_types::Share;

use crate::{Error, Result};

/// Replaces invalid UTF-8, which process and file names in these files may contain.
pub(crate) fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let bytes = fs::read(path).map_err(Error::file(path))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The number after `key` in a file of `key value` lines.
pub(crate) fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()? == key { words.next()?.parse().ok() } else { None }
    })
}

/// The first value of `key` in a file of `key: value` lines, or an empty string.
pub(crate) fn text_field<'a>(text: &'a str, key: &str) -> &'a str {
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(name, _)| name.trim() == key).map_or("", |(_, value)| value.trim())
}

/// The numbers in a cpulist or nodelist, such as `0-3,8`.
pub(crate) fn numbers_in(list: &str) -> impl Iterator<Item = u16> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse::<u16>().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten()
}

/// `some avg10` of a PSI file.
pub(crate) fn psi_some_avg10(path: &Path) -> Option<Share> {
    let text = read_text(path).ok()?;
    let percent: f64 = text.strip_prefix("some avg10=")?.split(' ').next()?.parse().ok()?;
    Some(Share::from_fraction(percent / 100.0))
}

/// A root folder that holds these files.
#[cfg(test)]
pub(crate) fn fixture(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}
