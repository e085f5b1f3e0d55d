//! Prints a reply as text or as JSON.

use std::io::{self, Write};

use serde::Serialize;

pub struct Output {
    pub json: bool,
}

impl Output {
    pub fn print<T: Serialize>(
        &self,
        reply: &T,
        render: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        let text =
            if self.json { serde_json::to_string_pretty(reply)? + "\n" } else { render(reply) };
        match io::stdout().write_all(text.as_bytes()) {
            // The reader has left, as `head` does.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => Ok(result?),
        }
    }
}
