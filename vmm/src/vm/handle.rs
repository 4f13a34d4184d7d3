//! The handle of a running VM.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_devices::balloon;
use ringlet_devices::console::TerminalSize;
use ringlet_devices::mem::Mem;
use ringlet_sys::sigxfsz;

use super::builder::VmBuilder;
use super::events::Events;
use super::statistics::MemoryStatistics;
use super::supervisor::{Reply, Request, SharedState};
use super::thread_scope::ThreadScope;
use super::vsock::VsockConnector;
use crate::config::Balloon;
use crate::device_manager::RateLimiters;
use crate::error::{Context, Error, Result, invalid};
use crate::exit::Exit;
use crate::guest::{Control, ModuleServer};
use crate::kvm::Counters;
use crate::memory::{OnWrite, PageProtection, ProtectedWrite, WriteProtection};
use crate::snapshot::Writer;
use crate::snapshot::images::Purpose;

const STATS_TIMEOUT: Duration = Duration::from_secs(10);

/// A running VM. All of its methods may be called from any thread.
///
/// Dropping it is like pulling the plug, and frees its threads, file descriptors and memory.
pub struct Vm {
    pub(super) requests: mpsc::Sender<Request>,
    pub(crate) shared: Arc<SharedState>,
    /// Held while a device is added, so that no two get the same slot or addresses.
    pub(super) hotplug_lock: Mutex<()>,
    pub(super) threads: ThreadScope,
    pub(super) supervisor: Option<JoinHandle<()>>,
    pub(super) balloon: Option<balloon::Balloon>,
    /// Without what `mem` adds.
    pub(super) ram_size: u64,
    pub(super) mem: Option<Mem>,
    pub(super) console_size: Option<Arc<TerminalSize>>,
    pub(super) rate_limiters: RateLimiters,
    /// `None` for a guest with its own init.
    pub(super) agent: Option<Agent>,
    pub(super) protection: Arc<WriteProtection>,
    /// It ends with the supervisor's devices.
    pub(super) module_server: Option<ModuleServer>,
}

pub(super) struct Agent {
    /// A restored guest has the agent of the release that saved it.
    pub version: u32,
    /// `None` after a restore, since no connection survives a snapshot.
    pub control: Option<Control>,
}

impl Vm {
    /// Starts to configure a VM.
    pub fn builder() -> VmBuilder {
        VmBuilder::default()
    }

    /// Makes vsock streams with the guest. In a VM that takes commands, port 1023 is Ringlet's.
    ///
    /// This fails if the VM has no vsock device, or if a daemon or vhost-vsock serves it.
    pub fn vsock(&self) -> Result<VsockConnector> {
        VsockConnector::of(self.shared.vsock.lock().as_ref())
    }

    /// The config with the devices that the VM has now. It is meaningless once the VM has ended.
    #[cfg(feature = "api")]
    pub(crate) fn config(&self) -> crate::config::VmConfig {
        self.shared.config.lock().clone()
    }

    /// The pseudo-terminal of a serial port that is a [`Console::Pty`](crate::Console::Pty).
    pub fn serial_pty(&self) -> Option<PathBuf> {
        self.shared.config.lock().pty_paths[0].clone()
    }

    /// Like [`serial_pty`](Self::serial_pty), for the virtio console.
    pub fn console_pty(&self) -> Option<PathBuf> {
        self.shared.config.lock().pty_paths[1].clone()
    }

    /// Tells the guest the size of the terminal that its virtio console writes to. Call this on SIGWINCH.
    pub fn refresh_console_size(&self) {
        if let Some(size) = &self.console_size {
            size.refresh();
        }
    }

    fn balloon(&self) -> Result<&balloon::Balloon> {
        self.balloon.as_ref().ok_or_else(|| Error::Config("this VM has no balloon".into()))
    }

    /// Asks the guest to give up this many bytes in all, through its [`Balloon`]. This doesn't wait,
    /// and the guest may give less.
    pub fn resize_balloon(&self, bytes: u64) -> Result<()> {
        if self.shared.migration.lock().is_some() {
            return Err(Error::Migrating);
        }
        let requested = self.shared.config.lock().memory.requested_size();
        Balloon::check_size(bytes, requested.max(self.ram_size))?;
        let balloon = self.balloon()?;
        let mut config = self.shared.config.lock();
        config.check_balloon_can_take(bytes)?;
        balloon.resize(bytes);
        if let Some(balloon) = &mut config.balloon {
            balloon.size = bytes;
        }
        Ok(())
    }

