//! The handle of a running VM.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_agent::protocol::{self, PORT, Request};
use ringlet_devices::balloon;
use ringlet_sandbox as sandbox;
use ringlet_sys::{resource_exhaustion, sigxfsz};

use crate::config::{Init, Origin};
use crate::ending::printable;
use crate::error::{Doing, invalid};
use crate::guest::Control;
use crate::machine::Start;
use crate::protection::Protection;
use crate::roles;
use crate::snapshot::Writer;
use crate::snapshot::images::Purpose;
use crate::supervisor::{Order, Shared, Supervisor};
use crate::thread_scope::ThreadScope;
use crate::{
    Balloon, Child, Command, Counters, Error, Events, Exit, MemoryStatistics, OnWrite,
    PageProtection, PreparedVm, Process, ProtectedWrite, Result, VmBuilder, VsockConnector, host,
    random,
};

/// How long a guest has to give its statistics.
const PATIENCE: Duration = Duration::from_secs(10);

/// A running VM. All of its methods may be called from any thread.
///
/// Dropping it is like pulling the plug, and frees its threads, descriptors and memory.
pub struct Vm {
    pub(crate) orders: mpsc::Sender<Order>,
    pub(crate) shared: Arc<Shared>,
    /// Held while a device is added, so that no two get one place.
    pub(crate) plugging: Mutex<()>,
    pub(crate) threads: ThreadScope,
    supervisor: Option<JoinHandle<()>>,
    balloon: Option<balloon::Balloon>,
    ram_size: u64,
    agent: Option<Agent>,
    protection: Arc<Protection>,
}

enum Agent {
    Booted(Control),
    /// Its control connection has ended, as all connections do in a snapshot.
    Restored,
}

impl Vm {
    /// Begins the description of a VM.
    pub fn builder() -> VmBuilder {
        VmBuilder::default()
    }

    pub(crate) fn start(prepared: PreparedVm, stays_paused: bool) -> Result<Self> {
        let PreparedVm {
            hardware,
            payload,
            start,
            cache,
            vsock,
            balloon,
            mut config,
            logs,
            orders,
            threads,
            ..
        } = prepared;
        let (has_agent, (orders, inbox)) = (matches!(config.init, Init::Agent(_)), orders);
        let (cpus, protection) = (hardware.cpus, hardware.protection.clone());
        let origin = std::mem::replace(&mut config.origin, Origin::Boot);
        let memory = config.memory.clone();
        let shared = Arc::new(Shared {
            config: config.into(),
            vsock: vsock.clone().into(),
            paused: true.into(),
            ..Default::default()
        });
        let untrained = match &start {
            Start::Restore(memory, _) => cache.clone().filter(|it| !it.prefetch(memory)),
            Start::Boot(_) => None,
        };
        let mut supervisor = Supervisor {
            kvm: host::open_kvm()?,
            hardware,
            payload,
            reboots: !has_agent,
            resets: 0,
            inbox,
            orders: orders.clone(),
            shared: shared.clone(),
            recalled: BTreeMap::new(),
            untrained,
            share_requests: None,
            threads: threads.clone(),
        };
        let (machine, boots) = match (supervisor.start(&start), &cache) {
            (Err(error @ Error::Restore { .. }), Some(cache)) => {
                cache.reject(&error);
                supervisor.untrained = None;
                let guest = supervisor.payload.software()?.load(&memory, cpus)?;
                (supervisor.start(&Start::Boot(guest))?, true)
            }
            (machine, _) => (machine?, matches!(start, Start::Boot(_))),
        };
        // A snapshot's logs have the beginning of its story.
        for log in logs.iter().filter(|_| !matches!(origin, Origin::Snapshot(_))) {
            // Pipes and terminals have nothing to empty, and refuse.
            let _ = log.set_len(0);
        }
        let control = vsock.as_ref().filter(|_| has_agent && boots).map(|it| it.expect(PORT));
        let control = control.transpose().doing("listen for the guest")?;
        supervisor.set_paused(&machine, stays_paused && control.is_none());

        let thread = sandbox::spawn("ringlet-vm", roles::CONTROL, move || supervisor.run(machine));
        let mut vm = Self {
            orders,
            shared,
            plugging: Mutex::default(),
            threads,
            supervisor: Some(thread.doing("start the VM's thread")?),
            balloon,
            ram_size: memory.size,
            agent: has_agent.then_some(Agent::Restored),
            protection,
        };
        if let Some(control) = control {
            vm.agent =
                Some(Agent::Booted(Control::await_ready(control, cpus, vm.shared.ending.clone())?));
            stays_paused.then(|| vm.pause()).transpose()?;
            cache.inspect(|cache| cache.fill(&vm));
        }
        Ok(vm)
    }

    fn connect_to_agent(&self) -> Result<UnixStream> {
        let (Some(connector), Some(_)) = (self.shared.vsock.lock().clone(), &self.agent) else {
            invalid!("a VM with its own init takes no commands");
        };
        self.check_not_paused()?;
        connector.connect_socket(PORT).map_err(|error| match resource_exhaustion(&error) {
            Some(source) => Error::System { task: "connect to the guest", source },
            None => self.shared.ending.explain(),
        })
    }

