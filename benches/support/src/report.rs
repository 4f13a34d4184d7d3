//! Turns figures into tables, and saves them.

use std::fmt::Display;
use std::fs;

use ringlet_benches::{Goal, Ratio, report_directory};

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

/// The ratio of Ringlet's figure, which comes first, to the best of the others. `None` if Ringlet or
/// all of its peers were left out.
pub fn against_best(work: &str, figures: &[(impl Display, f64)], goal: Goal) -> Option<Ratio> {
    let ((name, ours), peers) = figures.split_first()?;
    let sign = if matches!(goal, Goal::AtMost(_)) { -1.0 } else { 1.0 };
    let (peer, best) =
        peers.iter().max_by(|one, other| (sign * one.1).total_cmp(&(sign * other.1)))?;
    let ratio = Ratio {
        work: work.into(),
        peer: peer.to_string(),
        value: ours / best,
        interval: None,
        goal,
    };
    (name.to_string() == "Ringlet").then_some(ratio)
}

/// Saves ratios for the last table of `cargo bench`.
pub fn save_ratios(name: &str, kind: &str, ratios: &[Ratio]) {
    ringlet_benches::save(&report_directory(build_paths::tmp_dir()), name, kind, ratios);
}

/// Writes a file in `target/benchmarks`.
pub fn save(name: &str, contents: &str) {
    let directory = report_directory(build_paths::tmp_dir());
    fs::write(directory.join(name), contents).unwrap();
    println!("Wrote {}", directory.join(name).display());
}
