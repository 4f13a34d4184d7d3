//! Starts a guest, with one vCPU and 256 MiB, under each VMM.

use std::any::Any;
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::{env, fs};

use ringlet::{Console, Vm, Vsock, VsockStream};
use ringlet_test_driver::daemon::Daemon;
use socket2::{SockAddr, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Runtime;

use crate::contender::Vmm;
use crate::guest::{Connection, PORT, host_address};
use crate::stripped_daemon;
use ringlet_bench_support::files::shell;
use ringlet_bench_support::host::in_memory;
use ringlet_bench_support::meter::Meter;

const PARAMETERS: &str = "loglevel=2 panic=0";

pub trait Stream: Read + Write {}

impl<T: Read + Write> Stream for T {}

/// A blocking wrapper of the library's asynchronous stream.
struct LibraryStream {
    stream: VsockStream,
    runtime: Rc<Runtime>,
}

impl Read for LibraryStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.runtime.block_on(self.stream.read(buffer))
    }
}

impl Write for LibraryStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.runtime.block_on(self.stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Running {
    pub meter: Meter,
    /// Accepts the guest's next connection.
    pub listener: Box<dyn FnMut() -> Box<dyn Stream>>,
    _resources: Box<dyn Any>,
}

impl Running {
    pub fn start(vmm: Vmm) -> Self {
        if vmm == Vmm::Library { Self::in_process() } else { Self::as_program(vmm) }
    }

    fn in_process() -> Self {
        let builder = Vm::builder().kernel("kernel").own_init(Some("initramfs".into()));
        let console = Vmm::Library.console();
        let builder = builder.command_line(format!("{console} {PARAMETERS} transport=vsock"));
        let builder = builder.memory(256 << 20).serial(Console::Null).vsock(Vsock::new(3));
        let prepared = builder.prepare().unwrap();
        let mut listener = prepared.vsock().unwrap().listen(PORT.into()).unwrap();
        let runtime = Rc::new(tokio::runtime::Builder::new_current_thread().build().unwrap());
        let accept = move || -> Box<dyn Stream> {
            let stream = runtime.block_on(listener.accept()).unwrap();
            Box::new(LibraryStream { stream, runtime: runtime.clone() })
        };
        let _resources = Box::new(prepared.start().unwrap());
        Self { meter: Meter::new(Vec::new()), listener: Box::new(accept), _resources }
    }

    fn as_program(vmm: Vmm) -> Self {
        let transport = if vmm == Vmm::Tcp { "tcp" } else { "vsock" };
        let mut address = SockAddr::unix(format!("vsock_{PORT}")).unwrap();
        let mut processes = Vec::new();
        match vmm {
            Vmm::Tcp => {
                shell("ip tuntap add bench mode tap; ip address add 10.9.0.1/24 dev bench");
                address = host_address(transport);
            }
            Vmm::VhostVsock => {
                address = host_address(transport);
            }
            Vmm::Stripped { optimizations, .. } => {
                let mut daemon = Command::new(in_memory(&env::current_exe().unwrap(), "program"));
                daemon.args([
                    stripped_daemon::ROLE,
                    &optimizations.to_string(),
                    "--socket=daemon",
                    "--no-sandbox",
                ]);
                processes.push(Daemon::start(daemon, "vsock"));
            }
            _ => {}
        }
        let listener = Socket::new(address.domain(), Type::STREAM, None).unwrap();
        listener.bind(&address).unwrap();
        listener.listen(128).unwrap();
        let parameters = format!("{} {PARAMETERS} transport={transport}", vmm.console());
        processes.push(Daemon::spawn(command(vmm, &parameters)));
        Self {
            meter: Meter::new(processes.iter().map(|process| process.child.id()).collect()),
            listener: Box::new(move || Box::new(Connection(listener.accept().unwrap().0))),
            // Reversed, so that the VMM is killed before its daemon.
            _resources: Box::new(processes.into_iter().rev().collect::<Vec<_>>()),
        }
    }
}

fn command(vmm: Vmm, parameters: &str) -> Command {
    const GUEST: &str = "--kernel kernel --initramfs initramfs --memory size=256M --console off";
    const VSOCK: &str = "--vsock cid=3,socket=vsock";
    let flags = match vmm {
        Vmm::Ringlet | Vmm::Library => format!("vm --no-sandbox {GUEST} {VSOCK} --cmdline"),
        Vmm::Tcp => format!("vm --no-sandbox {GUEST} --net tap=bench --cmdline"),
        Vmm::Stripped { ring, .. } => {
            format!(
                "vm --no-sandbox {GUEST} --vsock vhost_user=on,socket=daemon --ring {ring} --cmdline"
            )
        }
        Vmm::CloudHypervisor => format!("{GUEST} {VSOCK} --seccomp false --cmdline"),
        Vmm::Firecracker => "--no-api --no-seccomp --enable-pci --level Error --config-file".into(),
        Vmm::VhostVsock => "-machine q35 -accel kvm -cpu host -m 256 -nodefaults -display none \
            -device vhost-vsock-pci,guest-cid=3 -kernel kernel -initrd initramfs -append"
            .into(),
    };
    let last = if vmm == Vmm::Firecracker { firecracker_config(parameters) } else { parameters };
    let program = vmm.program().unwrap();
    // QEMU finds its firmware from its own path.
    let mut command =
        Command::new(if vmm == Vmm::VhostVsock { program } else { in_memory(&program, "vmm") });
    command.args(flags.split_whitespace()).arg(last).stdin(Stdio::null()).stdout(Stdio::null());
    command
}

fn firecracker_config(parameters: &str) -> &'static str {
    let mut config = ringlet_bench_support::vmm::firecracker_config(parameters, 256);
    config["vsock"] = serde_json::json!({"guest_cid": 3, "uds_path": "vsock"});
    fs::write("config", config.to_string()).unwrap();
    "config"
}
