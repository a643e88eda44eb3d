//! Tables for a person.

use std::fmt::Display;

use comfy_table::{Table, presets};

use crate::output::sink::plain;

/// One whose rows are all known.
pub fn text(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

/// A line for each of one thing's fields that has a value.
pub fn fields<const N: usize>(fields: [(&str, Option<String>); N]) -> String {
    fields.into_iter().filter_map(|(name, value)| Some(format!("{name:<10} {}\n", plain(&value?)))).collect()
}

/// One that may have millions of rows, and so has columns of fixed widths.
pub struct Rows<'a> {
    columns: &'a [(&'static str, usize)],
    has_begun: bool,
}

impl<'a> Rows<'a> {
    pub fn new(columns: &'a [(&'static str, usize)]) -> Self {
        Self { columns, has_begun: false }
    }

    /// The first comes with the header.
    pub fn line(&mut self, cells: &[&dyn Display]) -> String {
        let names: Vec<&dyn Display> = self.columns.iter().map(|(name, _)| name as &dyn Display).collect();
        let header = (!std::mem::replace(&mut self.has_begun, true)).then_some(&names[..]);
        let line = |cells: &[&dyn Display]| {
            let padded: String = cells
                .iter()
                .zip(self.columns)
                .map(|(cell, &(_, width))| format!("{cell:<width$}  "))
                .collect();
            format!("{}\n", padded.trim_end())
        };
        header.into_iter().chain([cells]).map(line).collect()
    }
}

/// An apostrophe keeps a spreadsheet from taking text for a formula.
pub fn inert(text: &str) -> String {
    let is_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    let is_number = text.trim_end().parse::<f64>().is_ok_and(f64::is_finite);
    if is_formula && !is_number { format!("'{text}") } else { text.into() }
}
