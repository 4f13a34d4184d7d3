//! A KVM host that QEMU emulates, for machines without hardware virtualization.
//!
//! QEMU emulates a CPU with hardware virtualization. A distribution's kernel runs on that with its
//! ordinary KVM module, Ringlet's agent as init, and this machine's files as its root.

mod files;
mod machine;
mod qemu;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process;
use std::sync::Arc;
use std::time::Duration;

use command_fds::{CommandFdExt, FdMapping};
use files::FileServer;
use machine::Machine;
use qemu::Process;
use ringlet_agent::protocol::{
    FILES_PORT, MACHINE_PORT, Mount, MountSource, NETWORK_PORT, SERIAL_PORTS, Setup, Transport,
    VERSION,
};
use ringlet_kernel::{Architecture, Modules};
use ringlet_sys::sigxfsz;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::arch::layout::MIB;
use crate::arch::{Kernel, emulated_clock_parameters};
use crate::config::Source;
use crate::error::{Context, Error, Result, invalid};
use crate::guest::{self, Child, Command, Control};
use crate::kvm;
use crate::outcome::Outcome;
use crate::passt::{self, Passt, Relay};
use crate::vm::PreparedVm;

const DRIVERS: &[&str] = &["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "fuse?", "tun?"];
const VHOST_DRIVERS: &[&str] = &["vhost_net?", "vhost_vsock?"];
const IOMMU_DRIVERS: &[&str] = &["vfio_iommu_type1", "vfio_pci"];
const PARAMETERS: &str = "panic=-1 mitigations=off init_on_alloc=0";
const MIN_MEMORY: u64 = 256 * MIB;
const MAX_CPUS: u8 = 64;
/// Under QEMU 7.2, guests crash on a host with several CPUs. This is the first release known to work.
const FIRST_PARALLEL_QEMU: u32 = 10;

/// Configures an emulated KVM host, on which any command can use Ringlet or another VMM.
///
/// The host has no network, and this machine's files apart from `/dev`, `/proc` and
/// `/sys`. Commands are root there, but have only this process's access to the files.
#[derive(Clone, Debug)]
#[must_use]
pub struct Emulator {
    architecture: Architecture,
    /// The tree with another architecture's programs.
    sysroot: Option<PathBuf>,
    cpus: u32,
    memory: u64,
    instruction_time: bool,
    kernel: Option<PathBuf>,
    iommu: bool,
    qemu_arguments: Vec<OsString>,
}

impl Default for Emulator {
    fn default() -> Self {
        Self {
            architecture: Architecture::NATIVE,
            sysroot: None,
            cpus: 1,
            memory: 4096 * MIB,
            instruction_time: false,
            kernel: None,
            iommu: false,
            qemu_arguments: Vec::new(),
        }
    }
}

impl Emulator {
    /// An emulated host with one CPU and 4 GiB.
    pub fn new() -> Self {
        Self::default()
    }

    /// The host's CPUs, from 1 to 64. They run in parallel, so more than one takes QEMU 10 or later,
    /// and excludes [instruction time](Self::instruction_time).
    pub fn cpus(self, count: u32) -> Self {
        Self { cpus: count, ..self }
    }

    /// The host's memory in bytes, from 256 MiB up.
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: bytes, ..self }
    }

    /// Makes the host's clocks count one nanosecond for each instruction, for measurements that
    /// repeat. Time that the host spends idle is skipped.
    pub fn instruction_time(self, instruction_time: bool) -> Self {
        Self { instruction_time, ..self }
    }

    /// The host's kernel, such as that of [`build_host`](crate::kernel::build_host), in place of a
    /// distribution's. It needs KVM, on x86-64 `kvm_amd`, and virtio-pci, virtio-console, 9p over virtio and FUSE.
    pub fn kernel(self, path: impl Into<PathBuf>) -> Self {
        Self { kernel: Some(path.into()), ..self }
    }

    /// Emulates a host of another architecture, whose `/usr` is that in `sysroot`. This tree also has
    /// Ringlet's agent for the architecture as `init`, and a kernel with its modules.
    pub fn foreign(self, architecture: Architecture, sysroot: impl Into<PathBuf>) -> Self {
        Self { architecture, sysroot: Some(sysroot.into()), ..self }
    }

    /// Gives the host an IOMMU and the driver vfio-pci, so that it can pass devices through.
    pub fn iommu(self, iommu: bool) -> Self {
        Self { iommu, ..self }
    }

    /// Adds a word to QEMU's command line. `-device` and `edu` give the host a device, for example.
    pub fn qemu_argument(mut self, word: impl Into<OsString>) -> Self {
        self.qemu_arguments.push(word.into());
        self
    }

    /// QEMU's version, if it is installed.
    pub fn version() -> Result<String> {
        Self::new().qemu_version()
    }

    fn machine(&self) -> &'static Machine {
        Machine::of(self.architecture)
    }

    fn qemu_version(&self) -> Result<String> {
        let output = process::Command::new(self.machine().qemu).arg("--version").output();
        let output = output.map_err(|source| self.no_qemu(source))?;
        Ok(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().into())
    }

    fn no_qemu(&self, source: io::Error) -> Error {
        let Machine { qemu, package, .. } = self.machine();
        match source.kind() {
            io::ErrorKind::NotFound if self.architecture == Architecture::NATIVE => {
                Error::NoEmulator
            }
            io::ErrorKind::NotFound => {
                Error::Config(format!("such a host takes {qemu}; on Debian, install {package}"))
            }
            _ => Error::System { task: "start QEMU", source },
        }
    }

    /// Boots the host.
    pub fn start(&self) -> Result<EmulatedHost> {
        self.boot(None, VHOST_DRIVERS, None)
    }

    /// Boots a host on which a copy of `vm` is to run instead. If `vm` has a
    /// [user network](crate::Network::user), the copy gets it, with its published ports.
    pub fn start_for(&self, vm: &PreparedVm) -> Result<EmulatedHost> {
        self.start_with_port(vm, None)
    }

    /// Like [`start_for`](Self::start_for). The socket becomes the host's [`MACHINE_PORT`].
    pub(crate) fn start_with_port(
        &self,
        vm: &PreparedVm,
        machine_port: Option<UnixStream>,
    ) -> Result<EmulatedHost> {
        let mut shared = vm.config.shares.iter().filter_map(|share| share.path.as_deref());
        if let Some(socket) =
            shared.find(|path| path.metadata().is_ok_and(|file| file.file_type().is_socket()))
        {
            invalid!("an emulated host can't reach the socket {socket:?}; sharing one takes KVM");
        }
        self.boot(Some(vm), &[], machine_port)
    }

    fn check(&self) -> Result<()> {
        if self.memory < MIN_MEMORY {
            invalid!("an emulated host needs at least 256 MiB of memory");
        }
        if !(1..=MAX_CPUS.into()).contains(&self.cpus) {
            invalid!("an emulated host has 1 to {MAX_CPUS} CPUs");
        }
        if self.iommu && self.machine().iommu.is_none() {
            invalid!("an emulated {} host has no IOMMU", self.architecture.name());
        }
        if self.architecture == Architecture::X86_64 && Architecture::NATIVE != Architecture::X86_64
        {
            invalid!("only an x86-64 machine can emulate an x86-64 host");
        }
        if self.cpus == 1 {
            return Ok(());
        }
        if self.instruction_time {
            invalid!("QEMU counts instructions only on one CPU; leave out one or the other");
        }
        let version = self.qemu_version()?;
        let major = version.split_once("version ").and_then(|(_, rest)| rest.split('.').next());
        if major.and_then(|major| major.parse().ok()) < Some(FIRST_PARALLEL_QEMU) {
            invalid!(
                "a host with several CPUs takes QEMU {FIRST_PARALLEL_QEMU} or later, and this is \
                 {version:?}; put a later {} first on PATH (Debian 12 has one in bookworm-backports)",
                self.machine().qemu
            );
        }
        Ok(())
    }

    fn find_kernel(&self, drivers: &[&str]) -> Result<PathBuf> {
        match (&self.kernel, &self.sysroot) {
            (Some(path), None) => {
                Kernel::new(path, Source::from_path(path).open()).map(|_| path.clone())
            }
            (Some(path), Some(_)) => {
                File::open(path).map(|_| path.clone()).map_err(Error::unusable("the kernel", path))
            }
            (None, None) => Ok(ringlet_kernel::distribution(drivers)?),
            (None, Some(sysroot)) => {
                match ringlet_kernel::distribution_in(sysroot, self.architecture, drivers) {
                    Some(kernel) => Ok(kernel),
                    None => invalid!(
                        "{sysroot:?} has no kernel for {} with KVM and 9p; unpack one there",
                        self.architecture.name()
                    ),
                }
            }
        }
    }

    fn kernel_parameters(&self) -> String {
        let machine = self.machine();
        let mut words = format!("{} {PARAMETERS}", machine.kernel_parameters);
        if self.architecture == Architecture::NATIVE {
            words += &format!(" {}", emulated_clock_parameters(self.instruction_time));
        }
        if self.cpus > 1 || self.instruction_time {
            words += &format!(" {}", machine.interrupted_parameters);
        }
        words
    }

    fn boot(
        &self,
        vm: Option<&PreparedVm>,
        more_drivers: &[&str],
        machine_port: Option<UnixStream>,
    ) -> Result<EmulatedHost> {
        self.check()?;
        let drivers = [
            DRIVERS,
            &[self.machine().kvm_driver],
            more_drivers,
            if self.iommu { IOMMU_DRIVERS } else { &[] },
        ]
        .concat();
        let kernel = self.find_kernel(&drivers)?;
        // Shared mappings need a cache, and this mode caches no names or attributes.
        let root = mount_9p("root", "mmap");
        let passt = vm.and_then(PreparedVm::passt);
        let mut setup = Setup::new(Transport::SerialPorts, root);
        if self.sysroot.is_some() {
            setup.mounts.push((MountSource::FileSystem(mount_9p("usr", "loose")), "/usr".into()));
        }
        setup.linked_ports.extend(passt.map(|_| NETWORK_PORT.into()));
        setup.linked_ports.extend(machine_port.as_ref().map(|_| MACHINE_PORT.into()));
        // In instruction time, FUSE over a serial port would count in each measurement.
        let server = (!self.instruction_time).then(FileServer::start);
        let (_server, their_files) =
            server.transpose().context("serve this machine's files")?.unzip();
        if _server.is_some() {
            let shares = vm.iter().flat_map(|vm| &vm.config.shares);
            setup.served = files::directories(shares.flat_map(|share| share.path.as_deref()));
        }
        let initramfs = guest::initramfs(&setup, Modules::of(&kernel).as_ref(), &drivers)?;
        let foreign_agent = self.sysroot.as_deref().map(pack_init).transpose()?;
        let agent = foreign_agent.as_deref().unwrap_or(initramfs.0);
        let initramfs = in_memfd(&[agent, &initramfs.1]).context("make the initramfs")?;
        let pair = || UnixStream::pair().context("connect to the emulator");
        let (control, their_control) = pair()?;
        let (connection, their_connection) = pair()?;

        // Any program on the emulated host can write to the port, so its frames are checked here too.
        let relay = |passt: &Passt| Relay::start(passt.socket()?, passt::egress_filter(), None);
        let network = passt.map(relay).transpose().context("connect to the emulator")?;
        let (_relay, their_network) = network.unzip();

        let mut ports =
            Vec::from_iter(SERIAL_PORTS.into_iter().zip([their_control, their_connection]));
        ports.extend(their_network.map(|socket| (NETWORK_PORT, socket)));
        ports.extend(machine_port.map(|socket| (MACHINE_PORT, socket)));
        ports.extend(their_files.map(|socket| (FILES_PORT, socket)));
        let outcome = Arc::<Outcome>::default();
        // QEMU 7.2 can miss an interrupt that comes just as a nested guest exits. If it was
        // the timer's, the host hangs until another comes. That can't happen in instruction time,
        // where timers run on the CPU's own thread.
        let wakeup_interval = (!self.instruction_time).then_some(Duration::from_secs(1));
        let process =
            Process::start(self.qemu(&kernel, initramfs, ports), wakeup_interval, outcome.clone());
        let process = process.map_err(|source| self.no_qemu(source))?;
        let control = Control::wait_for_boot(control, self.cpus as u8, outcome.clone())?;
        Ok(EmulatedHost {
            control,
            connection: Some(connection),
            outcome,
            _process: process,
            _relay,
            _server,
        })
    }

    /// `ports` are the names and the sockets of the serial ports.
    fn qemu(
        &self,
        kernel: &Path,
        initramfs: File,
        ports: Vec<(&str, UnixStream)>,
    ) -> process::Command {
        let machine = self.machine();
        let mut qemu = process::Command::new(machine.qemu);
        let accelerator = if self.cpus == 1 { "tcg,thread=single" } else { "tcg,thread=multi" };
        qemu.args([
            "-machine",
            machine.board,
            "-accel",
            accelerator,
            "-smp",
            &self.cpus.to_string(),
        ]);
        qemu.args(["-cpu", machine.cpu, "-m", &(self.memory / MIB).to_string()]);
        qemu.args(["-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"]);
        qemu.args(["-serial", "stdio", "-initrd", "/proc/self/fd/3", "-kernel"]).arg(kernel);
        qemu.args(["-append", &self.kernel_parameters()]);
        if let Some(iommu) = machine.iommu.filter(|_| self.iommu) {
            qemu.args(["-device", iommu]);
        }
        // QEMU 7.2 drops the memory barriers of a single CPU. Event indexes need those
        // barriers, or a notification is lost now and then, and the host hangs.
        qemu.args(["-global", "virtio-device.event_idx=off"]);
        qemu.args(["-virtfs", "local,path=/,mount_tag=root,security_model=none,multidevs=remap"]);
        if let Some(sysroot) = &self.sysroot {
            // QEMU ends a value at a single comma.
            let path = sysroot.join("usr").to_string_lossy().replace(',', ",,");
            qemu.args([
                "-virtfs",
                &format!("local,path={path},mount_tag=usr,security_model=none,readonly=on"),
            ]);
        }
        qemu.args(["-device", "virtio-serial-pci"]);
        let mut files = vec![OwnedFd::from(initramfs)];
        for (fd, (name, socket)) in (4..).zip(ports) {
            files.push(socket.into());
            qemu.args(["-chardev", &format!("socket,id={name},fd={fd}")]);
            qemu.args(["-device", &format!("virtserialport,chardev={name},name={name}")]);
        }
        if self.instruction_time {
            qemu.args(["-icount", "shift=0,sleep=off"]);
        }
        qemu.args(&self.qemu_arguments);
        let files = (3..).zip(files).map(|(child_fd, parent_fd)| FdMapping { parent_fd, child_fd });
        qemu.fd_mappings(files.collect()).expect("the numbers differ");
        qemu
    }
}

