//! Which rule a process falls under.

use std::path::Path;

use hugepaged_policy::{AddedRss, Mode, ProcessSettings, RuleBudget, Width};
use hugepaged_types::{Bytes, Share};
use serde::{Deserialize, Serialize};

use crate::pattern::{fits, is_literal, occurs_in};
use crate::{Config, Container, PodNames, Qos};

/// Servers that snapshot by `fork` and advise against huge pages, yet opt out only under `always`.
pub(crate) const AVERSE_FAMILIES: [&str; 3] = ["redis", "valkey", "keydb"];
/// As container runtimes print an ID.
const SHORT_ID_DIGITS: usize = 12;

/// What rules can match. Bytes that are not UTF-8 are spelled `\xNN`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Facts {
    pub comm: String,
    pub exe: String,
    /// The arguments, joined by spaces.
    pub cmdline: String,
    pub uid: u32,
    pub user: Option<String>,
    pub cgroup: String,
    pub pod_names: Option<PodNames>,
}

impl Facts {
    /// The system unit: the first part of the cgroup's path below the slices. Deeper parts are
    /// delegated, so anybody could have named them.
    pub fn unit(&self) -> Option<&str> {
        let unit =
            self.cgroup.split('/').find(|part| !part.is_empty() && !part.ends_with(".slice"))?;
        let (_, kind) = unit.rsplit_once('.')?;
        ["service", "scope", "socket", "mount", "swap"].contains(&kind).then_some(unit)
    }

    /// As `NAMESPACE/NAME`, or else its UID.
    pub fn pod(&self) -> Option<String> {
        let name = self.pod_names.as_ref().map(|names| names.pod.clone());
        name.or_else(|| Some(Container::of(&self.cgroup).pod?.0))
    }

    /// Its pod, or else its unit.
    pub fn workload(&self) -> Option<String> {
        self.pod().or_else(|| self.unit().map(Into::into))
    }

    fn is_in_pod(&self, pattern: &str) -> bool {
        let is_named = |PodNames { pod, .. }: &PodNames| {
            let name = pod.split_once('/').filter(|_| !pattern.contains('/'));
            fits(pattern, name.map_or(pod, |(_, name)| name))
        };
        self.pod_names.as_ref().is_some_and(is_named)
            || Container::of(&self.cgroup)
                .pod
                .is_some_and(|(uid, _)| pattern == "*" || pattern == uid)
    }

    fn is_in_container(&self, pattern: &str) -> bool {
        let has_id = |id: &str| {
            pattern == "*" || (pattern.len() >= SHORT_ID_DIGITS && id.starts_with(pattern))
        };
        self.pod_names.as_ref().is_some_and(|names| fits(pattern, &names.container))
            || Container::of(&self.cgroup).id.is_some_and(has_id)
    }
}

pub(crate) fn averse_family(comm: &str) -> Option<&'static str> {
    AVERSE_FAMILIES.into_iter().find(|family| {
        let role = comm.strip_prefix(family).unwrap_or("");
        // The last two are their children during a snapshot or a rewrite.
        role.starts_with("-server") || role.starts_with("-rdb") || role.starts_with("-aof")
    })
}

/// How a process came to the daemon's attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    Service,
    /// Given on the command line, or a copy of such a program.
    Named,
    Descendant,
}

/// All the matchers that a rule has must match.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    pub name: String,
    pub(crate) unit: Option<String>,
    pub(crate) cgroup: Option<String>,
    pub(crate) exe: Option<String>,
    pub(crate) comm: Option<String>,
    pub(crate) cmdline: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) pod: Option<String>,
    pub(crate) container: Option<String>,
    pub(crate) qos: Option<Qos>,
    pub(crate) mode: Option<Mode>,
    pub max_huge: Option<Bytes>,
    pub min_huge: Option<Bytes>,
    pub(crate) weight: Option<u16>,
    pub(crate) min_resident: Option<Share>,
    pub(crate) max_added_rss: Option<AddedRss>,
    pub(crate) width: Option<Width>,
    pub(crate) replicate_page_tables: Option<bool>,
    pub(crate) pool_page_tables: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// An index into the config's rules.
    pub rule: Option<usize>,
    pub settings: ProcessSettings,
}

/// Whether an operator means one of these two by that name.
pub fn is_unit_or_pod(name: &str, unit: Option<&str>, pod: Option<&str>) -> bool {
    [unit, unit.and_then(|unit| unit.strip_suffix(".service")), pod].contains(&Some(name))
}

