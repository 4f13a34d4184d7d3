//! Turns figures into tables, and saves them.

use std::fmt::Display;
use std::fs;
use std::path::Path;

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// In Markdown. The rows' names come before the first column.
pub fn table<C: IntoIterator<Item = String>>(
    columns: &[&str],
    rows: impl IntoIterator<Item = (impl Display, C)>,
) -> String {
    let head = format!("| | {} |\n|{}\n", columns.join(" | "), " --- |".repeat(1 + columns.len()));
    rows.into_iter().fold(head, |text, (name, cells)| {
        format!("{text}| {name} | {} |\n", Vec::from_iter(cells).join(" | "))
    })
}

pub fn cells(figures: &[f64]) -> Vec<String> {
    figures.iter().map(|it| format!("{it:.1}")).collect()
}

/// The line for a contender whose `program` is missing.
pub fn left_out(name: impl Display, program: &str) -> String {
    format!("- Left out {name}: `{program}` is not on PATH\n")
}

pub fn save(name: &str, contents: &str) {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("benchmarks");
    fs::create_dir_all(&directory)
        .and_then(|()| fs::write(directory.join(name), contents))
        .unwrap();
    println!("Wrote {}", directory.join(name).display());
}
