//! Tables for the terminal, and cells for a spreadsheet.

use std::fmt::Display;

use unicode_width::UnicodeWidthStr;

use crate::output::sink::escape_control;

/// A table whose columns are as wide as their widest cells. `kaon ps` may have 100,000 rows, for which a general
/// library takes seconds.
pub fn text(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let header = Vec::from_iter(header.iter().map(|name| name.to_string()));
    let rows = Vec::from_iter([header].into_iter().chain(rows));
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in &rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.width().max(*width);
        }
    }
    let mut text = String::new();
    for row in &rows {
        let start = text.len();
        for (width, cell) in widths.iter().zip(row) {
            text += cell;
            text.extend(std::iter::repeat_n(' ', width + 2 - cell.width()));
        }
        text.truncate(start + text[start..].trim_end().len());
        text.push('\n');
    }
    text
}

/// A line of name and value for each field that has a value.
pub fn fields<const N: usize>(fields: [(&str, Option<String>); N]) -> String {
    fields
        .into_iter()
        .filter_map(|(name, value)| Some(format!("{name:<10} {}\n", escape_control(&value?))))
        .collect()
}

/// A table that is printed row by row. It may have millions of rows, so its columns have fixed widths.
pub struct StreamingTable<'a> {
    columns: &'a [(&'static str, usize)],
    has_header: bool,
}

impl<'a> StreamingTable<'a> {
    pub fn new(columns: &'a [(&'static str, usize)]) -> Self {
        Self { columns, has_header: false }
    }

    /// Formats a row. The first row is preceded by the header.
    pub fn line(&mut self, cells: &[&dyn Display]) -> String {
        let mut text = String::new();
        if !self.has_header {
            self.has_header = true;
            text = self.pad(&Vec::from_iter(self.columns.iter().map(|(name, _)| name as &dyn Display)));
        }
        text + &self.pad(cells)
    }

    fn pad(&self, cells: &[&dyn Display]) -> String {
        let padded = cells.iter().zip(self.columns).map(|(cell, &(_, width))| format!("{cell:<width$}  "));
        format!("{}\n", String::from_iter(padded).trim_end())
    }
}

/// Puts an apostrophe before text that a spreadsheet would run as a formula.
pub fn escape_formula(text: &str) -> String {
    let is_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    let is_number = text.trim_end().parse::<f64>().is_ok_and(f64::is_finite);
    if is_formula && !is_number { format!("'{text}") } else { text.into() }
}

#[cfg(test)]
mod tests {
    #[test]
    fn columns_line_up_on_a_terminal() {
        let rows = [["日本語", "1"], ["é", ""]].map(|row| row.map(String::from).to_vec());
        assert_eq!(super::text(&["NAME", "N"], rows.into_iter()), "NAME    N\n日本語  1\né\n");
    }
}
