//! vhost-net and vhost-vsock. Each scenario has an emulated host, so it may open `AF_VSOCK`.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use ringlet::Ring;
use ringlet_test_driver::daemon::eventually;
use rustix::process::Signal;
use socket2::{Socket, Type};

use crate::api::ctl;
use crate::migration::migrate;
use crate::network::{make_tap, received_by_tap};
use crate::own_init::*;
use crate::support::*;
use crate::vsock::programs::listen;

crate::scenarios! {
    ringlet_uses_packed_rings_across_snapshots_and_migrations {
        kernels: [Ringlet], rings: [Packed], host: PatchedKernel, seconds: 50,
    }
    qemu_uses_packed_rings_across_stops {
        kernels: [Ringlet], rings: [Packed], host: PatchedKernel,
        quick: [], rest: Exotic, long: Long, seconds: 60, arm: No,
    }
    ringlet_uses_split_rings_on_a_stock_host {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 50,
    }
}

const SH: Script = Script::new(include_str!("vhost.sh"));

const FLAGS: &str = "--api-socket api --cpus boot=2 --memory size=192M
    --net tap=tap0,num_queues=4,vhost=on --vsock cid=42,vhost=on";
const QUEUE_SIZE: u64 = 256;

/// The host's ends of the guest's TCP and vsock echoes, in that order.
struct Echoes {
    listeners: [Socket; 2],
    streams: Vec<Socket>,
}

/// Makes an initramfs that says which layout each device has, and echoes on both.
fn prepare(guest: &Guest, tap_flags: &str) -> Echoes {
    make_tap(tap_flags);
    make_initramfs(guest, &SH.call("echo_on_both"));
    host(&SH.call("add_socat"));
    let listeners =
        [TcpListener::bind("10.9.0.1:7000").unwrap().into(), listen(Type::STREAM, 7000)];
    Echoes { listeners, streams: Vec::new() }
}

impl Echoes {
    fn accept(&mut self, vm: &mut Session, ring: Ring) {
        let is_packed = if ring == Ring::Packed { "1" } else { "0" };
        vm.values_until("connecting")
            .assert(&[("net_is_packed", is_packed), ("vsock_is_packed", is_packed)]);
        self.streams = self.listeners.iter().map(|listener| listener.accept().unwrap().0).collect();
        self.streams[0].set_tcp_nodelay(true).unwrap();
    }

    /// Keeps each stream busy with checked pieces of all sizes, until the rings have wrapped twice
    /// at the start and after each call of `disturb`.
    fn check(&self, disturbances: usize, mut disturb: impl FnMut()) {
        let data = noise(1 << 17);
        let is_done = AtomicBool::new(false);
        let progress: Vec<_> = self.streams.iter().map(|_| AtomicUsize::new(0)).collect();
        let last_progress = || progress.last().unwrap().load(SeqCst);
        let work = |mut stream: &Socket, progress: &AtomicUsize| {
            let mut echo = vec![0; data.len()];
            for round in (0..).take_while(|_| !is_done.load(SeqCst)) {
                let piece = &data[round % 999..][..(1 << (round % 17)) + round % 7];
                stream.write_all(piece).unwrap();
                stream.read_exact(&mut echo[..piece.len()]).unwrap();
                assert!(echo[..piece.len()] == *piece);
                progress.fetch_add(piece.len(), SeqCst);
            }
        };
        thread::scope(|scope| {
            for (stream, progress) in self.streams.iter().zip(&progress) {
                scope.spawn(|| work(stream, progress));
            }
            for round in 0..=disturbances {
                if round > 0 {
                    disturb();
                }
                let (_, frames) = received_by_tap();
                let bytes = last_progress();
                eventually("the rings have wrapped twice", || {
                    received_by_tap().1 > frames + 2 * QUEUE_SIZE
                        && last_progress() > bytes + 2000 * QUEUE_SIZE as usize
                });
            }
            is_done.store(true, SeqCst);
        });
    }
}

fn end(mut vm: Session) {
    vm.say("\n");
    vm.finish();
}

