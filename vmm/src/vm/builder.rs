//! The library's way to configure a VM.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::handle::Vm;
use super::prepare::PreparedVm;
use crate::arch::Topology;
use crate::config::{
    Balloon, Console, CoreScheduling, Disk, HugePages, Latency, Network, Passthrough, Platform,
    Pmem, RateLimit, RateLimitGroup, Ring, Root, ScratchDisk, Share, Source, Tmpfs, Transport,
    VmConfig, Vsock,
};
use crate::error::{Error, Result, chain};
use crate::migration::{Incoming, MigrationListener};
use crate::snapshot::Snapshot;

/// Configures a VM. Nothing is checked or opened until the VM is prepared or started.
///
/// By default the VM has one vCPU and 512 MiB, and runs [`Command`](crate::Command)s in
/// [`Root::Host`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct VmBuilder {
    pub(crate) config: VmConfig,
    pub(crate) origin: Origin,
}

/// How the guest comes to be running.
#[derive(Clone, Debug, Default)]
pub(crate) enum Origin {
    #[default]
    Boot,
    /// From the warm-start cache if that has a snapshot, and otherwise by a boot that fills the cache.
    Warm,
    Snapshot(Arc<Snapshot>),
    Migration(Arc<Incoming>),
}

impl Origin {
    /// Tells the sender of a migration why its guest can't run here.
    pub(crate) fn refuse(&self, error: &Error) {
        if let Self::Migration(incoming) = self {
            incoming.refuse(error);
        }
    }
}

impl VmBuilder {
    /// A builder that boots a VM with this config.
    pub(crate) fn with_config(config: VmConfig) -> Self {
        Self { config, origin: Origin::Boot }
    }

    /// Whether the guest boots, instead of being restored.
    pub(crate) fn boots(&self) -> bool {
        matches!(self.origin, Origin::Boot)
    }

    /// A builder that restores the [snapshot](Vm::snapshot) in `directory`, which is opened and
    /// checked now. All VMs that start from one snapshot share its memory, copy-on-write.
    ///
    /// You may change what the guest can't notice, such as a socket's path. If you add disks, pmem,
    /// shares or networks, they replace all of the snapshot's devices of that kind.
    pub fn from_snapshot(directory: impl AsRef<Path>) -> Result<Self> {
        let snapshot: Snapshot = Snapshot::open(directory.as_ref())?;
        let config = snapshot.config().without_device_lists();
        Ok(Self { config, origin: Origin::Snapshot(snapshot.into()) })
    }

    /// Waits until a VM is [migrated](Vm::migrate) to `listener`, and returns a builder for it, which you
    /// may change like [a snapshot's](Self::from_snapshot).
    ///
    /// [`prepare`](Self::prepare) then receives the guest's memory, and returns when the guest is stopped, so
    /// start it at once. If either fails, or the builder is dropped, the guest stays with its sender.
    pub fn from_migration(listener: &MigrationListener) -> Result<Self> {
        let incoming = Incoming::accept(listener)?;
        let config = incoming.offer.config.clone().without_device_lists();
        Ok(Self { config, origin: Origin::Migration(incoming.into()) })
    }

    /// Skips the boot, by restoring a snapshot from Ringlet's cache. The first start makes that
    /// snapshot, and so does the first after a change to the config, the kernel or the root. This
    /// has no effect on a VM [from a snapshot](Self::from_snapshot).
    pub fn warm(mut self, warm: bool) -> Self {
        if matches!(self.origin, Origin::Boot | Origin::Warm) {
            self.origin = if warm { Origin::Warm } else { Origin::Boot };
        }
        self
    }

    /// The number of vCPUs, from 1 to 254.
    pub fn cpus(mut self, count: u32) -> Self {
        self.config.cpus.count = count;
        self
    }

    /// Lets the number of vCPUs be [changed](Vm::resize_cpus), up to `count`.
    pub fn max_cpus(mut self, count: u32) -> Self {
        self.config.cpus.max_count = Some(count);
        self
    }

    /// Groups all possible vCPUs: so many threads in a core, cores in a die, and dies in a package.
    pub fn topology(mut self, threads: u8, cores: u8, dies: u8, packages: u8) -> Self {
        self.config.cpus.topology = Some(Topology { threads, cores, dies, packages });
        self
    }

    /// What may share a host core with a vCPU.
    pub fn core_scheduling(mut self, mode: CoreScheduling) -> Self {
        self.config.cpus.core_scheduling = mode;
        self
    }

    /// Pins a vCPU to these CPUs of the host. vCPUs and CPUs are numbered from 0.
    pub fn pin(mut self, vcpu: u32, host_cpus: impl IntoIterator<Item = usize>) -> Self {
        self.config.cpus.affinity.insert(vcpu, host_cpus.into_iter().collect());
        self
    }

