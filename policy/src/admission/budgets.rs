//! The budgets: the huge memory of managed processes, whoever made it, against `max_huge` and
//! `min_huge`. They are tallied afresh for each use, so they cannot drift.

use std::collections::BTreeMap;

use crate::prelude::*;

#[derive(Clone, Copy, Debug, Default)]
struct Account {
    held: Bytes,
    /// What is held or queued. Promotions do not change it.
    wanted: Bytes,
}

#[derive(Debug, Default)]
pub(crate) struct Budgets {
    max_huge: Bytes,
    total: Account,
    by_rule: BTreeMap<usize, Account>,
    counts_a_page_twice: bool,
}

impl Budgets {
    pub fn tally(processes: &Processes, host: &HostState) -> Self {
        let mut budgets = Self { max_huge: host.settings.promotion.max_huge, ..Self::default() };
        for process in processes.values().filter(|process| process.is_managed()) {
            let held = process.regions.totals.committed;
            let queued = if host.exclusion(process).is_none() {
                process.regions.totals.demand
            } else {
                Bytes::ZERO
            };
            budgets.counts_a_page_twice |=
                !process.id.is_object() && process.regions.totals.shared_huge > Bytes::ZERO;
            budgets.each_account(process, |account| {
                account.held += held;
                account.wanted += held + queued;
            });
        }
        budgets
    }

    fn each_account(&mut self, process: &ProcessState, change: impl Fn(&mut Account)) {
        change(&mut self.total);
        if let Some(budget) = process.settings.budget {
            change(self.by_rule.entry(budget.rule).or_default());
        }
    }

    pub fn charge(&mut self, process: &ProcessState, huge: Bytes) {
        self.each_account(process, |account| account.held += huge);
    }

    /// The process's budgets, its rule's first: each account, its limit, and the state that names it.
    fn limits(&self, process: &ProcessState) -> impl Iterator<Item = (Account, Bytes, State)> {
        let rule = process
            .settings
            .budget
            .map(|budget| (self.of_rule(budget.rule), budget.max_huge, State::RuleBudget));
        rule.into_iter().chain([(self.total, self.max_huge, State::Budget)])
    }

    fn of_rule(&self, rule: usize) -> Account {
        self.by_rule.get(&rule).copied().unwrap_or_default()
    }

    /// The budget that has no room for one more region of this process, if any.
    pub fn spent_budget(&self, process: &ProcessState) -> Option<State> {
        self.limits(process)
            .find(|(account, max, _)| account.held + Bytes::REGION > *max)
            .map(|(.., reason)| reason)
    }

    /// What is left of the process's tightest budget once all queued regions are served.
    pub fn spare(&self, process: &ProcessState) -> Bytes {
        let spare =
            self.limits(process).map(|(account, max, _)| max.saturating_sub(account.wanted));
        spare.min().unwrap_or_default()
    }

    pub fn is_scarce(&self, process: &ProcessState) -> bool {
        self.limits(process).any(|(account, max, _)| account.wanted > max)
    }

    /// Whether a budget may be overdrawn only on paper, since a fork shows pages in two processes.
    pub fn may_be_overcounted(&self, process: &ProcessState) -> bool {
        self.counts_a_page_twice && self.limits(process).any(|(account, max, _)| account.held > max)
    }

    /// What the process's rule lacks of its guaranteed minimum, in whole regions.
    pub fn below_guarantee(&self, process: &ProcessState) -> Bytes {
        let lack = process
            .settings
            .budget
            .map(|budget| budget.min_huge.saturating_sub(self.of_rule(budget.rule).held));
        Bytes::regions(lack.unwrap_or_default().whole_regions())
    }

    /// What the process can give to another rule and still keep that minimum.
    pub fn above_guarantee(&self, process: &ProcessState) -> Bytes {
        process.settings.budget.map_or(Bytes::UNLIMITED, |budget| {
            self.of_rule(budget.rule).held.saturating_sub(budget.min_huge)
        })
    }
}