    /// Turns transparent huge pages on for a VM that started with [`HugePages::Off`](crate::HugePages::Off),
    /// except in the RAM that the guest has touched thinly so far. This lasts until a reboot.
    ///
    /// A boot touches many huge pages in part. So a VM that calls this once it is up takes less memory,
    /// at the cost of a slower boot, and its workload still gets huge pages.
    pub fn allow_huge_pages(&self) -> Result<()> {
        crate::memory::allow_huge_pages(&self.ask(Request::Memory)?).context("allow huge pages")
    }

    /// Changes a parameter of the guest's running kernel. `name` is as on the command line, such as
    /// `page_reporting.page_reporting_order` or `sysctl.vm.swappiness`.
    pub fn set_kernel_parameter(&self, name: &str, value: &str) -> Result<()> {
        let request =
            ringlet_agent::protocol::Request::SetKernelParameter(name.into(), value.into());
        self.connect_to_agent()?.ask_to(&request)
    }

    /// The bytes that the guest has in its [`Balloon`] now, as the guest reports it.
    pub fn balloon_size(&self) -> Result<u64> {
        self.balloon().map(balloon::Balloon::size)
    }

    /// Asks the guest through its [`Balloon`] how it uses its memory, and waits up to 10 seconds.
    pub fn memory_statistics(&self) -> Result<MemoryStatistics> {
        let balloon = self.balloon()?;
        self.check_not_paused()?;
        let answer = self.try_wait()?.is_none().then(|| balloon.statistics(STATS_TIMEOUT));
        match (answer.flatten(), self.try_wait()?) {
            (Some(statistics), _) => Ok(MemoryStatistics::new(statistics)),
            (None, Some(_)) => Err(self.disconnect_error()),
            (None, None) => self.check_not_paused().and(Err(Error::NoStatistics)),
        }
    }

    /// The error for a call that has lost its connection to the VM.
    pub(super) fn disconnect_error(&self) -> Error {
        self.shared.outcome.disconnect_error()
    }

    /// Sends the supervisor a request, and waits for the reply.
    pub(super) fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T> {
        let (sender, reply) = mpsc::channel();
        // If the supervisor has ended, the request and its sender are dropped, which ends the wait.
        drop(self.requests.send(request(sender)));
        reply.recv().map_err(|_| self.disconnect_error())
    }

    /// Stops the vCPUs, and returns once none of them runs. Pausing a paused VM does nothing.
    ///
    /// Devices still finish what the guest has asked of them. The guest's clocks keep running, so that it
    /// knows the time when it resumes.
    pub fn pause(&self) -> Result<()> {
        self.ask(|reply| Request::SetPaused(true, reply))?
    }

    /// Resumes a paused VM. Resuming a running VM does nothing.
    pub fn resume(&self) -> Result<()> {
        self.ask(|reply| Request::SetPaused(false, reply))?
    }

    /// Whether the VM is [paused](Self::pause). A VM that has ended is not.
    pub fn is_paused(&self) -> bool {
        self.shared.paused.load(SeqCst) && matches!(self.try_wait(), Ok(None))
    }

    pub(super) fn check_not_ended(&self) -> Result<()> {
        self.try_wait()?.map_or(Ok(()), |_| Err(self.disconnect_error()))
    }

    pub(super) fn check_not_paused(&self) -> Result<()> {
        if self.is_paused() { Err(Error::Paused) } else { Ok(()) }
    }

    /// Saves the VM in `directory`, for [`VmBuilder::from_snapshot`]. A running VM is paused
    /// while its memory is copied. An earlier snapshot there is replaced atomically.
    ///
    /// Disks, shares and pmem that keeps writes are flushed but not copied. A restore refuses an
    /// image that has changed since, so pause first and then stop the VM, or use
    /// [`snapshot_with_disks`](Self::snapshot_with_disks). The root's changes are always saved.
    pub fn snapshot(&self, directory: impl AsRef<Path>) -> Result<()> {
        self.save(directory.as_ref(), None, Purpose::Any)
    }

    /// Like [`snapshot`](Self::snapshot), with only the pages that differ from those of the snapshot
    /// in `parent`. The parent must stay as it is, at the same relative path.
    pub fn snapshot_diff(
        &self,
        directory: impl AsRef<Path>,
        parent: impl AsRef<Path>,
    ) -> Result<()> {
        self.save(directory.as_ref(), Some(parent.as_ref()), Purpose::Any)
    }

