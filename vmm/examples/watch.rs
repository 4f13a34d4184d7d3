//! Watches a variable of the guest's kernel, and prints each value that is written to it.
//!
//! `cargo run --example watch`, after `ringlet emulate --` on a host without KVM.

use std::error::Error;
use std::time::Duration;

use ringlet::{Command, OnWrite, Vm};

const VARIABLE: &str = "vm_swappiness";

fn shell(vm: &Vm, script: &str) -> Result<String, Box<dyn Error>> {
    Ok(String::from_utf8(Command::new("sh").args(["-c", script]).output(vm)?.stdout)?)
}

/// The number at the start of the line that ends in `name`.
fn find(table: &str, name: &str) -> Result<u64, Box<dyn Error>> {
    let line = table.lines().find(|line| line.ends_with(name)).ok_or(format!("no {name}"))?;
    let digits = line.trim_start().split([' ', '-']).next().unwrap_or_default();
    Ok(u64::from_str_radix(digits, 16)?)
}

fn main() -> Result<(), Box<dyn Error>> {
    // Unlike Ringlet's kernel, a distribution's lists its variables.
    let vm = Vm::builder().kernel(ringlet::kernel::distribution()?).start()?;
    let table =
        shell(&vm, &format!("cat /proc/iomem; grep -wE '_text|{VARIABLE}' /proc/kallsyms"))?;
    let address =
        find(&table, "Kernel code")? + (find(&table, VARIABLE)? - find(&table, " _text")?);

    let page = address & !4095;
    let part = address % 4096 / 128;
    vm.protect_page(page, 1 << part, OnWrite::Allow)?;
    shell(&vm, "for it in 10 90; do echo $it > /proc/sys/vm/swappiness; done")?;
    for write in vm.take_protected_writes(Duration::ZERO)? {
        // The variable has neighbours in its 128 bytes.
        if write.address == address {
            let value = i32::from_le_bytes(write.data[..].try_into()?);
            println!("vCPU {} set {VARIABLE} to {value}", write.vcpu);
        }
    }
    Ok(vm.shutdown()?)
}
