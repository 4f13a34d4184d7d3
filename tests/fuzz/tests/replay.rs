//! Runs each fuzz target on its regression cases, and on some seeded random bytes.

use std::path::Path;
use std::{fs, panic, process};

#[test]
fn no_target_finds_a_fault() {
    // A panic on a device's thread would not fail the test by itself.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        report(info);
        process::abort();
    }));
    let cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("cases");
    for directory in cases.read_dir().unwrap().map(Result::unwrap) {
        for case in directory.path().read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            eprintln!("{}", case.display());
            ringlet_fuzz::run(directory.file_name().to_str().unwrap(), &fs::read(case).unwrap());
        }
    }
    let mut state = 1u64;
    let mut next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 56) as u8
    };
    for (target, _) in ringlet_fuzz::TARGETS {
        eprintln!("{target}");
        for len in (0..1000).step_by(10) {
            ringlet_fuzz::run(target, &(0..len).map(|_| next()).collect::<Vec<_>>());
        }
    }
}

#[test]
fn cargo_fuzz_has_every_target() {
    for (target, _) in ringlet_fuzz::TARGETS {
        let entry = format!("name = \"{target}\"");
        assert!(include_str!("../targets/Cargo.toml").contains(&entry), "{target}");
    }
}
