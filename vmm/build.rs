//! Builds the guest's init as a static program, for the library to embed.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() {
    for input in ["agent", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let variable = |name| env::var(name).expect("cargo sets this");
    let output = PathBuf::from(variable("OUT_DIR"));
    let target = variable("TARGET");
    // A target directory of its own, since the outer cargo has locked the usual one.
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--manifest-path=agent/Cargo.toml", "--features=init"])
        .args(["--profile=agent", "--target", &target, "--target-dir"])
        .arg(&output)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo runs");
    assert!(status.success(), "the agent needs a static C library (libc6-dev, or glibc-static)");
    fs::copy(output.join(target).join("agent/ringlet-agent"), output.join("init")).unwrap();
}