    pub(crate) fn spawn(&self, command: &Command, captures: bool) -> Result<Child> {
        let connection = self.connect_to_agent()?;
        // A stock kernel may not have heard yet that it is a copy.
        if let Some(Agent::Restored) = self.agent {
            let seed = Request::Reseed(random::bytes().doing("choose a seed")?);
            protocol::send(&connection, &seed).map_err(|_| self.shared.ending.explain())?;
        }
        let ending = self.shared.ending.clone();
        self.threads.enter(|| Child::start(command, captures, connection, ending))
    }

    /// The processes that commands have started, in a VM that takes commands.
    pub fn processes(&self) -> Result<Vec<Process>> {
        let connection = self.connect_to_agent()?;
        let list: Vec<protocol::Process> = protocol::send(&connection, &Request::ListProcesses)
            .and_then(|()| protocol::receive(&connection))
            .map_err(|_| self.shared.ending.explain())?;
        let convert = |protocol::Process { id, user, command }| {
            let command = String::from_utf8_lossy(&command).replace(['\0', '\n'], " ");
            Process { id, user, command: printable(command.trim_end()) }
        };
        Ok(list.into_iter().map(convert).collect())
    }

    /// Makes vsock streams with the guest. In a VM that takes commands, port 1023 is Ringlet's.
    ///
    /// This fails if the VM has no vsock device, or that of a daemon or of the kernel.
    pub fn vsock(&self) -> Result<VsockConnector> {
        VsockConnector::of(self.shared.vsock.lock().as_ref())
    }

    fn balloon(&self) -> Result<&balloon::Balloon> {
        self.balloon.as_ref().ok_or_else(|| Error::Config("this VM has no balloon".into()))
    }

    /// Asks the guest to give up this many bytes in all, through its [`Balloon`]. This doesn't wait,
    /// and the guest may give less.
    pub fn resize_balloon(&self, bytes: u64) -> Result<()> {
        Balloon::check_size(bytes, self.ram_size)?;
        let (balloon, mut config) = (self.balloon()?, self.shared.config.lock());
        config.check_balloon_can_take(bytes)?;
        balloon.resize(bytes);
        config.balloon.iter_mut().for_each(|it| it.size = bytes);
        Ok(())
    }

    /// The bytes that the guest has in its [`Balloon`] now, by its own account.
    pub fn balloon_size(&self) -> Result<u64> {
        self.balloon().map(balloon::Balloon::size)
    }

    /// Asks the guest through its [`Balloon`] how it uses its memory, and waits up to 10 seconds.
    pub fn memory_statistics(&self) -> Result<MemoryStatistics> {
        let balloon = self.balloon()?;
        self.check_not_paused()?;
        let answer = self.try_wait()?.is_none().then(|| balloon.statistics(PATIENCE));
        match (answer.flatten(), self.try_wait()?) {
            (Some(statistics), _) => Ok(MemoryStatistics::new(statistics)),
            (None, Some(_)) => Err(self.shared.ending.explain()),
            (None, None) => self.check_not_paused().and(Err(Error::NoStatistics)),
        }
    }

    pub(crate) fn ask<T>(&self, order: impl FnOnce(mpsc::Sender<T>) -> Order) -> Result<T> {
        let (sender, reply) = mpsc::channel();
        // Once the supervisor has gone, so has the sender.
        drop(self.orders.send(order(sender)));
        reply.recv().map_err(|_| self.shared.ending.explain())
    }

    /// Stops the guest's processors, and returns once none of them runs. A paused VM stays so.
    ///
    /// Devices still finish what the guest has asked of them. The guest's clocks go on, so that it
    /// knows the time when it resumes.
    pub fn pause(&self) -> Result<()> {
        self.ask(|done| Order::SetPaused(true, done))
    }

    /// Lets a paused guest go on. One that runs is left alone.
    pub fn resume(&self) -> Result<()> {
        self.ask(|done| Order::SetPaused(false, done))
    }

    /// Whether the VM is [paused](Self::pause). One that has ended is not.
    pub fn is_paused(&self) -> bool {
        self.shared.paused.load(SeqCst) && matches!(self.try_wait(), Ok(None))
    }

    pub(crate) fn check_not_ended(&self) -> Result<()> {
        self.try_wait()?.map_or(Ok(()), |_| Err(self.shared.ending.explain()))
    }

    fn check_not_paused(&self) -> Result<()> {
        if self.is_paused() { Err(Error::Paused) } else { Ok(()) }
    }

    /// Saves the VM in `directory`, for [`VmBuilder::from_snapshot`]. A running VM stands still
    /// while its memory is copied. An earlier snapshot there is replaced in one step, or not at all.
    ///
    /// Disks, shares and pmem that keeps writes are flushed but not copied. A restore refuses an
    /// image that has changed since, so pause first, and then stop the VM or copy its images.
    pub fn snapshot(&self, directory: impl AsRef<Path>) -> Result<()> {
        self.save(directory.as_ref(), None, Purpose::Any)
    }