impl Rule {
    fn matchers(&self) -> impl Iterator<Item = &str> {
        let all = [&self.unit, &self.cgroup, &self.exe, &self.comm, &self.cmdline, &self.user];
        all.into_iter().chain([&self.pod, &self.container]).filter_map(Option::as_deref)
    }

    pub(crate) fn has_matcher(&self) -> bool {
        self.matchers().next().is_some() || self.qos.is_some()
    }

    fn matches(&self, facts: &Facts) -> bool {
        let passes = |matcher: &Option<String>, test: &dyn Fn(&str) -> bool| {
            matcher.as_deref().is_none_or(test)
        };
        passes(&self.comm, &|comm| fits(comm, &facts.comm))
            && passes(&self.unit, &|unit| facts.unit().is_some_and(|own| fits(unit, own)))
            && passes(&self.user, &|user| {
                user.parse() == Ok(facts.uid) || fits(user, facts.user.as_deref().unwrap_or(""))
            })
            && passes(&self.cgroup, &|cgroup| {
                Path::new(&facts.cgroup)
                    .ancestors()
                    .filter_map(Path::to_str)
                    .any(|path| fits(cgroup, path))
            })
            && passes(&self.pod, &|pod| facts.is_in_pod(pod))
            && passes(&self.container, &|container| facts.is_in_container(container))
            && self.qos.is_none_or(|qos| {
                Container::of(&facts.cgroup).pod.is_some_and(|(_, own)| own == qos)
            })
            && passes(&self.exe, &|exe| {
                fits(exe, &facts.exe)
                    || facts.exe.rsplit('/').next().is_some_and(|name| fits(exe, name))
            })
            && passes(&self.cmdline, &|words| occurs_in(words, &facts.cmdline))
    }

    /// Whether a rule that matches was written with this very program in mind.
    fn names(&self, facts: &Facts, family: &str) -> bool {
        self.always_names(family)
            || (facts.cgroup != "/" && self.cgroup.as_ref() == Some(&facts.cgroup))
    }

    /// Whether it names every member of the family that it matches.
    pub(crate) fn always_names(&self, family: &str) -> bool {
        let specific = [&self.unit, &self.exe, &self.comm, &self.cmdline, &self.pod];
        specific.into_iter().flatten().any(|pattern| is_literal(pattern)) || self.mentions(family)
    }

    pub(crate) fn mentions(&self, family: &str) -> bool {
        self.matchers().any(|pattern| pattern.contains(family))
    }
}

impl Config {
    /// The first rule that matches decides.
    pub fn judge(&self, facts: &Facts, scope: Scope) -> Verdict {
        let mut matching = self.rules.iter().enumerate().filter(|(_, rule)| rule.matches(facts));
        let first = matching.next();
        let verdict = self.verdict(first, scope);
        let is_at_risk = verdict.settings.mode == Mode::Manage && scope != Scope::Named;
        let Some(family) = averse_family(&facts.comm).filter(|_| is_at_risk) else {
            return verdict;
        };
        match first.into_iter().chain(matching).find(|(_, rule)| rule.names(facts, family)) {
            Some(naming) => self.verdict(Some(naming), scope),
            None => Verdict {
                settings: ProcessSettings { left_alone: true, ..verdict.settings },
                ..verdict
            },
        }
    }

    fn verdict(&self, rule: Option<(usize, &Rule)>, scope: Scope) -> Verdict {
        let mut settings = self.defaults.clone();
        if scope != Scope::Service {
            settings.mode = Mode::Manage;
        }
        if let Some((index, rule)) = rule {
            settings.mode = rule.mode.unwrap_or(Mode::Manage);
            settings.budget = rule.max_huge.or(rule.min_huge).map(|_| RuleBudget {
                rule: index,
                min_huge: rule.min_huge.unwrap_or_default(),
                max_huge: rule.max_huge.unwrap_or(Bytes::UNLIMITED),
            });
            settings.width = rule.width;
            settings.replicates_tables =
                rule.replicate_page_tables.unwrap_or(settings.replicates_tables);
            settings.pools_tables = rule.pool_page_tables.unwrap_or(settings.pools_tables);
            settings.weight = rule.weight.unwrap_or(settings.weight);
            settings.min_resident = rule.min_resident.unwrap_or(settings.min_resident);
            settings.max_added_rss = rule.max_added_rss.unwrap_or(settings.max_added_rss);
        }
        Verdict { rule: rule.map(|(index, _)| index), settings }
    }
}