    /// Like [`snapshot`](Self::snapshot), or with a `parent` like [`snapshot_diff`](Self::snapshot_diff),
    /// but the snapshot also has every writable disk and pmem image. Where the file system allows, it
    /// shares their blocks, and the pause doesn't grow with them.
    ///
    /// Each VM from this snapshot gets temporary copies, which vanish with it. To keep its writes, give
    /// it disks whose paths don't exist yet, and it creates those.
    pub fn snapshot_with_disks(
        &self,
        directory: impl AsRef<Path>,
        parent: Option<&Path>,
    ) -> Result<()> {
        if self.shared.config.lock().disks.iter().any(|disk| disk.vhost_user) {
            invalid!(
                "a snapshot can't have the disk of a daemon; pause the VM, and copy that yourself"
            );
        }
        self.save(directory.as_ref(), parent, Purpose::WithDisks)
    }

    pub(crate) fn save(
        &self,
        directory: &Path,
        parent: Option<&Path>,
        purpose: Purpose,
    ) -> Result<()> {
        let failed = |source| Error::Save { directory: directory.into(), source };
        let mut writer = Box::new(Writer::begin(directory, parent).map_err(failed)?);
        writer.is_lasting = !matches!(purpose, Purpose::Fork(_));
        let (writer, saved) =
            self.ask(|reply| Request::Save(writer, purpose, reply))?.map_err(failed)?;
        sigxfsz::blocked_during(|| writer.commit(saved)).map_err(failed)
    }

    /// KVM's statistics since the guest last booted, and the counters of devices and their queues.
    pub fn counters(&self) -> Result<Counters> {
        self.ask(Request::Counters)?
    }

    /// Protects parts of the 4 KiB page at the guest-physical `address` from the vCPUs,
    /// until the next call for that page or a reboot. Bit `n` of `map` stands for the 128 bytes
    /// from offset `128 * n`, so 0 lifts the protection. Up to 1,024 pages can be protected.
    ///
    /// KVM emulates every write to such a page. That is slow, not atomic between vCPUs, and fails
    /// for AVX instructions and for page tables. DMA by devices is not affected.
    pub fn protect_page(&self, address: u64, map: u32, on_write: OnWrite) -> Result<()> {
        self.ask(|reply| Request::ProtectPage(address, PageProtection { map, on_write }, reply))?
    }

    /// The [protected](Self::protect_page) pages, by their addresses.
    pub fn protected_pages(&self) -> BTreeMap<u64, PageProtection> {
        self.protection.pages()
    }

    /// Takes the writes to [protected](Self::protect_page) memory so far, oldest first, and waits up
    /// to `timeout` if there is none. This fails once the VM has ended and all are taken.
    pub fn take_protected_writes(&self, timeout: Duration) -> Result<Vec<ProtectedWrite>> {
        self.protection.take(timeout).ok_or_else(|| self.disconnect_error())
    }

    /// Waits until the VM has ended and released its files and memory.
    pub fn wait(&self) -> Result<Exit> {
        loop {
            if let Some(outcome) = self.shared.outcome.wait_timeout(Duration::MAX) {
                return outcome;
            }
        }
    }

    /// How the VM ended, or `None` if it still runs.
    pub fn try_wait(&self) -> Result<Option<Exit>> {
        self.shared.outcome.wait_timeout(Duration::ZERO).transpose()
    }

    /// The VM's events from now on. After the VM has ended, this still yields the last event.
    pub fn events(&self) -> Events {
        self.shared.events.subscribe()
    }

    /// Presses the reset button of a VM with its own init, which then runs even if it was paused.
    pub fn reboot(&self) -> Result<()> {
        if self.agent.is_some() {
            invalid!("a VM that takes commands boots only once; start another");
        }
        self.ask(Request::Reboot)?
    }

    /// Presses the ACPI power button. What follows is up to the guest's own init.
    pub fn press_power_button(&self) {
        let _ = self.requests.send(Request::PressPowerButton);
    }

    /// Pulls the plug, without waiting. What the guest has not written out is lost.
    pub fn stop(&self) {
        self.cancel_migration();
        let _ = self.requests.send(Request::Stop);
    }

    /// The last lines that the guest wrote to its serial port, without control characters. In a
    /// VM that takes commands, these are the kernel's errors.
    pub fn kernel_log(&self) -> String {
        self.shared.outcome.log_tail()
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.stop();
        // A thread reports its own panic.
        let _ = self.supervisor.take().map(JoinHandle::join);
    }
}
