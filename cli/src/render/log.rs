//! `log`.

use std::time::{Duration, SystemTime};

use hugepaged_api::{Action, Log};
use hugepaged_types::VirtAddr;

use super::format::{Column, or_dash, size, table};

pub fn utc(unix_seconds: f64) -> String {
    const YEAR_9999: f64 = 253_370_764_800.0;
    let since_epoch = Duration::try_from_secs_f64(unix_seconds.min(YEAR_9999)).unwrap_or_default();
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + since_epoch).to_string()
}

fn outcome(action: &Action) -> String {
    match action.rss_change_bytes {
        0 => action.outcome.clone(),
        change => {
            let sign = if change < 0 { '-' } else { '+' };
            format!("{}, RSS {sign}{}", action.outcome, size(change.unsigned_abs()))
        }
    }
}

const COLUMNS: &[Column<'_, Action>] = &[
    ("TIME", &|it| utc(it.time)),
    (">PID", &|it| or_dash(it.pid)),
    ("NAME", &|it| or_dash(it.comm.as_ref())),
    ("UNIT?", &|it| or_dash(it.pod.as_ref().or(it.unit.as_ref()))),
    ("ACTION", &|it| it.action.clone()),
    ("ADDRESS", &|it| or_dash(it.start.map(VirtAddr))),
    (">SIZE", &|it| size(it.bytes)),
    ("REASON", &|it| it.reason.clone()),
    ("OUTCOME", &outcome),
];

pub fn log(log: &Log) -> String {
    let note = |time| format!("Actions before {} are no longer kept.\n", utc(time));
    log.forgotten_before.map(note).unwrap_or_default() + &table(&log.actions, COLUMNS)
}
