//! `ringlet doctor`.

use std::io::{self, Write};
use std::{env, fs};

use anyhow::Result;
use ringlet::{Emulator, kernel};

/// What was found, or what is missing and how to get it.
type Finding = Result<String, String>;

fn is_on_path(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|directory| directory.join(program).is_file())
}

fn guest_kernel() -> Finding {
    match kernel::at_hand() {
        Some(path) => Ok(path.display().to_string()),
        None if is_on_path("apt-get") => Ok("Debian's will be downloaded at the first run".into()),
        None => Err("install a kernel that is readable in /boot, or give one with --kernel".into()),
    }
}

fn own_kernel() -> Finding {
    let advice = "`ringlet kernel build` makes it, given make, gcc, flex, bison, bc and libelf-dev";
    match kernel::built() {
        Some(_) => Ok("built".into()),
        None => Err(format!("guests boot faster with it; {advice}")),
    }
}

fn user_network() -> Finding {
    let advice = "`ringlet run --net` takes passt; on Debian, install passt";
    if is_on_path("passt") { Ok("through passt".into()) } else { Err(advice.into()) }
}

fn landlock() -> Finding {
    let advice = "only system calls are restricted; paths take Linux 5.19 with `landlock` in lsm=";
    if ringlet_sandbox::has_landlock() { Ok("through Landlock".into()) } else { Err(advice.into()) }
}

fn huge_pages(setting: &str) -> Finding {
    let path = format!("/sys/kernel/mm/transparent_hugepage/{setting}");
    let choices = fs::read_to_string(&path).unwrap_or_default();
    let advice = if setting == "enabled" { "madvise" } else { "advise" };
    // The file lists the choices, with the current one in brackets.
    match choices.split(['[', ']']).nth(1) {
        None => Err("this kernel has no transparent huge pages".into()),
        Some("never" | "deny") => {
            Err(format!("guests are faster with them; write {advice} to {path}"))
        }
        Some(current) => Ok(format!("transparent ({current})")),
    }
}

pub fn run() -> Result<u8> {
    let kvm = match ringlet::host::check_kvm() {
        Ok(()) => Ok("usable".into()),
        Err(reason) => Err(reason.to_string()),
    };
    let emulator = Emulator::version().map_err(|error| error.to_string());
    let guest_kernel = guest_kernel();
    let (verdict, status) = match (&guest_kernel, &kvm, &emulator) {
        (Ok(_), Ok(_), _) => ("Guests run on KVM.", 0),
        (Ok(_), Err(_), Ok(_)) => (
            "`ringlet run` works, slowly, on an emulated host. `ringlet vm` works under `ringlet emulate`.",
            0,
        ),
        _ => ("Guests can't run here yet.", 1),
    };
    let mut output = io::stdout().lock();
    for (subject, finding) in [
        ("KVM", kvm),
        ("Emulated host", emulator),
        ("Guest kernel", guest_kernel),
        ("Ringlet's kernel", own_kernel()),
        ("Rootless network", user_network()),
        ("Sandbox for paths", landlock()),
        ("Huge pages, private", huge_pages("enabled")),
        ("Huge pages, shared", huge_pages("shmem_enabled")),
    ] {
        let (mark, text) = match finding {
            Ok(found) => ("yes", found),
            Err(missing) => ("no ", missing),
        };
        writeln!(output, "{subject:<20} {mark}  {text}")?;
    }
    writeln!(output, "\n{verdict}")?;
    Ok(status)
}
