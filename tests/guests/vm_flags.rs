//! The flags of `ringlet vm` for consoles, logs, events, rate limits and the like.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use ringlet_test_driver::daemon::eventually;
use rustix::termios::{Winsize, tcsetwinsize};
use serde_json::Value;

use crate::api::ctl;
use crate::daemons::{BLK, NET, ours};
use crate::network::make_tap;
use crate::own_init::*;
use crate::support::*;
use crate::terminal::Terminal;

crate::scenarios! {
    the_everyday_flags_take_effect {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, isolated: true, seconds: 20,
        arm: No,
    }
    consoles_are_on_a_pty_and_a_socket_and_follow_a_resize {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any, isolated: true, seconds: 10,
    }
    rate_limits_slow_disks_daemons_and_networks {
        kernels: [Ringlet], rings: [Packed, Split], host: Any, isolated: true, seconds: 12,
    }
    the_rarer_flags_take_effect {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true, quick: [], rest: Exotic,
    }
    a_guest_with_its_own_init_gets_a_user_network {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
}

const SH: Script = Script::new(include_str!("vm_flags.sh"));

/// The source and the name of each event in the file `events`.
fn events() -> String {
    let text = fs::read_to_string("events").unwrap();
    let events = serde_json::Deserializer::from_str(&text).into_iter::<Value>().map(Result::unwrap);
    let name = |event: Value| ["source", "event"].map(|key| event[key].as_str().unwrap()).join(".");
    Vec::from_iter(events.map(name)).join(" ")
}

fn the_everyday_flags_take_effect(guest: &Guest) {
    const UUID: &str = "1e8aa28a-435d-4027-87f4-40dceff1fa0a";
    host("truncate -s 1M disk");
    let flags = format!(
        "--api-socket api -v --log-file log --seccomp true --landlock --event-monitor path=events
        --pvpanic --watchdog --cpus max_phys_bits=38,core_scheduling=vm --memory size=256M,prefault=on
        --platform serial_number=a1b2,uuid={UUID},chassis_asset_tag=rack7,oem_strings=[a=b,c]
        --disk path=disk,queue_size=64,lock_granularity=byte-range,iommu=off
        --net tap=,mac=,ip=10.9.0.1,mask=255.255.255.0,host_mac=02:00:00:00:00:07,queue_size=512"
    );
    let script = SH.call(OBEY);
    let mut vm = Session::start(vm_with(&["wdat_wdt"], guest, &flags, "reboot=warm", &script));
    vm.expect("ready\n");
    let disk = fs::metadata("disk").unwrap();
    Values::parse(&vm.run("report_machine")).assert(&[
        ("product_serial", "a1b2"),
        ("product_uuid", UUID),
        ("chassis_asset_tag", "rack7"),
        ("serial", &format!("{}0{}", disk.dev(), disk.ino())),
        ("segments", "62"),
        ("address_bits", "38"),
        ("ping", "yes"),
        ("host_mac", "02:00:00:00:00:07"),
    ]);
    assert_eq!(ctl(guest, "info")["config"]["net"][0]["tap"], "vmtap0");
    ctl(guest, "add-net ip=10.8.0.1");
    assert!(host("ip address show vmtap1").contains("10.8.0.1/24"));
    host("truncate -s 1M other");
    guest.ringlet("ctl --api-socket api add-disk path=other").fails(1, &["Permission denied"]);
    ctl(guest, "pause");
    ctl(guest, "resume");

    // A warm reset is how Ringlet knows a panic, but this one is the guest's own choice.
    vm.say("reboot -f\n");
    vm.expect("ready\n");
    vm.say("starve_watchdog\n");
    assert_eq!(vm.expect("ready\n"), "fed\n");
    ctl(guest, "shutdown-vmm");
    vm.finish();
    assert!(fs::read_to_string("log").unwrap().contains("has not fed its watchdog"));
    assert!(fs::read_to_string("log").unwrap().contains("answered a request"));
    assert_eq!(
        events(),
        "vmm.starting vm.booting vm.booted vm.device-added vm.pausing vm.paused vm.resuming \
         vm.resumed vm.rebooted guest.watchdog vm.rebooted vm.shutdown vmm.shutdown"
    );
}

fn consoles_are_on_a_pty_and_a_socket_and_follow_a_resize(guest: &Guest) {
    let script = SH.call(&format!("echo early > $(serial_port); {OBEY}"));
    let flags = "--api-socket api --console pty --serial socket=serial";
    let vmm = Session::start(vm(guest, flags, "", &script));
    eventually("the API listens", || Path::new("api").exists());
    let path = ctl(guest, "info")["config"]["console"]["file"].as_str().unwrap().to_owned();
    let open = || File::options().read(true).write(true).open(&path).unwrap();
    let mut pty = open();
    read_until(&mut pty, "ready\n");
    tcsetwinsize(&pty, Winsize { ws_row: 31, ws_col: 97, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    pty.write_all(b"await_size '31 97'\n").unwrap();
    read_until(&mut pty, "status 0\n");
    // Output that nobody reads doesn't hold the guest up, and waits for the next reader.
    pty.write_all(
        b"seq 30000 > lines; cat lines; echo done > $(serial_port); head -n 1 $(serial_port)\n",
    )
    .unwrap();
    drop(pty);
    read_until(&mut UnixStream::connect("serial").unwrap(), "early\r\ndone\r\n");
    let mut pty = open();
    assert_eq!(read_until(&mut pty, "30000\n").lines().count(), 30000);
    let mut second_client = UnixStream::connect("serial").unwrap();
    // Linux drops the input that comes before a program has opened the port.
    eventually("the guest has read a line", || {
        second_client.write_all(b"typed\n").unwrap();
        rustix::io::ioctl_fionread(&pty).unwrap() > 0
    });
    read_until(&mut pty, "status 0\n");
    ctl(guest, "shutdown-vmm");
    assert_eq!(vmm.finish_with_log(), format!("ringlet: the console is at {path}\n"));
    assert!(!Path::new("serial").exists());

    let mut terminal = Terminal::new();
    let script = SH.call("await_size '24 80'; echo first; await_size '50 132'; echo second");
    let job = terminal.job(&vm(guest, "", "", &script)).spawn().unwrap();
    terminal.expect("first\n");
    terminal.resize(50, 132);
    terminal.expect("second\n");
    terminal.finish(job, 0);
}

/// A slow machine only takes longer, so only lower bounds are checked. A benchmark has the accuracy.
fn rate_limits_slow_disks_daemons_and_networks(guest: &Guest) {
    host("truncate -s 1M one two three four");
    let _daemon = ours(BLK, "blk", "--blk-file three --ops-size 1 --ops-refill-time 100");
    make_tap("");
    let _net = ours(NET, "net", "--tap tap0 --ops-size 1 --ops-refill-time 100");
    // The last disk's burst is all that it can ever read, so without it the guest would hang.
    let flags = "--rate-limit-group bw_size=100K,bw_refill_time=100
        --disk path=one,rate_limit_group=group0 path=two,rate_limit_group=group0
        vhost_user=on,socket=blk path=four,ops_size=1,ops_refill_time=3600000,ops_one_time_burst=100
        --net ip=10.8.0.1,ops_size=1,ops_refill_time=100 vhost_user=on,socket=net";
    let times = vm(guest, flags, "", &SH.call("report_limited_times")).values();
    for name in ["group", "daemon", "network", "network_daemon"] {
        assert!(times.number(name) >= 175, "{times:?}");
    }
}

fn the_rarer_flags_take_effect(guest: &Guest) {
    // `nr` in these flags means that the host doesn't account for a mapping, and `mg` that it may merge it.
    for (memory, wanted, unwanted) in
        [("mergeable=on,reserve=on", " mg ", " nr "), ("reserve=off", " nr ", " mg ")]
    {
        let flags = format!("--seccomp log --event-monitor fd=3 --memory size=130M,{memory}");
        let command = vm(guest, &flags, "", OBEY);
        let mut vm =
            Session::start(wrapped(&["sh", "-c", r#"exec "$@" 3> events"#, "sh"], &command));
        vm.expect("ready\n");
        let pid = vm.0.id();
        let ram =
            host(&format!("grep -A 30 '^Size: *133120 kB' /proc/{pid}/smaps | grep -m 1 VmFlags"));
        assert!(ram.contains(wanted) && !ram.contains(unwanted), "{ram}");
        // The filters are there, but let even a network socket through.
        assert_eq!(
            host(&format!("grep -h ^Seccomp: /proc/{pid}/task/*/status | sort -u")),
            "Seccomp:\t2\n"
        );
        assert!(crate::sandbox::attempts(pid).iter().all(|(_, errors)| errors[0] == 0));
        vm.say("poweroff -f\n");
        vm.finish();
        assert_eq!(events(), "vmm.starting vm.booting vm.booted vm.shutdown vmm.shutdown");
    }
}

fn a_guest_with_its_own_init_gets_a_user_network(guest: &Guest) {
    let script = "ip link set eth0 up; udhcpc -q -s /bin/true 2>&1 | grep -o 'lease of [0-9.]*'
        ip address add 10.0.2.15/24 dev eth0; ip route add default via 10.0.2.2
        (echo hello; sleep 999) | nc -l -p 80 &
        until netstat -ltn | grep -q :80; do sleep 0.1; done; echo listening; read -r line";
    let mut vm = Session::start(vm(guest, "--net user --publish 8080:80", "", script));
    assert_eq!(vm.expect("listening\n"), "lease of 10.0.2.15\n");
    let mut client = TcpStream::connect("127.0.0.1:8080").unwrap();
    client.write_all(b"question\n").unwrap();
    assert_eq!(read_until(&mut client, "\n"), "hello\n");
    vm.expect("question\n");
    vm.say("\n");
    vm.finish();
}
