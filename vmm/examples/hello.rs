//! Runs a command in a microVM and prints what it wrote.
//!
//! `cargo run --example hello`, after `ringlet emulate --` on a host without KVM.

use ringlet::{Command, Vm};

fn main() -> ringlet::Result<()> {
    let vm = Vm::builder().memory(256 << 20).start()?;
    let output = Command::new("uname").arg("-sr").output(&vm)?;
    print!("The guest runs {}", String::from_utf8_lossy(&output.stdout));
    vm.shutdown()
}