    /// Like [`snapshot`](Self::snapshot), with only the pages that differ from those of the snapshot
    /// in `parent`. That must stay as it is, at the same relative path.
    pub fn snapshot_diff(
        &self,
        directory: impl AsRef<Path>,
        parent: impl AsRef<Path>,
    ) -> Result<()> {
        self.save(directory.as_ref(), Some(parent.as_ref()), Purpose::Any)
    }

    pub(crate) fn save(
        &self,
        directory: &Path,
        parent: Option<&Path>,
        purpose: Purpose,
    ) -> Result<()> {
        let failed = |source| Error::Save { directory: directory.into(), source };
        let writer = Writer::begin(directory, parent).map_err(failed)?.into();
        let (writer, saved) =
            self.ask(|reply| Order::Save(writer, purpose, reply))?.map_err(failed)?;
        sigxfsz::blocked_during(|| writer.commit(saved)).map_err(failed)
    }

    /// What KVM has counted since the guest last booted, and the traffic of devices and
    /// of their queues.
    pub fn counters(&self) -> Result<Counters> {
        self.ask(Order::Count)?
    }

    /// Protects parts of the 4 KiB page at the guest-physical `address` from the guest's processors,
    /// until the next call for that page or a reboot. Bit `n` of `map` stands for the 128 bytes
    /// from offset `128 * n`, so 0 lifts the protection. Up to 1,024 pages can have one.
    ///
    /// KVM emulates every write to such a page. That is slow, not atomic between vCPUs, and fails
    /// for AVX instructions and for page tables. Devices write there unhindered.
    pub fn protect_page(&self, address: u64, map: u32, on_write: OnWrite) -> Result<()> {
        self.ask(|reply| Order::Protect(address, PageProtection { map, on_write }, reply))?
    }

    /// The [protected](Self::protect_page) pages, by their addresses.
    pub fn protected_pages(&self) -> BTreeMap<u64, PageProtection> {
        self.protection.pages()
    }

    /// Takes the writes to [protected](Self::protect_page) memory so far, oldest first, and waits up
    /// to `timeout` if there is none. This fails once the VM has ended and all are taken.
    pub fn take_protected_writes(&self, timeout: Duration) -> Result<Vec<ProtectedWrite>> {
        self.protection.take(timeout).ok_or_else(|| self.shared.ending.explain())
    }

    /// Waits until the VM has ended and released its files and memory.
    pub fn wait(&self) -> Result<Exit> {
        loop {
            if let Some(outcome) = self.shared.ending.wait_within(Duration::MAX) {
                return outcome;
            }
        }
    }

    /// How the VM ended, or `None` if it still runs.
    pub fn try_wait(&self) -> Result<Option<Exit>> {
        self.shared.ending.wait_within(Duration::ZERO).transpose()
    }

    /// What happens to the VM from now on. One who asks after the end still hears of that.
    pub fn events(&self) -> Events {
        self.shared.audience.join()
    }

    /// Presses the reset button of a VM with its own init, which then runs even if it was paused.
    pub fn reboot(&self) -> Result<()> {
        if self.agent.is_some() {
            invalid!("a VM that takes commands boots only once; start another");
        }
        self.ask(Order::Reboot)
    }

    /// Presses the ACPI power button. What follows is up to the guest's own init.
    pub fn press_power_button(&self) {
        let _ = self.orders.send(Order::PowerButton);
    }

    /// Pulls the plug, without waiting. What the guest has not written out is lost.
    pub fn stop(&self) {
        let _ = self.orders.send(Order::Stop);
    }

    /// Ends the VM in order. The guest's processes are killed, and on return everything that they
    /// wrote to shares and disks is on the host. For that, protected pages are released and a
    /// paused guest is resumed. A VM with its own init is simply stopped.
    pub fn shutdown(self) -> Result<()> {
        self.quiesce()
    }

    pub(crate) fn quiesce(&self) -> Result<()> {
        let Some(agent) = &self.agent else { return Ok(()) };
        // The guest reuses the pages of the processes that it kills, also for data on its way out.
        for page in self.protected_pages().into_keys() {
            self.protect_page(page, 0, OnWrite::Allow)?;
        }
        self.resume()?;
        match agent {
            Agent::Booted(control) => control.quiesce(),
            Agent::Restored => {
                Control::new(self.connect_to_agent()?, self.shared.ending.clone()).quiesce()
            }
        }
    }

    /// The last lines that the guest wrote to its serial port, without control characters. In a
    /// VM that takes commands, these are the kernel's errors.
    pub fn kernel_log(&self) -> String {
        self.shared.ending.log_tail()
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.stop();
        // A panic has been reported by its thread already.
        let _ = self.supervisor.take().map(JoinHandle::join);
    }
}
