//! The only way to a promotion or a split: guards, budgets and rates, and the settling of outcomes.

mod budgets;
mod collapse;
mod gigantic;
mod guards;
mod outcomes;
mod prefault;
mod requester;
mod split;

pub(crate) use budgets::Budgets;
pub(crate) use collapse::{ROUND_LIMIT, admit_collapse, may_remap};
pub(crate) use gigantic::{admit_pud_collapse, may_continue_pud, pud_blocked_reason};
pub(crate) use guards::SamplingDepth;
pub(crate) use outcomes::{cancel, freed_by, settle};
pub(crate) use prefault::{
    admit_prefault, lead_allowance, may_lead_by_faults, may_prefault, room_for_lead,
};
pub(crate) use requester::Requester;
pub(crate) use split::{admit_partial_split, admit_pud_split, admit_split, split_blocked_reason};
