//! Logs go to the journal under systemd, and to standard error otherwise.

use std::fmt;

use tracing::{Event, Level, Subscriber};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// Lines that wait for a slow reader. Past that they are dropped, so that the loop never blocks.
const BACKLOG: usize = 4096;

/// Dropping the result writes out the backlog.
pub fn init(level: Level) -> WorkerGuard {
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(BACKLOG).finish(std::io::stderr());
    let journal =
        crate::launch::stderr::is_journal().then(tracing_journald::layer).and_then(Result::ok);
    let stderr = journal.is_none().then(|| {
        tracing_subscriber::fmt::layer()
            .event_format(Plain)
            .fmt_fields(debug_fn(|writer, field, value| match field.name() {
                "message" => write!(writer, "{value:?}"),
                // The `event` field is only for filtering the journal.
                "event" => Ok(()),
                name => write!(writer, " {name}={value:?}"),
            }))
            .with_writer(writer)
            .log_internal_errors(false)
    });
    tracing_subscriber::registry()
        .with(journal.map(|journal| journal.with_field_prefix(Some("HUGEPAGED".into()))))
        .with(stderr)
        // Our own lines only: a client must not be able to fill the log through a library's.
        .with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level))
        .init();
    guard
}

/// The daemon's lines mix with a command's, so each starts with `hugepaged:`.
struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static>
    FormatEvent<S, N> for Plain
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let severity = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        };
        write!(writer, "hugepaged: {severity}")?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
