//! Sizes and tables as text.

use comfy_table::{CellAlignment, Table, presets};
use hugepaged_types::Bytes;

pub fn size(bytes: u64) -> String {
    Bytes(bytes).to_string()
}

pub fn limit(bytes: Option<u64>) -> String {
    bytes.map_or(Bytes::UNLIMITED, Bytes).to_string()
}

pub fn or_dash(value: Option<&impl ToString>) -> String {
    value.map_or_else(|| "-".into(), ToString::to_string)
}

/// A heading that starts with `>` is for numbers, and is aligned to the right. A column whose
/// heading ends with `?` is left out if it holds only dashes.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let is_shown = |&column: &usize| {
        !headings[column].ends_with('?') || rows.iter().any(|row| row[column] != "-")
    };
    let columns: Vec<usize> = (0..N).filter(is_shown).collect();
    let headings = || columns.iter().map(|&column| headings[column]);
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(headings().map(|heading| heading.trim_matches(['>', '?'])))
        .add_rows(rows.iter().map(|row| columns.iter().map(|&column| &row[column])));
    for (column, heading) in table.column_iter_mut().zip(headings()) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt() + "\n"
}
