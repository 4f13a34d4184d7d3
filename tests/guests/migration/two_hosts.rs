//! Migrations over TLS between two emulated hosts, which share a switch and a directory.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, fs};

use ringlet::Ring;
use ringlet_test_driver::daemon::Daemon;

use super::{HOST_SHARE, start_echo_server, start_verifier, verifier};
use crate::harness::QEMU_10;
use crate::own_init::*;
use crate::snapshots::devices::check_progress;
use crate::support::*;

crate::scenarios! {
    a_busy_guest_moves_back_and_forth {
        kernels: [Ringlet], rings: [Packed, Split], host: Native, isolated: true, long: Long, seconds: 70,
    }
}

const HOST_SH: Script = Script::new(include_str!("two_hosts.sh"));

struct Host {
    /// Its streams are the console of whichever VM runs there.
    console: Session,
    number: usize,
    _api_relay: Daemon,
}

impl Host {
    /// Starts `ringlet vm` with `flags`, and again without them whenever that ends.
    fn start(guest: &Guest, number: usize, flags: &str) -> Self {
        host(&format!(
            "ip tuntap add port{number} mode tap; ip link set port{number} up master switch"
        ));
        let devices = format!(
            "-fsdev local,id=shared,path=shared,security_model=none -device virtio-9p-pci,fsdev=shared,mount_tag=shared
            -netdev tap,id=network,ifname=port{number},script=no,downscript=no
            -device virtio-net-pci,netdev=network,romfile=,mac=02:00:00:00:01:0{number}"
        );
        let mut emulate = guest.ringlet("emulate --memory 1G");
        emulate.args(devices.split_whitespace().flat_map(|word| ["--qemu", word]));
        emulate.args(["sh", "-ec", &HOST_SH.call(r#"run_host "$@""#), "sh"]);
        emulate.arg(host_kernel_tree());
        emulate.arg(number.to_string()).arg(&guest.program).args(flags.split_whitespace());
        emulate.env("PATH", format!("{QEMU_10}:{}", env::var("PATH").unwrap()));
        emulate.env("RINGLET_KVM", "never").stderr(std::process::Stdio::inherit());
        let mut relay = Command::new("socat");
        relay.arg(format!("UNIX-LISTEN:api{number},fork")).arg(format!("TCP:10.9.0.1{number}:80"));
        Self {
            console: Session::start(emulate),
            number,
            _api_relay: Daemon::start(relay, format!("api{number}")),
        }
    }

    fn ctl(&self, guest: &Guest, verb: &str) -> Command {
        guest.ringlet(&format!("ctl --api-socket api{} {verb}", self.number))
    }
}

fn a_busy_guest_moves_back_and_forth(guest: &Guest) {
    // Emulated hosts may write only to a tmpfs.
    let shared = tempfile::tempdir_in("/dev/shm").unwrap();
    symlink(shared.path(), "shared").unwrap();
    host(
        "ip link add switch type bridge; ip address add 10.9.0.1/24 dev switch; ip link set switch up",
    );
    start_echo_server();
    host(
        "cd shared; mkdir files dax; truncate -s 2M pmem; qemu-img create -q -f qcow2 disk.qcow2 2M",
    );
    host(&super::SH.call("cd shared; make_certificates tls"));
    verifier::write_patterns(&["shared/pattern", "shared/files/pattern"]);
    let script = format!(
        "await -e /dev/pmem0; keep_busy '{}' disk pmem files dax net",
        start_verifier("shared")
    );
    make_initramfs_with(&PMEM_DRIVERS, guest, &super::SH.call(&script));
    fs::copy("initramfs", "shared/initramfs").unwrap();
    let flags = format!(
        "--kernel {} --ring {} --initramfs initramfs --memory size=192M --disk path=disk.qcow2 path=pattern
        --net tap=tap0 --pmem file=pmem --fs tag=files,path=files tag=dax,path=dax,dax=16M {HOST_SHARE}",
        guest.kernel.display(),
        if guest.ring == Ring::Packed { "packed" } else { "split" }
    );
    let [mut from, mut to] = [Host::start(guest, 0, &flags), Host::start(guest, 1, "")];
    assert_eq!(from.console.expect("ready\n"), "");
    for round in 0..if guest.long { 50 } else { 2 } {
        assert_eq!(to.console.expect("waiting\n"), "", "round {round}");
        let options = format!("tcp:10.9.0.1{}:9000,tls_dir=/mnt/tls", to.number);
        let receiver = to.ctl(guest, &format!("receive-migration {options}")).spawn().unwrap();
        from.ctl(guest, &format!("send-migration {options}")).ok();
        assert!(receiver.wait_with_output().unwrap().status.success());
        check_progress(&mut to.console);
        (from, to) = (to, from);
    }
    from.console.say("\n");
    from.console.values_until("finished").assert(&[("open_file", "open"), ("kernel_errors", "")]);
    from.console.expect("waiting\n");
    host("qemu-img check -q shared/disk.qcow2");
}
