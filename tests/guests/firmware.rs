//! A cloud image, booted through firmware as its users do.

use std::process::Command;
use std::time::SystemTime;

use crate::api::ctl;
use crate::migration::migrate;
use crate::own_init::Session;
use crate::support::*;

crate::scenarios! {
    a_cloud_image_takes_its_seed_reboots_and_is_reached_over_ssh {
        kernels: [Distribution], rings: [Packed], host: Any, isolated: true, quick: [], rest: Hosts,
        seconds: 600,
    }
}

const SH: Script = Script::new(include_str!("firmware.sh"));

fn ssh(script: &str) -> Command {
    let mut ssh = piped("ssh");
    let options = "-F none -i key -o BatchMode=yes -o ConnectionAttempts=60 -o LogLevel=error \
                   -o StrictHostKeyChecking=accept-new -o UserKnownHostsFile=known root@10.9.0.2";
    ssh.args(options.split_whitespace()).arg(script);
    ssh
}

fn a_cloud_image_takes_its_seed_reboots_and_is_reached_over_ssh(guest: &Guest) {
    host(&SH.call("make_seed"));
    host(&format!(
        "qemu-img create -q -f qcow2 -F qcow2 -b {PEERS}/../cloud/debian.qcow2 disk.qcow2"
    ));
    let mut vm = Session::start(guest.ringlet(&format!(
        "vm --api-socket api --firmware {PEERS}/../firmware/CLOUDHV.fd --serial tty --console off
        --disk path=disk.qcow2,backing_files=on path=seed --memory size=512M
        --net tap=,mac=02:00:00:00:00:02,ip=10.9.0.1,mask=255.255.255.0"
    )));
    vm.expect("finished at");
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let before = now();
    let first = ssh(&SH.call("echo kept > /root/mark; report_system")).values();
    first.assert(&[("hostname", "seeded"), ("init", "systemd"), ("efi", "yes")]);
    first.assert(&[("vendor", "Ringlet")]);
    assert!((before..=now()).contains(&first.number("rtc")), "{first:?}");

    // The reboot then shows that a restored machine still has its firmware and its clocks.
    let vm = migrate(guest, vm, "", "local=on");
    for verb in ["pause", "snapshot saved", "shutdown-vmm"] {
        ctl(guest, verb);
    }
    assert!(vm.0.wait_with_output().unwrap().status.success());
    let mut vm = Session::start(guest.ringlet("vm --restore source_url=saved"));
    let before = now();
    let restored = ssh(&SH.call("report_system")).values();
    assert!(
        restored["boot"] == first["boot"] && (before..=now()).contains(&restored.number("rtc")),
        "{restored:?}"
    );

    // The reboot may cut the connection, so the status says nothing.
    ssh("echo warm > /sys/kernel/reboot/mode; systemctl reboot").feed(b"");
    vm.expect("Restarting system");
    vm.expect("finished at");
    let second = ssh(&SH.call("capture mark cat /root/mark; report_system")).values();
    second.assert(&[("mark", "kept")]);
    assert_ne!(first["boot"], second["boot"]);
    ssh("systemctl poweroff").feed(b"");
    vm.expect("Power down");
    assert!(vm.0.wait().unwrap().success());
    host("qemu-img check -q disk.qcow2");
}
