//! Turns figures into tables, and saves them.

use std::fmt::Display;
use std::fs;

use crate::build_paths;

/// The median, or the upper of the two middle values. `None` if there are no values.
pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// Formats a Markdown table. The rows' names go in an extra first column.
pub fn table<C: IntoIterator<Item = String>>(
    columns: &[&str],
    rows: impl IntoIterator<Item = (impl Display, C)>,
) -> String {
    let mut text =
        format!("| | {} |\n|{}\n", columns.join(" | "), " --- |".repeat(1 + columns.len()));
    for (name, cells) in rows {
        text += &format!("| {name} | {} |\n", Vec::from_iter(cells).join(" | "));
    }
    text
}

/// Formats figures with one decimal.
pub fn cells(figures: &[f64]) -> Vec<String> {
    figures.iter().map(|figure| format!("{figure:.1}")).collect()
}

/// The report's line for a contender that was left out because its `program` is missing.
pub fn left_out(name: impl Display, program: &str) -> String {
    format!("- Left out {name}: `{program}` is not on PATH\n")
}

/// Writes a file in `target/benchmarks`.
pub fn save(name: &str, contents: &str) {
    let directory = build_paths::tmp_dir().with_file_name("benchmarks");
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join(name), contents).unwrap();
    println!("Wrote {}", directory.join(name).display());
}