fn mount_9p(tag: &str, cache: &str) -> Mount {
    let options = format!("trans=virtio,version=9p2000.L,msize=512000,cache={cache}");
    Mount { source: tag.into(), fs_type: "9p".into(), options, read_only: false }
}

fn in_memfd(parts: &[&[u8]]) -> io::Result<File> {
    let mut file = File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?);
    sigxfsz::blocked_during(|| parts.iter().try_for_each(|part| file.write_all(part)))?;
    Ok(file)
}

/// An archive with the sysroot's agent.
fn pack_init(sysroot: &Path) -> Result<Vec<u8>> {
    let path = sysroot.join("init");
    let pack = || {
        let agent = std::fs::read(&path)?;
        let mut entry = cpio::NewcBuilder::new("init")
            .mode(libc::S_IFREG | 0o755)
            .write(Vec::new(), agent.len() as u32);
        entry.write_all(&agent)?;
        cpio::newc::trailer(entry.finish()?)
    };
    pack().map_err(Error::unusable("the agent", &path))
}

/// A running emulated host. Dropping it is like pulling the plug.
pub struct EmulatedHost {
    control: Control,
    connection: Option<UnixStream>,
    outcome: Arc<Outcome>,
    _process: Process,
    _relay: Option<Relay>,
    _server: Option<FileServer>,
}

impl EmulatedHost {
    /// Starts the host's one command. Streams that were not set are inherited.
    pub fn spawn(&mut self, command: &Command) -> Result<Child> {
        let Some(connection) = self.connection.take() else {
            invalid!("an emulated host runs only one command");
        };
        if command.user_name.is_some() || command.directory_to_create().is_some() {
            invalid!("an emulated host looks up no user, and makes no working directory");
        }
        // The emulated host has KVM, even if the variable has turned it off on this machine.
        let mut command = command.clone();
        command.env_remove(kvm::OVERRIDE_VARIABLE);
        if let (uid @ 1.., gid) = crate::host::user_ids() {
            command.env(crate::host::OUTER_IDS_VARIABLE, format!("{uid}:{gid}"));
        }
        if self._relay.is_some() && passt::has_ipv6() {
            command.env(passt::OUTER_IPV6_VARIABLE, "1");
        }
        Child::start(&command, false, connection, VERSION, self.outcome.clone())
    }

    /// Kills the host's processes, writes out their files, and ends it.
    pub fn shutdown(self) -> Result<()> {
        self.control.quiesce()
    }
}
