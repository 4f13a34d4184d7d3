//! Every target, which knows itself by its name.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ringlet_fuzz::run(env!("CARGO_BIN_NAME"), bytes));
