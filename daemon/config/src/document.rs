//! Applies TOML documents to a config, one over the other, keeping track of lines.

use std::ops::Range;
use std::path::Path;

use hugepaged_policy::Mode;
use hugepaged_types::Bytes;
use toml::de::{DeString, DeTable, DeValue};
use toml::{Spanned, Value};

use crate::keys::{Key, RULE, TABLES};
use crate::values::nearest;
use crate::{Config, Error, FORMAT_VERSION, Rule};

const MAX_RULES: usize = 1000;

struct Document<'a> {
    file: &'a Path,
    text: &'a str,
}

impl Document<'_> {
    fn line_of(&self, at: &Range<usize>) -> usize {
        let before = &self.text.as_bytes()[..at.start.min(self.text.trim_end().len())];
        memchr::memchr_iter(b'\n', before).count() + 1
    }

    fn refuse(&self, at: &Range<usize>, cause: impl Into<String>) -> Error {
        Error { file: self.file.into(), line: Some(self.line_of(at)), cause: cause.into() }
    }

    /// A short piece of the file that is safe to print.
    fn quote(text: &str) -> String {
        let printable = text.trim().chars().map(|c| if c.is_control() { ' ' } else { c });
        let short: String = printable.take(80).collect();
        format!("`{short}`")
    }

    fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let mut refusal = self.refuse(&error.span().unwrap_or_default(), error.message().trim());
        let line = refusal.line.and_then(|number| self.text.lines().nth(number - 1)).unwrap_or("");
        let value = line.split_once('=').map_or("", |(_, value)| value.trim());
        refusal.cause += &format!(", in {}", Self::quote(line));
        if line.contains(['“', '”', '‘', '’', '„']) {
            refusal.cause += "; use straight quotes";
        } else if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
            refusal.cause += "; it holds a non-breaking or other special space";
        } else if value.starts_with(|c: char| c.is_ascii_digit())
            && !error.message().contains("duplicate")
        {
            refusal.cause += "; a value with a unit goes in quotes";
        }
        refusal
    }

    fn unknown(&self, name: &Spanned<DeString<'_>>, place: &str, known: Vec<&str>) -> Error {
        let word: &str = name.get_ref();
        let mut homes: Vec<String> = Vec::new();
        for (table, keys) in TABLES {
            homes.extend(keys.iter().any(|key| key.name == word).then(|| format!("[{table}]")));
        }
        homes.extend(RULE.iter().any(|key| key.name == word).then(|| "[[rule]]".into()));
        let hint = if homes.is_empty() {
            format!("did you mean `{}`?", nearest(word, known).unwrap_or_default())
        } else {
            format!("it belongs under {}", homes.join(" or "))
        };
        self.refuse(&name.span(), format!("unknown key {} {place}; {hint}", Self::quote(word)))
    }

    fn apply<T>(
        &self,
        place: &str,
        keys: &[Key<T>],
        table: &DeTable<'_>,
        owner: &mut T,
    ) -> Result<(), Error> {
        for (name, value) in in_file_order(table) {
            let Some(key) = keys.iter().find(|key| key.name == name.get_ref()) else {
                return Err(self.unknown(
                    name,
                    &format!("in {place}"),
                    keys.iter().map(|key| key.name).collect(),
                ));
            };
            (key.read)(owner, &plain(value.get_ref())).map_err(|expected| {
                let found = Self::quote(self.text.get(value.span()).unwrap_or(""));
                self.refuse(&value.span(), format!("{} cannot be {found}: {expected}", key.name))
            })?;
        }
        Ok(())
    }
}

type Entry<'t, 'i> = (&'t Spanned<DeString<'i>>, &'t Spanned<DeValue<'i>>);

fn in_file_order<'t, 'i>(table: &'t DeTable<'i>) -> Vec<Entry<'t, 'i>> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(name, _)| name.span().start);
    entries
}

/// A value of a type that no key takes becomes an empty table, which no key takes either.
fn plain(value: &DeValue<'_>) -> Value {
    let value = match value {
        DeValue::String(text) => Some(text.as_ref().into()),
        DeValue::Boolean(flag) => Some((*flag).into()),
        DeValue::Integer(number) => {
            i64::from_str_radix(number.as_str(), number.radix()).ok().map(Value::from)
        }
        DeValue::Array(items) => {
            Some(items.iter().map(|item| plain(item.get_ref())).collect::<Vec<_>>().into())
        }
        _ => None,
    };
    value.unwrap_or(Value::Table(toml::Table::new()))
}

