//! What this host can do. A finding is a yes only if the thing has just been tried.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use ringlet::{Emulator, Network, Vm, VmBuilder, kernel};

use super::report::Finding::{self, *};

fn builder(kernel: &Path) -> VmBuilder {
    Vm::builder().kernel(kernel)
}

/// The kernel that is at hand, or what stands in its way.
fn find_kernel(given: Option<PathBuf>) -> Result<PathBuf, Finding> {
    given.or_else(kernel::at_hand).ok_or_else(|| will_download().unwrap_or(No("none found".into())))
}

/// `None` if a distribution's kernel is at hand.
fn will_download() -> Option<Finding> {
    match kernel::packages_to_download() {
        Ok(packages) => packages.first().map(|package| {
            Untested(format!(
                "{package} has yet to be downloaded; `ringlet kernel path --distribution` does that"
            ))
        }),
        Err(error) => Some(Finding::of(Err::<String, _>(error.into()))),
    }
}

/// Boots the kernel, or without KVM only loads it.
fn guest_kernel(kernel: &Path, has_kvm: bool) -> Finding {
    let boot = || {
        let prepared = builder(kernel).prepare()?;
        if has_kvm {
            prepared.start()?;
        }
        Ok(kernel.display().to_string())
    };
    Finding::of(boot())
}

fn emulated_host(has_kvm: bool) -> Finding {
    let version = match Emulator::version() {
        Ok(version) => version,
        Err(error) => return No(error.to_string()),
    };
    if has_kvm {
        return Untested(format!("not needed here; {version}"));
    }
    will_download().unwrap_or_else(|| {
        Finding::of(Emulator::new().memory(512 << 20).start().map(|_| version).map_err(Into::into))
    })
}

fn own_kernel() -> Finding {
    let advice = "`ringlet kernel build` makes it, given make, gcc, flex, bison, bc and libelf-dev";
    match kernel::built() {
        Some(_) => Yes("built".into()),
        None => No(format!("guests boot faster with it; {advice}")),
    }
}

/// Starts passt, which a security policy may forbid even where it is installed.
fn user_network(kernel: Option<&Path>) -> Finding {
    let Some(kernel) = kernel else { return Untested("this takes a working kernel".into()) };
    let prepared = builder(kernel).network(Network::user()).prepare();
    Finding::of(prepared.map(|_| "through passt").map_err(Into::into))
}

fn landlock() -> Finding {
    let advice = "only system calls are restricted; paths take Linux 5.19 with `landlock` in lsm=";
    if ringlet_sandbox::has_landlock() { Yes("through Landlock".into()) } else { No(advice.into()) }
}

fn huge_pages(setting: &str) -> Finding {
    let path = format!("/sys/kernel/mm/transparent_hugepage/{setting}");
    let choices = fs::read_to_string(&path).unwrap_or_default();
    let advice = if setting == "enabled" { "madvise" } else { "advise" };
    // The file lists the choices, with the current one in brackets.
    match choices.split(['[', ']']).nth(1) {
        None => No("this kernel has no transparent huge pages".into()),
        Some("never" | "deny") => {
            No(format!("guests are faster with them; write {advice} to {path}"))
        }
        Some(current) => Yes(format!("transparent ({current})")),
    }
}

/// Prints the findings, and returns the status to exit with.
pub fn examine(kernel: Option<PathBuf>) -> Result<u8> {
    let kvm = Finding::of(ringlet::host::check_kvm().map(|()| "usable").map_err(Into::into));
    let has_kvm = !kvm.is_no();
    let (kernel, guest_kernel) = match find_kernel(kernel) {
        Ok(path) => match guest_kernel(&path, has_kvm) {
            works @ Yes(_) => (Some(path), works),
            fails => (None, fails),
        },
        Err(missing) => (None, missing),
    };
    let emulator = emulated_host(has_kvm);
    let (verdict, status) = match (&guest_kernel, if has_kvm { &kvm } else { &emulator }) {
        (No(_), _) | (_, No(_)) => ("Guests can't run here yet.", 1),
        (Untested(_), _) | (_, Untested(_)) => {
            ("No guest has been tried, since a kernel must be downloaded first.", 0)
        }
        _ if has_kvm => ("Guests run on KVM.", 0),
        _ => (
            "`ringlet run` works, slowly, on an emulated host. `ringlet vm` works under `ringlet emulate`.",
            0,
        ),
    };
    for (subject, finding) in [
        ("KVM", kvm),
        ("Emulated host", emulator),
        ("Guest kernel", guest_kernel),
        ("Ringlet's kernel", own_kernel()),
        ("Rootless network", user_network(kernel.as_deref())),
        ("Sandbox for paths", landlock()),
        ("Huge pages, private", huge_pages("enabled")),
        ("Huge pages, shared", huge_pages("shmem_enabled")),
    ] {
        finding.print(subject)?;
    }
    writeln!(io::stdout(), "\n{verdict}")?;
    Ok(status)
}
