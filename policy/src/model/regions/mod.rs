//! The history of each region of one process.

mod access_map;
mod criteria;
mod links;
mod record;
mod table;
mod totals;

pub(crate) use criteria::{Allowance, Criteria};
pub(crate) use links::{Slot, TOP_BUCKET, bucket_of};
pub(crate) use record::{Hotness, PAID_OFF, RegionRecord, Stage};
pub(crate) use table::RegionTable;
