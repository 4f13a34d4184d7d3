//! What a cloud's operator needs: a boot through firmware, added vCPUs and memory, and exact rate limits.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::UdpSocket;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use ringlet_bench_support::files::{make_initramfs, scratch, shell};
use ringlet_bench_support::host::{self, Host, in_memory};
use ringlet_bench_support::hosts::Hosts;
use ringlet_bench_support::machine::SETTLE_TIME;
use ringlet_bench_support::report::{against_best, cells, left_out, table};
use ringlet_bench_support::vmm::{Guest, Vmm};
use ringlet_benches::Goal;
use ringlet_test_driver::daemon::Daemon;
use serde::{Deserialize, Serialize};

const INIT: &str = include_str!("cloud.sh");
const PARAMETERS: &str = "console=ttyS0 loglevel=2 memhp_default_state=online";
const POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
enum Work {
    Firmware,
    Resize,
    Limits,
    /// Only Ringlet's daemons have limits.
    DaemonLimits,
}

impl Work {
    fn columns(self) -> &'static [&'static str] {
        match self {
            Self::Firmware => &["From the start to a login prompt, ms"],
            Self::Resize => &["Adding a vCPU, ms", "Adding 1 GiB, ms"],
            Self::Limits | Self::DaemonLimits => {
                &["A disk's bytes, % of the limit", "Its requests", "A network's frames"]
            }
        }
    }
}

/// What `make test-tools PARTS=hosts` makes.
fn peer_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("../peers").join(name)
}

fn wait_until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        thread::sleep(POLL_INTERVAL);
    }
}

/// Says when each addition is ready for use.
fn guest_resize() {
    let total_mib = || rustix::system::sysinfo().totalram >> 20;
    let at_boot = total_mib();
    println!("ready");
    wait_until(|| fs::write("/sys/devices/system/cpu/cpu1/online", "1").is_ok());
    println!("has a vCPU");
    wait_until(|| total_mib() >= at_boot + 1024);
    println!("has memory");
    thread::park();
}

/// How many operations pass in a second, once the bucket is empty.
fn rate(mut operation: impl FnMut()) -> f64 {
    let [_, rate] = [1, 3].map(|seconds| {
        let start = Instant::now();
        let mut count = 0.0;
        while start.elapsed() < Duration::from_secs(seconds) {
            operation();
            count += 1.0;
        }
        count / start.elapsed().as_secs_f64()
    });
    rate
}

/// Each limit allows 200 of these operations in a second.
fn guest_limits() {
    #[repr(align(4096))]
    struct Aligned([u8; 32 << 10]);
    let mut buffer = Aligned([0; _]);
    let [bytes, requests] = ["/dev/vda", "/dev/vdb"].map(|path| {
        let disk = File::options().read(true).custom_flags(libc::O_DIRECT).open(path).unwrap();
        rate(|| disk.read_exact_at(&mut buffer.0, 0).unwrap())
    });
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    // With a small buffer, each send waits for the card.
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, 0).unwrap();
    let frames = rate(|| _ = socket.send_to(&[0; 1400], "10.9.0.1:9").unwrap());
    println!("{:?}", [bytes, requests, frames].map(|rate| rate / 2.0));
    thread::park();
}

fn shares_of_limits(subcommand: &str, devices: &str) -> Vec<f64> {
    let flags = "--kernel kernel --initramfs initramfs --serial tty --console off --cmdline";
    let mut guest = Guest::start(&format!("{subcommand} {devices} {flags}"), &[PARAMETERS]);
    serde_json::from_str(&guest.expect(", ")).unwrap()
}

fn shares_of_own_limits(subcommand: &str) -> Vec<f64> {
    shell("truncate -s 1M one two");
    let devices = "--disk path=one,image_type=raw,bw_size=655360,bw_refill_time=100 \
        path=two,image_type=raw,ops_size=20,ops_refill_time=100 \
        --net ip=10.9.0.1,mask=255.255.255.0,ops_size=20,ops_refill_time=100";
    shares_of_limits(subcommand, devices)
}

fn shares_of_daemons_limits() -> Vec<f64> {
    const OPERATIONS: &str = "--ops-size 20 --ops-refill-time 100";
    shell(
        "truncate -s 1M one two; ip tuntap add tap0 mode tap; ip address add 10.9.0.1/24 dev tap0; ip link set tap0 up",
    );
    let blk = in_memory(env!("CARGO_BIN_EXE_ringlet-vhost-blk").as_ref(), "blk");
    let net = in_memory(env!("CARGO_BIN_EXE_ringlet-vhost-net").as_ref(), "net");
    let _daemons = [
        (&blk, "a", "--blk-file one --bw-size 655360 --bw-refill-time 100".into()),
        (&blk, "b", format!("--blk-file two {OPERATIONS}")),
        (&net, "c", format!("--tap tap0 {OPERATIONS}")),
    ]
    .map(|(program, socket, flags)| {
        let mut command = Command::new(program);
        command.args(["--socket-path", socket]).args(flags.split(' '));
        Daemon::start(command, socket)
    });
    shares_of_limits(
        "vm",
        "--disk vhost_user=on,socket=a vhost_user=on,socket=b --net vhost_user=on,socket=c",
    )
}

