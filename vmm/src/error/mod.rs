//! The library's error type.

mod ioctl;
mod kvm;

use std::ffi::OsString;
use std::io;
use std::net::SocketAddrV4;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use ioctl::{IoctlContext, IoctlError};
pub use kvm::KvmError;

use crate::exit::Exit;

/// The result of the library's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Print the chain of [`source`](std::error::Error::source)s to see every cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's documentation covers its fields")]
pub enum Error {
    /// The configuration can't work, for the reason given.
    #[error("{0}")]
    Config(String),

    /// The file at `path` can't serve as `role`, such as "the kernel".
    #[error("can't use {} as {role}", path.display())]
    #[non_exhaustive]
    File { role: &'static str, path: PathBuf, source: io::Error },

    /// This host can't run guests. An [`Emulator`](crate::Emulator) can.
    #[error(transparent)]
    Kvm(#[from] KvmError),

    /// No kernel could be found, or the kernel lacks a driver.
    #[error(transparent)]
    Kernel(#[from] ringlet_kernel::Error),

    /// The host doesn't give the guest its `bytes` of memory.
    #[error(
        "can't allocate {} MiB for the guest; ask for less, or raise `{}`",
        bytes >> 20,
        memory_limit(source)
    )]
    #[non_exhaustive]
    Memory { bytes: u64, source: io::Error },

    /// The host's pool doesn't have this many huge `pages`.
    #[error("the host lacks {pages} free huge pages of 2 MiB; add them to vm.nr_hugepages")]
    #[non_exhaustive]
    HugePages { pages: u64, source: io::Error },

    /// QEMU, which emulates a KVM host, is not installed.
    #[cfg_attr(
        target_arch = "aarch64",
        error(
            "emulating a KVM host takes qemu-system-aarch64; on Debian, install qemu-system-arm"
        )
    )]
    #[cfg_attr(
        target_arch = "x86_64",
        error("emulating a KVM host takes qemu-system-x86_64; on Debian, install qemu-system-x86")
    )]
    NoEmulator,

    /// `passt`, which a user network needs, is not installed.
    #[error("a network without privilege takes the program passt; on Debian, install passt")]
    NoPasst,

    /// The host's `address` can't be forwarded to the guest.
    #[error("can't publish {address}; choose another port or address")]
    #[non_exhaustive]
    Publish { address: SocketAddrV4, source: io::Error },

    /// The `tap`, given by name or by file descriptor, can't be used.
    #[error("can't use {tap} as a tap")]
    #[non_exhaustive]
    Tap { tap: String, source: io::Error },

    /// The host's `device` can't be given to the guest.
    #[error("can't pass {device} through")]
    #[non_exhaustive]
    Passthrough { device: String, source: io::Error },

    /// The VM was stopped, because the vhost-user daemon at `socket` exited and didn't come back.
    #[error("stopped the VM, which lost the daemon at {}", socket.display())]
    #[non_exhaustive]
    DaemonLost { socket: PathBuf, source: io::Error },

    /// The VM was stopped, because the host can't provide all of the pmem image at `path`.
    #[error("stopped the VM, which lost a part of {}", path.display())]
    #[non_exhaustive]
    ImageLost { path: PathBuf, source: io::Error },

    /// No temporary disk can be made in `directory`.
    #[error("can't make a temporary disk in {}; set TMPDIR to another directory, or the disk size to 0", directory.display())]
    #[non_exhaustive]
    TemporaryDisk { directory: PathBuf, source: io::Error },

    /// The VM was stopped, because `directory` has no room for what the guest wrote to its root.
    #[error(
        "stopped the VM, since the host has no room for its disk in {}; free some space there",
        directory.display()
    )]
    #[non_exhaustive]
    HostFull { directory: PathBuf, source: io::Error },

    /// The guest didn't answer the balloon's request for statistics.
    #[error("the guest gives no statistics; its kernel needs the driver virtio_balloon")]
    NoStatistics,

    /// The call needs the guest, which is paused.
    #[error("the VM is paused; resume it first")]
    Paused,

    /// The VM has no device `id` that could be removed. `known` lists the removable devices.
    #[error("there is no device {id:?}; the VM has {known:?}")]
    #[non_exhaustive]
    NoDevice { id: String, known: Vec<String> },

    /// The guest has not yet ejected the device `id`.
    #[error("the guest still has {id:?}, which goes once it lets go; its kernel needs PCI hotplug")]
    #[non_exhaustive]
    DeviceKept { id: String },

    /// No snapshot was made in `directory`. The VM and any earlier snapshot are as they were.
    #[error("can't save the VM in {}", directory.display())]
    #[non_exhaustive]
    Save { directory: PathBuf, source: io::Error },

    /// The snapshot in `directory` is damaged, or doesn't suit this host or these devices.
    #[error("can't restore the snapshot in {}", directory.display())]
    #[non_exhaustive]
    Restore { directory: PathBuf, source: io::Error },

    /// The migration to `destination` has failed, and the VM goes on here.
    #[error("can't migrate to {destination}")]
    #[non_exhaustive]
    SendMigration { destination: String, source: io::Error },

    /// The migration to `destination` has failed, and the VM is paused, since it may be running there.
    #[error(
        "the VM stays paused here, since it may be running at {destination}; if it is, stop this one, \
         and otherwise resume it"
    )]
    #[non_exhaustive]
    MigrationUnconfirmed { destination: String, source: io::Error },

    /// No VM has arrived. Its sender still has it.
    #[error("can't receive the VM")]
    #[non_exhaustive]
    ReceiveMigration { source: io::Error },

    /// The call would change a VM that is migrating.
    #[error("the VM is migrating; wait for the end of that, or cancel it")]
    Migrating,

    /// A file could not be copied into or out of the guest. The `source` names it.
    #[error("can't copy")]
    #[non_exhaustive]
    Copy { source: io::Error },

    /// The machine `name` can't be used for `task`, such as "start".
    #[error("can't {task} the machine {name:?}")]
    #[non_exhaustive]
    Machine { name: String, task: &'static str, source: io::Error },

    /// No machine has this `name`.
    #[error("there is no machine {name:?}; `ringlet ps` lists those that there are")]
    #[non_exhaustive]
    NoMachine { name: String },

    /// A machine has this `name` already.
    #[error(
        "the name {name:?} is in use; go back to that machine with `ringlet start {name}`, remove it \
         with `ringlet rm {name}`, or choose another name"
    )]
    #[non_exhaustive]
    NameInUse { name: String },

    /// The call needs the machine `name` to be stopped.
    #[error("the machine {name:?} is running; stop it first with `ringlet stop {name}`")]
    #[non_exhaustive]
    MachineRunning { name: String },

    /// The call needs the machine `name` to be running.
    #[error("the machine {name:?} has stopped; start it with `ringlet start {name}`")]
    #[non_exhaustive]
    MachineStopped { name: String },

    /// No change was applied, because the host has changed these `paths` too.
    #[error(
        "nothing was applied, since the host may have changes to {} of the files that the guest never \
         saw, such as {:?}; compare them with `ringlet diff --patch`, and replace them with --force",
        paths.len(),
        paths.first().map_or(Path::new(""), PathBuf::as_path)
    )]
    #[non_exhaustive]
    Conflicts { paths: Vec<PathBuf> },

    /// A system call failed during `task`.
    #[error("can't {task}")]
    #[non_exhaustive]
    System { task: &'static str, source: io::Error },

    /// KVM could not keep running the vCPU `index`, whose instruction pointer was `address`.
    #[error("vCPU {index} stopped at {address:#x}: {reason}")]
    #[non_exhaustive]
    Vcpu { index: u8, address: u64, reason: String },

    /// The VM was stopped, because its `thread` panicked with this `message`.
    #[error("stopped the VM, whose thread {thread} panicked ({message}); this is a bug in Ringlet")]
    #[non_exhaustive]
    ThreadPanicked { thread: String, message: String },

    /// The VM had failed earlier, with this error.
    #[error(transparent)]
    Failed(Arc<Error>),

    /// The guest ended while it had work to do. `log` is the end of its kernel's log.
    #[error("{exit}{}", show_log(log))]
    #[non_exhaustive]
    GuestEnded { exit: Exit, log: String },

    /// The guest's init stopped answering. `log` is the end of the kernel's log.
    #[error("the guest's init doesn't answer{}", show_log(log))]
    #[non_exhaustive]
    GuestSilent { log: String },

    /// The guest could not do something, such as mount a share, for the reason given.
    #[error("in the guest: {0}")]
    Guest(String),

    /// The guest can't execute `program`. The `source` is `NotFound` if there is none.
    #[error("can't run {}", program.display())]
    #[non_exhaustive]
    Spawn { program: OsString, source: io::Error },
}

