//! Patterns with `*` and `?`.

use memchr::memmem;
use wildmatch::WildMatch;

const WILDCARDS: [char; 2] = ['*', '?'];

pub(crate) fn is_literal(pattern: &str) -> bool {
    !pattern.contains(WILDCARDS)
}

/// Whether the pattern matches all of the text.
pub(crate) fn fits(pattern: &str, text: &str) -> bool {
    if is_literal(pattern) { pattern == text } else { WildMatch::new(pattern).matches(text) }
}

/// Whether the pattern matches some part of the text, which may be long.
pub(crate) fn occurs_in(pattern: &str, text: &str) -> bool {
    // `WildMatch` backtracks by the character, so a substring search decides wherever it can.
    let mut rest = text.as_bytes();
    for literal in pattern.split(WILDCARDS) {
        let Some(start) = memmem::find(rest, literal.as_bytes()) else { return false };
        rest = &rest[start + literal.len()..];
    }
    !pattern.contains('?') || WildMatch::new(&format!("*{pattern}*")).matches(text)
}
