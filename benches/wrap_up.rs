//! Prints the ratios of the benchmarks that have run since the last wrap-up. Cargo runs benchmarks in
//! the order of their packages' and their own names, which makes this the last.

use std::fs;

use ringlet_benches::{report_directory, take_table};

fn main() {
    let directory = report_directory(env!("CARGO_TARGET_TMPDIR").as_ref());
    let table = take_table(&directory);
    let path = directory.join("ratios.md");
    fs::write(&path, &table).unwrap();
    println!(
        "\nRinglet's figures as multiples of its peers', also in {}:\n\n{table}",
        path.display()
    );
}