/// Shared memory is a memfd, so the limit on file sizes applies to it.
fn memory_limit(cause: &io::Error) -> &'static str {
    if cause.kind() == io::ErrorKind::FileTooLarge { "ulimit -f" } else { "ulimit -v" }
}

fn show_log(log: &str) -> String {
    if log.is_empty() { String::new() } else { format!("; its kernel log ends:\n{log}") }
}

impl Error {
    /// For `map_err`, like the next two.
    pub(crate) fn unusable(role: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::File { role, path: path.into(), source }
    }

    pub(crate) fn passing_through(device: impl ToString) -> impl Fn(io::Error) -> Self {
        move |source| Self::Passthrough { device: device.to_string(), source }
    }

    pub(crate) fn receiving(source: io::Error) -> Self {
        Self::ReceiveMigration { source }
    }

    pub(crate) fn restoring(directory: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Restore { directory: directory.into(), source }
    }
}

/// An error and its causes, for the log.
pub(crate) fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |cause| cause.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// Turns a failed system call into an [`Error::System`].
pub(crate) trait Context<T> {
    /// `task` completes the message "can't ...".
    fn context(self, task: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, task: &'static str) -> Result<T> {
        self.map_err(|source| Error::System { task, source: source.into() })
    }
}

/// Returns an [`Error::Config`] with a formatted message.
macro_rules! invalid {
    ($($message:tt)*) => {
        return Err($crate::error::Error::Config(format!($($message)*)))
    };
}
pub(crate) use invalid;
