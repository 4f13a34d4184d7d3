//! Builds the guest's init for the library to embed, and orders the functions of `ringlet`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const HOT_FUNCTIONS: &str = "hot-functions.txt";

fn variable(name: &str) -> String {
    env::var(name).expect("cargo sets this")
}

/// Writes `agent.cpio`, an initramfs with the agent as a static program.
fn build_agent(output: &Path) {
    let target = variable("TARGET");
    // A target directory of its own, since the outer cargo has locked the usual one.
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--manifest-path=agent/Cargo.toml", "--features=init"])
        .args(["--profile=agent", "--target", &target, "--target-dir"])
        .arg(output)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo runs");
    assert!(status.success(), "the agent needs a static C library (libc6-dev, or glibc-static)");
    let agent = fs::read(output.join(target).join("agent/ringlet-agent")).unwrap();
    let mut entry =
        cpio::NewcBuilder::new("init").mode(0o100755).write(Vec::new(), agent.len() as u32);
    entry.write_all(&agent).unwrap();
    let archive = cpio::newc::trailer(entry.finish().unwrap()).unwrap();
    fs::write(output.join("agent.cpio"), archive).unwrap();
}

/// Has the linker put the functions that a start runs side by side. Linux maps 64 KiB around each
/// page fault, so scattered functions would have a start map nearly the whole program.
fn order_functions(output: &Path) {
    // mold and gold can't read the script.
    let has_own_linker = env::var("RUSTC_LINKER").is_ok_and(|linker| !linker.ends_with("gcc"))
        || variable("CARGO_ENCODED_RUSTFLAGS").contains("ld=");
    if variable("PROFILE") != "release" || has_own_linker {
        return;
    }
    let list = fs::read_to_string(HOT_FUNCTIONS).unwrap();
    let patterns = list.lines().filter(|line| !line.starts_with('#'));
    let sections: String =
        patterns.map(|name| format!("*(.text.{name} .text.unlikely.{name})\n")).collect();
    let script = output.join("hot-functions.ld");
    fs::write(
        &script,
        format!("SECTIONS {{ .text.hot : {{\n{sections}}} }} INSERT BEFORE .text;\n"),
    )
    .unwrap();
    println!("cargo::rustc-link-arg-bin=ringlet=-T{}", script.display());
}

fn main() {
    for input in ["agent", HOT_FUNCTIONS, "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let output = PathBuf::from(variable("OUT_DIR"));
    build_agent(&output);
    order_functions(&output);
}