fn milliseconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e3
}

fn time_to_login(subcommand: &str) -> Vec<f64> {
    in_memory(&peer_file("firmware/CLOUDHV.fd"), "firmware");
    in_memory(&peer_file("cloud/debian.qcow2"), "disk");
    let flags = "--firmware firmware --disk path=disk,image_type=qcow2 --serial tty --console off";
    let flags = format!("{subcommand} {flags}");
    let mut guest = None;
    vec![milliseconds(|| {
        let output = guest.insert(Guest::start(&flags, &[])).0.child.stdout.as_mut().unwrap();
        // The prompt ends no line.
        let mut words = BufReader::new(output).split(b' ').map(Result::unwrap);
        assert!(words.any(|word| word == b"login:"), "the guest has ended");
    })]
}

fn times_to_resize(subcommand: &str) -> Vec<f64> {
    let flags = "--kernel kernel --initramfs initramfs --serial tty --console off --api-socket api \
        --cpus boot=1,max=2 --memory size=256M,hotplug_method=virtio-mem,hotplug_size=1G --cmdline";
    let mut guest = Guest::start(&format!("{subcommand} {flags}"), &[PARAMETERS]);
    guest.expect("ready");
    let requests =
        [(r#"{"desired_vcpus":2}"#, "has a vCPU"), (r#"{"desired_ram":1342177280}"#, "has memory")];
    let time = |(body, answer): (&str, &str)| {
        thread::sleep(SETTLE_TIME);
        let mut api = UnixStream::connect("api").unwrap();
        let length = body.len();
        let request =
            format!("PUT /api/v1/vm.resize HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{body}");
        milliseconds(|| {
            api.write_all(request.as_bytes()).unwrap();
            guest.expect(answer);
        })
    };
    requests.map(time).into()
}

fn measure((vmm, work): (Vmm, Work), _: &Host) {
    in_memory(&vmm.program().unwrap(), "vmm");
    let subcommand = if vmm == Vmm::Ringlet { "vm" } else { "" };
    host::report(&match work {
        Work::Firmware => time_to_login(subcommand),
        Work::Resize => times_to_resize(subcommand),
        Work::Limits => shares_of_own_limits(subcommand),
        Work::DaemonLimits => shares_of_daemons_limits(),
    });
}

fn main() {
    ringlet_bench_support::init!();
    host::serve(measure);
    match env::args().nth(1).as_deref() {
        Some("--guest-resize") => return guest_resize(),
        Some("--guest-limits") => return guest_limits(),
        _ => {}
    }
    let hosts = Hosts::from_arguments().for_busy_guests();
    let scratch = scratch();
    let kernel = ringlet_kernel::build(None, |_| {}).unwrap();
    let initramfs = make_initramfs(scratch.path(), INIT, &[]);
    let mut text = String::new();
    let mut ratios = Vec::new();
    for work in [Work::Firmware, Work::Resize, Work::Limits, Work::DaemonLimits] {
        let mut vmms = Vec::new();
        for vmm in [Vmm::Ringlet, Vmm::CloudHypervisor] {
            match vmm.program() {
                _ if !hosts.wants(&format!("{work:?}: {vmm}")) => {}
                _ if vmm != Vmm::Ringlet && matches!(work, Work::DaemonLimits) => {}
                Ok(_) => vmms.push(vmm),
                Err(program) => text += &left_out(vmm, program),
            }
        }
        let figures = hosts.medians(&vmms, |&vmm| {
            hosts.run((vmm, work), [&kernel, &initramfs], Duration::from_secs(900)).pop().unwrap()
        });
        let columns_with_times =
            work.columns().iter().filter(|_| matches!(work, Work::Firmware | Work::Resize));
        for (index, column) in columns_with_times.enumerate() {
            let times = Vec::from_iter(vmms.iter().zip(figures.iter().map(|row| row[index])));
            ratios.extend(against_best(column, &times, Goal::AtMost(1.0)));
        }
        let rows = vmms.iter().zip(figures.iter().map(|row| cells(row)));
        text += &format!("\n## {work:?}\n\n{}", table(work.columns(), rows));
    }
    hosts.publish("cloud", "Firmware, resizing and rate limits", &text);
    hosts.save_ratios("cloud", &ratios);
}
