//! `log`.

use std::time::{Duration, SystemTime};

use hugepaged_api::{Action, Log};
use hugepaged_types::VirtAddr;

use super::format::{or_dash, size, table};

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

pub fn log(log: &Log) -> String {
    let rows = log.actions.iter().map(|action| {
        [
            utc(action.time),
            or_dash(action.pid.as_ref()),
            or_dash(action.comm.as_ref()),
            or_dash(action.pod.as_ref().or(action.unit.as_ref())),
            action.action.clone(),
            or_dash(action.start.map(VirtAddr).as_ref()),
            size(action.bytes),
            action.reason.clone(),
            outcome(action),
        ]
    });
    let older = log
        .forgotten_before
        .map(|time| format!("Actions before {} are no longer kept.\n", utc(time)));
    older.unwrap_or_default()
        + &table(
            ["TIME", ">PID", "NAME", "UNIT?", "ACTION", "ADDRESS", ">SIZE", "REASON", "OUTCOME"],
            rows,
        )
}