    /// The longest that an idle vCPU polls for an interrupt before it sleeps, up to a second. The
    /// default is the host's `halt_poll_ns`.
    pub fn halt_polling(mut self, limit: Duration) -> Self {
        self.config.cpus.halt_polling = Some(limit);
        self
    }

    /// Whether idle vCPUs keep their host CPUs, in order to wake sooner.
    pub fn latency(mut self, latency: Latency) -> Self {
        self.config.cpus.latency = latency;
        self
    }

    /// The size of guest RAM in bytes: whole MiB, from 64 MiB to 1 TiB. The host allocates a page
    /// only when the guest first touches it.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.config.memory.size = bytes;
        self
    }

    /// Lets up to `bytes` be [added](Vm::resize_memory) to guest RAM through virtio-mem, and taken
    /// away again. This is a multiple of 128 MiB.
    pub fn hotplug_memory(mut self, bytes: u64) -> Self {
        self.config.memory.hotplug_size = Some(bytes);
        self
    }

    /// Backs guest RAM with a memfd that other processes can map, instead of private pages. By
    /// default, RAM is shared if the VM has a vhost-user device.
    pub fn shared_memory(mut self, shared: bool) -> Self {
        self.config.memory.shared = Some(shared);
        self
    }

    /// The host pages that back guest RAM.
    pub fn huge_pages(mut self, pages: HugePages) -> Self {
        self.config.memory.set_huge_pages(pages);
        self
    }

    /// How the guest reaches its devices. The default is PCI, except that Ringlet's kernel gets
    /// virtio-mmio if it takes commands and has no hotplug, disk, pmem, share, network, vsock of
    /// yours or device of the host.
    pub fn transport(mut self, transport: Transport) -> Self {
        self.config.transport = Some(transport);
        self
    }

    /// The virtqueue layout.
    pub fn ring(mut self, ring: Ring) -> Self {
        self.config.ring = ring;
        self
    }

    /// A vmlinux or bzImage. The default is Ringlet's kernel if it is
    /// [built](crate::kernel::built), and else a [distribution's](crate::kernel::distribution).
    pub fn kernel(mut self, path: impl Into<PathBuf>) -> Self {
        self.config.payload.kernel = Some(Source::from_path(path));
        self
    }

    /// Like [`kernel`](Self::kernel), for an open file.
    pub fn kernel_fd(mut self, file: impl Into<OwnedFd>) -> Self {
        self.config.payload.kernel = Some(Source::from_fd(file));
        self
    }

    /// Boots a disk through firmware with a PVH entry point, such as EDK2's `CLOUDHV.fd`. The guest
    /// then has [its own init](Self::own_init).
    pub fn firmware(mut self, path: impl Into<PathBuf>) -> Self {
        self.config.root = None;
        self.config.payload.firmware = Some(Source::from_path(path));
        self
    }

    /// What the guest reads about its machine in SMBIOS.
    pub fn platform(mut self, platform: Platform) -> Self {
        self.config.platform = Some(platform);
        self
    }

    /// Gives the guest a watchdog timer. Once the guest has started that, it must feed it or be reset.
    pub fn watchdog(mut self, watchdog: bool) -> Self {
        self.config.watchdog = watchdog;
        self
    }

    /// Defines a limit that devices join by its `id`. Its disks share one budget, and its networks
    /// one for each direction.
    pub fn rate_limit_group(mut self, id: impl Into<String>, limit: RateLimit) -> Self {
        self.config.rate_limit_groups.push(RateLimitGroup { id: id.into(), limit });
        self
    }

    /// Parameters for the kernel. They follow Ringlet's own, and so override them.
    pub fn command_line(mut self, parameters: impl Into<String>) -> Self {
        self.config.payload.command_line = parameters.into();
        self
    }

    /// Runs commands in `root`. This undoes [`own_init`](Self::own_init).
    pub fn root(mut self, root: Root) -> Self {
        self.config.root = Some(root);
        self.config.payload.initramfs = None;
        self
    }

    /// How much commands can write to the root, by default 16 GiB: whole MiB from 64 MiB to 1 TiB. The
    /// writes go to a sparse file with no name, in `$TMPDIR` or else in `/var/tmp`.
    ///
    /// With 0 there is no such scratch disk, and writes may take half of guest RAM. That is the default
    /// where no such file can be made, and with [`hotplug`](Self::hotplug), since the scratch disk would
    /// take the name of the first added disk.
    pub fn disk_size(mut self, bytes: u64) -> Self {
        self.config.scratch = ScratchDisk::with_size(bytes);
        self
    }

    /// The guest's host name, by default `ringlet`.
    pub fn hostname(mut self, name: impl Into<String>) -> Self {
        self.config.guest.hostname = Some(name.into());
        self
    }

    /// Mounts a tmpfs in the guest, with the `options` of `mount(8)`, such as `size=64M,noexec`.
    pub fn tmpfs(mut self, mount_point: impl Into<PathBuf>, options: impl Into<String>) -> Self {
        self.config.guest.tmpfs.push(Tmpfs::new(mount_point.into(), options.into()));
        self
    }

    /// Boots the guest's own init, from `initramfs` or from a disk that the command line names.
    /// Such a VM takes no commands, and boots again when the guest resets.
    pub fn own_init(mut self, initramfs: Option<PathBuf>) -> Self {
        self.config.root = None;
        self.config.payload.initramfs = initramfs.map(Source::from_path);
        self
    }

    /// Like [`own_init`](Self::own_init), for an open initramfs.
    pub fn own_init_fd(mut self, initramfs: impl Into<OwnedFd>) -> Self {
        self.config.root = None;
        self.config.payload.initramfs = Some(Source::from_fd(initramfs));
        self
    }

    /// Lets devices be [added](Vm::add_device) and removed later. The boot then takes a little longer.
    /// [`Transport::Mmio`] has no hotplug.
    pub fn hotplug(mut self, hotplug: bool) -> Self {
        self.config.hotplug = hotplug;
        self
    }

    /// Confines each of the VM's threads to the system calls of its role, and each share's threads
    /// to its directory. This is on by default. Your own threads stay as they are, unless you
    /// [confine them too](PreparedVm::confine_process).
    pub fn sandbox(mut self, sandbox: bool) -> Self {
        self.config.sandbox = sandbox;
        self
    }

    /// Adds a disk. The guest numbers disks in this order.
    pub fn disk(mut self, disk: Disk) -> Self {
        self.config.disks.push(disk);
        self
    }

    /// Adds persistent memory. The guest numbers these devices in this order.
    pub fn pmem(mut self, pmem: Pmem) -> Self {
        self.config.pmem.push(pmem);
        self
    }

    /// Sets the balloon. Without a balloon, the guest keeps all the memory that it has ever touched.
    pub fn balloon(mut self, balloon: Balloon) -> Self {
        self.config.balloon = Some(balloon);
        self
    }

    /// Adds a shared directory.
    pub fn share(mut self, share: Share) -> Self {
        self.config.shares.push(share);
        self
    }

    /// Adds a network card. Without a card, the guest has no network.
    pub fn network(mut self, network: Network) -> Self {
        self.config.networks.push(network);
        self
    }

    /// Sets the vsock device. A VM that takes commands has one anyway.
    pub fn vsock(mut self, vsock: Vsock) -> Self {
        self.config.vsock = Some(vsock);
        self
    }

    /// Adds a PCI device of the host.
    pub fn passthrough(mut self, device: Passthrough) -> Self {
        self.config.passthrough.push(device);
        self
    }

    /// Whether the guest has an entropy device, as it does by default.
    pub fn rng(mut self, enabled: bool) -> Self {
        self.config.rng.enabled = enabled;
        self
    }

    /// The file that the entropy device reads, by default `/dev/urandom`.
    pub fn entropy_source(mut self, path: impl Into<PathBuf>) -> Self {
        self.config.rng.source = Source::from_path(path);
        self
    }

    /// The host's end of the serial port, [`ttyS0` or `ttyAMA0`](crate::host::SERIAL_PORT).
    pub fn serial(mut self, serial: Console) -> Self {
        self.config.serial = serial;
        self
    }

    /// The host's end of the virtio console, `hvc0`. If both it and the serial port are
    /// [`Console::Stdio`], input goes to the port that the command line's last `console=` names, or
    /// else to the serial port.
    pub fn console(mut self, console: Console) -> Self {
        self.config.console = console;
        self
    }

    /// Checks all that can be checked without opening a file, and gives each device its id.
    /// [`prepare`](Self::prepare) does this too, so call it only to find mistakes sooner.
    pub fn checked(mut self) -> Result<Self> {
        self.config.check()?;
        self.config.assign_ids()?;
        Ok(self)
    }

    /// Does all that needs no KVM: checks the config, opens and locks the files, and loads the
    /// kernel.
    pub fn prepare(self) -> Result<PreparedVm> {
        if let Origin::Migration(_) = self.origin {
            return PreparedVm::new(self.config, self.origin.clone())
                .inspect_err(|error| self.origin.refuse(error));
        }
        // A VM needs nothing writable on the host, unless a disk size is asked for.
        let is_disk_optional = self.config.scratch_disk().is_some_and(|disk| disk.is_default);
        let without_disk = is_disk_optional.then(|| self.clone().disk_size(0));
        match (PreparedVm::new(self.config, self.origin), without_disk) {
            (Err(error @ Error::TemporaryDisk { .. }), Some(builder)) => {
                tracing::debug!("writes to the root stay in guest RAM: {}", chain(&error));
                builder.prepare()
            }
            (result, _) => result,
        }
    }

    /// Prepares and starts the VM. A VM that takes commands is ready for them on return.
    pub fn start(self) -> Result<Vm> {
        self.prepare()?.start()
    }
}
