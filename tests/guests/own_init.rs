//! Guests whose init is a BusyBox script.

use std::fs;
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::process::{Child, Command};

use ringlet::Transport;

use crate::support::*;

const SH: Script = Script::new(include_str!("own_init.sh"));

/// A command that makes `hosts PROGRAM` work, given the host's root under the tag `host`.
pub const MOUNT_HOST: &str = "mount_host";
/// A script that says `ready`, and then takes commands from [`Session::run`].
pub const OBEY: &str = "obey";

const DRIVERS: &[&str] = &[
    "virtio_console",
    "virtio_blk",
    "virtio_net",
    "virtio_rng",
    "virtiofs",
    "vmw_vsock_virtio_transport",
    if IS_X86 { "button" } else { "gpio_keys" },
    "evdev",
];

pub const PMEM_DRIVERS: [&str; 2] = ["nd_pmem", "virtio_pmem"];

/// Makes the file `initramfs`, whose init runs `script` and then powers off. The script can call the
/// functions of `own_init.sh`. Its output goes to the virtio console, without carriage returns.
pub fn make_initramfs(guest: &Guest, script: &str) {
    make_initramfs_with(&[], guest, script);
}

pub fn make_initramfs_with(drivers: &[&str], guest: &Guest, script: &str) {
    let transport = if guest.transport == Transport::Mmio { "virtio_mmio" } else { "virtio_pci" };
    let drivers = [&[transport], DRIVERS, drivers].concat();
    let modules = ringlet_kernel::modules(&guest.kernel, &drivers).unwrap().unwrap_or_default();
    let _ = fs::remove_dir_all("tree");
    for directory in ["bin", "dev", "proc", "sys", "mnt", "host"] {
        fs::create_dir_all(Path::new("tree").join(directory)).unwrap();
    }
    fs::copy("/bin/busybox", "tree/bin/busybox").unwrap();
    let mut init = String::from("init");
    for module in modules {
        let name = module.file_name().unwrap();
        fs::copy(&module, Path::new("tree").join(name)).unwrap();
        init += &format!(" /{}", name.display());
    }
    write_script("tree/init", &format!("#!/bin/busybox sh\n{}", SH.call(&init)));
    write_script("tree/script", &SH.call(script));
    host("cd tree; find . | busybox cpio -o -H newc > ../initramfs 2> /dev/null");
}

/// A `ringlet vm` command that boots an initramfs with `script`.
pub fn vm(guest: &Guest, flags: &str, parameters: &str, script: &str) -> Command {
    vm_with(&[], guest, flags, parameters, script)
}

/// Like [`vm`], with more drivers.
pub fn vm_with(
    drivers: &[&str],
    guest: &Guest,
    flags: &str,
    parameters: &str,
    script: &str,
) -> Command {
    make_initramfs_with(drivers, guest, script);
    let mut command = guest.boot(&format!("vm --initramfs initramfs {flags}"));
    command.args(["--cmdline", &format!("console=hvc0 loglevel=0 pci=noearly {parameters}")]);
    command
}

/// A running VMM process, whose standard streams are the guest's console.
pub struct Session(pub Child);

impl Session {
    pub fn start(mut vm: Command) -> Self {
        Self(vm.spawn().unwrap())
    }

    /// Waits for `marker`, and returns the output before it.
    #[track_caller]
    pub fn expect(&mut self, marker: &str) -> String {
        let stdout = self.0.stdout.as_mut().unwrap();
        match panic::catch_unwind(AssertUnwindSafe(|| read_until(stdout, marker))) {
            Ok(output) => output[..output.len() - marker.len()].into(),
            Err(_) => panic!("{}", io::read_to_string(self.0.stderr.take().unwrap()).unwrap()),
        }
    }

    /// Waits for the line `marker`, and returns the values that were reported before it.
    #[track_caller]
    pub fn values_until(&mut self, marker: &str) -> Values {
        Values::parse(&self.expect(&format!("{marker}\n")))
    }

    pub fn say(&mut self, line: &str) {
        self.0.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
    }

    /// Runs one line in a guest whose script is [`OBEY`], and returns its output.
    #[track_caller]
    pub fn run(&mut self, line: &str) -> String {
        self.say(&format!("{line}\n"));
        let output = self.expect("status ");
        assert_eq!(self.expect("\n"), "0", "{output}");
        output
    }

    /// Expects a power-off and no more output, and returns what the VMM logged.
    #[track_caller]
    pub fn finish_with_log(self) -> String {
        let output = self.0.wait_with_output().unwrap();
        let log = text(&output.stderr);
        assert_eq!((text(&output.stdout), output.status.code()), ("", Some(0)), "{log}");
        log.into()
    }

    /// Like [`finish_with_log`](Self::finish_with_log), and expects an empty log.
    #[track_caller]
    pub fn finish(self) {
        assert_eq!(self.finish_with_log(), "");
    }
}