fn use_ringlet(guest: &Guest, ring: Ring) {
    let mut echoes = prepare(guest, "multi_queue");
    let boot = |flags: &str| {
        let mut command = guest.boot(&format!("vm --initramfs initramfs {flags}"));
        command.args(["--cmdline", "console=hvc0 loglevel=0 pci=noearly"]);
        command
    };
    let mut vm = Session::start(boot(FLAGS));
    echoes.accept(&mut vm, ring);
    boot("--vsock cid=42,vhost=on").fails(1, &["another VM has the CID 42"]);
    echoes.check(2, || drop(ctl(guest, "snapshot file://saved")));

    for verb in ["pause", "snapshot file://saved", "shutdown-vmm"] {
        ctl(guest, verb);
    }
    vm.finish();
    let mut vm =
        Session::start(guest.ringlet("vm --api-socket api --restore source_url=file://saved"));
    // The restore has reset the vsock transport, so the guest connects again.
    echoes.streams[1] = echoes.listeners[1].accept().unwrap().0;
    echoes.check(0, || {});

    for options in ["local=off", "local=on"] {
        // TCP connections survive a migration. The vsock one is reset, and the guest connects again.
        let _old = echoes.streams.pop();
        let mut sender = Some(vm);
        echoes.check(1, || sender = sender.take().map(|vm| migrate(guest, vm, "", options)));
        vm = sender.unwrap();
        echoes.streams.push(echoes.listeners[1].accept().unwrap().0);
    }
    echoes.check(0, || {});

    ctl(guest, "reboot");
    echoes.accept(&mut vm, ring);
    echoes.check(0, || {});
    end(vm);
}

fn ringlet_uses_packed_rings_across_snapshots_and_migrations(guest: &Guest) {
    use_ringlet(guest, Ring::Packed);
}

fn ringlet_uses_split_rings_on_a_stock_host(guest: &Guest) {
    use_ringlet(guest, Ring::Split);
}

fn qemu(guest: &Guest, machine: &str, [ring, nic]: [&str; 2]) -> Command {
    let mut qemu = piped("qemu-system-x86_64");
    let words = format!(
        "-machine q35,kernel-irqchip=split -accel kvm -cpu host -m 256 -nodefaults -display none {machine}
        -no-reboot -initrd initramfs -monitor unix:monitor,server=on,wait=off
        -chardev stdio,id=console,signal=off -device virtio-serial-pci -device virtconsole,chardev=console
        -netdev tap,id=lan,ifname=tap0,script=no,vhost=on
        -device virtio-net-pci,netdev=lan,romfile=,disable-legacy=on,{ring},{nic}
        -device vhost-vsock-pci,guest-cid=42,disable-legacy=on,{ring}"
    );
    qemu.args(words.split_whitespace()).arg("-kernel").arg(&guest.kernel);
    qemu.args(["-append", "console=hvc0 loglevel=0 panic=-1 pci=noearly intel_iommu=on iommu=pt"]);
    qemu
}

/// Sends commands to QEMU's monitor, and waits until the last is done.
fn monitor(commands: &str) {
    let mut socket = UnixStream::connect("monitor").unwrap();
    for command in commands.split("; ") {
        read_until(&mut socket, "(qemu) ");
        writeln!(socket, "{command}").unwrap();
    }
    read_until(&mut socket, "(qemu) ");
}

fn qemu_uses_packed_rings_across_stops(guest: &Guest) {
    let mut echoes = prepare(guest, "");
    let stop_and_start = |echoes: &mut Echoes, command| {
        let mut vm = Session::start(command);
        echoes.accept(&mut vm, Ring::Packed);
        echoes.check(2, || monitor("stop; cont"));
        vm
    };
    let chains = ["packed=on,indirect_desc=off,event_idx=off", "mrg_rxbuf=off"];
    end(stop_and_start(&mut echoes, qemu(guest, "", chains)));

    let usual = ["packed=on", "mrg_rxbuf=on"];
    let mut vm = stop_and_start(&mut echoes, qemu(guest, "", usual));
    // Live migration works only if vhost logs the pages that it dirties. It ends vsock connections.
    echoes.streams.truncate(1);
    echoes.check(1, || {
        monitor("migrate_set_parameter max-bandwidth 10G; migrate \"exec:cat > state\"");
        signal(&vm.0, Signal::KILL);
        vm.0.wait().unwrap();
        let mut successor = qemu(guest, "", usual);
        successor.args(["-incoming", "exec:cat state"]);
        vm = Session::start(successor);
    });
    end(vm);

    if guest.long {
        // Only a distribution's kernel drives an IOMMU.
        host("ip link delete tap0");
        drop(echoes);
        let stock = guest.with_kernel(ringlet::kernel::distribution().unwrap());
        let iommu = "-device intel-iommu,device-iotlb=on";
        let ring = "packed=on,iommu_platform=on,ats=on";
        end(stop_and_start(&mut prepare(&stock, ""), qemu(&stock, iommu, [ring, "mrg_rxbuf=on"])));
    }
}
