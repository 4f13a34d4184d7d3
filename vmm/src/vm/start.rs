//! Takes a prepared VM to KVM, and hands it to its supervisor thread.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use ringlet_agent::protocol;
use ringlet_sandbox as sandbox;

use super::handle::{Agent, Vm};
use super::machine::Start;
use super::prepare::PreparedVm;
use super::supervisor::{SharedState, Supervisor};
use crate::device_manager::reset_scratch_disk;
use crate::error::{Context, Error, Result};
use crate::guest::{Control, ModuleServer};
use crate::{kvm, roles};

impl PreparedVm {
    /// Starts the VM. A VM that takes commands is ready for them on return.
    pub fn start(self) -> Result<Vm> {
        self.start_or_refuse(false)
    }

    /// Like [`start`](Self::start), but the VM is [paused](Vm::pause) on return. The guest has not
    /// run at all, unless it had to boot in order to take commands.
    pub fn start_paused(self) -> Result<Vm> {
        self.start_or_refuse(true)
    }

    fn start_or_refuse(self, stay_paused: bool) -> Result<Vm> {
        let incoming = self.incoming.clone();
        let result = self.threads.clone().enter(|| start(self, stay_paused));
        result.inspect_err(|error| incoming.iter().for_each(|incoming| incoming.refuse(error)))
    }
}

fn start(prepared: PreparedVm, mut stay_paused: bool) -> Result<Vm> {
    let PreparedVm { resources, mut initial, warm_cache, config, threads, vsock, .. } = prepared;
    let has_agent = config.has_agent();
    let memory_config = config.memory.clone();
    let cpus = resources.cpus;
    let mem = resources.mem.clone();
    let protection = resources.protection.clone();
    let shared = Arc::new(SharedState {
        config: Mutex::new(config),
        placement: Mutex::new(prepared.placement),
        vsock: Mutex::new(vsock.clone()),
        paused: true.into(),
        ..Default::default()
    });
    let mut needs_working_set = None;
    if let (Start::Restore(_), Some(entry)) = (&initial.start, &warm_cache)
        && !entry.prefault_working_set(&initial.memory)
    {
        needs_working_set = Some(entry.clone());
    }
    let mut supervisor = Supervisor {
        kvm: kvm::open()?,
        resources,
        payload: prepared.payload,
        agent_version: None,
        reboots: 0,
        inbox: prepared.inbox,
        requests: prepared.requests.clone(),
        shared: shared.clone(),
        eject_waiters: BTreeMap::new(),
        needs_working_set,
        share_requests: None,
        next_tick: Instant::now(),
        departure: None,
        is_released: false,
        has_migrated: false,
        announcements: VecDeque::new(),
        threads: threads.clone(),
    };
    let machine = match (supervisor.create_machine(&initial), &warm_cache) {
        // A warm start whose snapshot can't be restored boots instead.
        (Err(error @ Error::Restore { .. }), Some(entry)) => {
            entry.log_rejection(&error);
            supervisor.needs_working_set = None;
            reset_scratch_disk(&supervisor.resources.devices, &shared.config.lock())?;
            initial = supervisor.payload.load(&memory_config, cpus)?;
            supervisor.create_machine(&initial)?
        }
        (machine, _) => machine?,
    };
    for file in &prepared.files_to_truncate {
        // This fails for pipes and terminals, which have nothing to truncate.
        let _ = file.set_len(0);
    }

    let boots = matches!(initial.start, Start::Boot(_));
    let mut committed = None;
    let agent_version = match (&initial.start, &prepared.incoming) {
        (Start::Restore(snapshot), _) => snapshot.vm.agent_version,
        (Start::Migration(state), Some(incoming)) => {
            committed = Some(incoming.await_commit()?);
            stay_paused |= !supervisor.take_over(&machine) || state.is_paused;
            incoming.offer.agent_version
        }
        _ => protocol::VERSION,
    };
    supervisor.agent_version = has_agent.then_some(agent_version);
    let control = match &vsock {
        Some(vsock) if has_agent && boots => {
            Some(vsock.expect(protocol::PORT).context("listen for the guest")?)
        }
        _ => None,
    };
    supervisor.set_paused(&machine, stay_paused && control.is_none());

    let modules = supervisor.payload.modules.clone();
    let thread = sandbox::spawn("ringlet-vm", roles::CONTROL, move || supervisor.run(machine));
    let mut vm = Vm {
        requests: prepared.requests,
        shared,
        hotplug_lock: Mutex::default(),
        threads,
        supervisor: Some(thread.context("start the VM's thread")?),
        balloon: prepared.balloon,
        ram_size: memory_config.size,
        mem,
        console_size: prepared.console_size,
        rate_limiters: prepared.rate_limiters,
        agent: has_agent.then_some(Agent { version: agent_version, control: None }),
        protection,
        module_server: None,
    };
    if let Some(committed) = committed {
        committed.finish();
    }
    if let Some(connection) = control {
        let control = Control::wait_for_boot(connection, cpus, vm.shared.outcome.clone())?;
        vm.agent = Some(Agent { version: agent_version, control: Some(control) });
    }
    if let (Some(vsock), Some(modules)) = (&vsock, modules) {
        let server = ModuleServer::start(vsock, modules).context("serve kernel modules")?;
        vm.module_server = Some(server);
    }
    if has_agent && boots {
        if stay_paused {
            vm.pause()?;
        }
        if let Some(entry) = warm_cache {
            entry.fill(&vm);
        }
    }
    Ok(vm)
}
