//! The source of every fuzz target's program. The program's name selects the target.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ringlet_fuzz::run(env!("CARGO_BIN_NAME"), bytes));