#[derive(Default)]
pub(crate) struct Builder {
    config: Config,
    /// Where a watermark was last set. A later file may still put the two in order.
    watermark_place: Option<Error>,
    /// `FILE:LINE` of each rule.
    pub rule_places: Vec<String>,
}

impl Config {
    /// Reads one document. Errors give `name` as its file.
    pub fn parse(name: &str, text: &str) -> Result<Self, Error> {
        let mut builder = Builder::default();
        builder.add(name.as_ref(), text)?;
        builder.finish()
    }
}

impl Builder {
    pub fn add(&mut self, file: &Path, text: &str) -> Result<(), Error> {
        let document = Document { file, text };
        let root = DeTable::parse(text).map_err(|error| document.syntax_error(&error))?;
        for (name, value) in in_file_order(root.get_ref()) {
            let keys =
                TABLES.iter().find(|(table, _)| *table == name.get_ref()).map(|(_, keys)| *keys);
            match (name.get_ref().as_ref(), value.get_ref(), keys) {
                ("version", version, _) if plain(version) == FORMAT_VERSION.into() => {}
                ("version", version, _) => {
                    let hint = if version.is_str() { ", without quotes" } else { "" };
                    let cause =
                        format!("this release reads only `version = {FORMAT_VERSION}`{hint}");
                    return Err(document.refuse(&name.span(), cause));
                }
                ("rule", DeValue::Array(rules), _) => {
                    rules.iter().try_for_each(|rule| self.add_rule(&document, rule))?;
                }
                ("rule", ..) => {
                    return Err(document
                        .refuse(&name.span(), "a rule starts with [[rule]], in double brackets"));
                }
                (table, DeValue::Table(entries), Some(keys)) => {
                    document.apply(&format!("[{table}]"), keys, entries, &mut self.config)?;
                    let mut entries = in_file_order(entries).into_iter();
                    if let Some((name, _)) =
                        entries.rfind(|(name, _)| name.get_ref().ends_with("_watermark"))
                    {
                        self.watermark_place = Some(document.refuse(&name.span(), ""));
                    }
                }
                (table, _, Some(_)) => {
                    return Err(document.refuse(
                        &name.span(),
                        format!("`{table}` is a table, which starts with [{table}]"),
                    ));
                }
                (.., None) => {
                    let known = TABLES.iter().map(|(table, _)| *table).chain(["rule", "version"]);
                    return Err(document.unknown(name, "at the top level", known.collect()));
                }
            }
        }
        Ok(())
    }

    fn add_rule(
        &mut self,
        document: &Document<'_>,
        value: &Spanned<DeValue<'_>>,
    ) -> Result<(), Error> {
        let refuse = |cause: String| Err(document.refuse(&value.span(), cause));
        let rules = &mut self.config.rules;
        let DeValue::Table(table) = value.get_ref() else {
            return refuse("a rule is a table, which starts with [[rule]]".into());
        };
        if rules.len() == MAX_RULES {
            return refuse(format!("there are more rules than the limit of {MAX_RULES}"));
        }
        let mut rule = Rule { name: format!("rule-{}", rules.len() + 1), ..Rule::default() };
        document.apply("[[rule]]", RULE, table, &mut rule)?;
        // A file cut off after a rule's name must not put the whole host under management.
        if rule.mode.is_none() && !rule.has_matcher() {
            return refuse("this rule matches every process, so it must state its `mode`".into());
        }
        if rule.min_huge > Some(rule.max_huge.unwrap_or(Bytes::UNLIMITED)) {
            return refuse("this rule's min_huge is above its max_huge".into());
        }
        if rules.iter().any(|earlier| earlier.name == rule.name) {
            return refuse(format!("an earlier rule is named {} too", Document::quote(&rule.name)));
        }
        rule.mode.get_or_insert(Mode::Manage);
        rules.push(rule);
        let line = document.line_of(&value.span());
        self.rule_places.push(format!("{}:{line}", document.file.display()));
        Ok(())
    }

    pub fn finish(self) -> Result<Config, Error> {
        let bloat = &self.config.settings.bloat;
        match self.watermark_place {
            Some(place) if bloat.low_watermark >= bloat.high_watermark => Err(Error {
                cause: format!(
                    "low_watermark ({}) must be below high_watermark ({})",
                    bloat.low_watermark, bloat.high_watermark
                ),
                ..place
            }),
            _ => Ok(self.config),
        }
    }
}
