//! Guests whose init is a BusyBox script.

use std::fs;
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::process::{Child, Command};

use crate::support::*;

/// Given the host's root under the tag `host`, this makes `hosts PROGRAM` run one of its programs.
pub const MOUNT_HOST: &str = r#"mount -t virtiofs host /host; mount -t tmpfs none /host/tmp
    for it in dev proc sys; do mount -o bind /$it /host/$it; done
    hosts() { chroot /host /usr/bin/env PATH=/usr/bin "$@"; }"#;

/// Says `ready`, and then takes orders from [`Session::run`]. They can use `await TEST`.
pub const OBEY: &str = r#"set +e; await() { until test "$@"; do sleep 0.1; done; }; echo ready
    while read -r line; do (set -e; eval "$line") < /dev/null; echo status $?; done"#;

const DRIVERS: &[&str] = &[
    "virtio_pci",
    "virtio_console",
    "virtio_blk",
    "virtio_net",
    "virtio_rng",
    "virtiofs",
    "vmw_vsock_virtio_transport",
    "button",
    "evdev",
];

pub const PMEM_DRIVERS: [&str; 2] = ["nd_pmem", "virtio_pmem"];

/// Makes `initramfs`, whose init runs `script` and then powers off. The script's output is the
/// virtio console's, without carriage returns.
pub fn make_initramfs(guest: &Guest, script: &str) {
    make_initramfs_with(&[], guest, script);
}

pub fn make_initramfs_with(drivers: &[&str], guest: &Guest, script: &str) {
    let drivers = [DRIVERS, drivers].concat();
    let modules = ringlet_kernel::modules(&guest.kernel, &drivers).unwrap().unwrap_or_default();
    host(
        "rm -rf tree; mkdir -p tree/bin tree/dev tree/proc tree/sys tree/mnt tree/host; cp /bin/busybox tree/bin",
    );
    let mut init = String::from(
        "#!/bin/busybox sh\nbusybox mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev\n",
    );
    for module in modules {
        let name = module.file_name().unwrap();
        fs::copy(&module, Path::new("tree").join(name)).unwrap();
        init += &format!("insmod /{}\n", name.display());
    }
    init += "stty -opost -echo; sh -e /script || echo the script failed; poweroff -f\n";
    write_script("tree/init", &init);
    write_script("tree/script", script);
    host("cd tree; find . | busybox cpio -o -H newc > ../initramfs 2> /dev/null");
}

/// `ringlet vm` of such a guest.
pub fn vm(guest: &Guest, flags: &str, parameters: &str, script: &str) -> Command {
    vm_with(&[], guest, flags, parameters, script)
}

/// The same with more drivers.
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

/// A VM that is spoken to through its standard streams.
pub struct Session(pub Child);

impl Session {
    pub fn start(mut vm: Command) -> Self {
        Self(vm.spawn().unwrap())
    }

    #[track_caller]
    pub fn expect(&mut self, marker: &str) -> String {
        let stdout = self.0.stdout.as_mut().unwrap();
        match panic::catch_unwind(AssertUnwindSafe(|| read_until(stdout, marker))) {
            Ok(output) => output[..output.len() - marker.len()].into(),
            Err(_) => panic!("{}", io::read_to_string(self.0.stderr.take().unwrap()).unwrap()),
        }
    }

    pub fn say(&mut self, line: &str) {
        self.0.stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
    }

    /// Has a guest that runs [`OBEY`] run one line, and returns its output.
    #[track_caller]
    pub fn run(&mut self, line: &str) -> String {
        self.say(&format!("{line}\n"));
        let (output, status) = (self.expect("status "), self.expect("\n"));
        assert_eq!(status, "0", "{output}");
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

    /// The same, with nothing logged.
    #[track_caller]
    pub fn finish(self) {
        assert_eq!(self.finish_with_log(), "");
    }
}
