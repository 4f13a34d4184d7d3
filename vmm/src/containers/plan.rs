//! Translates `config.json` into a VM config and a command for the guest.

use std::path::Path;
use std::thread;

use anyhow::{Context, Result, ensure};
use rustix::process::{getegid, geteuid};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::error::{Error, warn_ignored};
use super::mounts::{self, MountOptions, PlannedMount};
use super::options::RuntimeOptions;
use super::spec::{IdMapping, Spec};
use super::{namespaces, network};
use crate::{Balloon, Command, Container, Network, PreparedVm, Vm, VmBuilder};

/// The agent's name for the only container in each guest.
pub const CONTAINER_NAME: &str = "container";
pub const CPUS_ANNOTATION: &str = "ringlet.cpus";
pub const MEMORY_ANNOTATION: &str = "ringlet.memory-mib";

const MIB: u64 = 1 << 20;
const DEFAULT_MEMORY: u64 = 1024 * MIB;
/// The guest kernel needs this much RAM, plus 1/32 of the container's memory limit.
const KERNEL_MEMORY: u64 = 128 * MIB;
/// The most vCPUs that a container without a CPU quota gets, since each vCPU slows the boot.
const MAX_DEFAULT_VCPUS: u64 = 8;
const MAX_VCPUS: u64 = 254;

pub struct Plan {
    /// The init process.
    pub command: Command,
    /// Has no mounts until [`Plan::stage_mounts`].
    container: Container,
    mounts: Vec<PlannedMount>,
    vm: VmBuilder,
    affinity: Option<CpuSet>,
    /// Whether the shares must apply the ID mappings of `config.json`.
    map_ids: bool,
    sandbox: bool,
}

/// Checks the text of a `config.json` as far as possible without looking at the host. Unsupported
/// restrictions are errors, and other unsupported settings are logged as warnings.
pub fn check_config(json: &[u8]) -> Result<(), Error> {
    let check = || {
        let spec = Spec::parse(json)?;
        let affinity = cpu_affinity(&spec)?;
        vcpu_count(&spec, affinity.as_ref())?;
        memory_size(&spec)?;
        spec.process.to_command()?;
        let _ = guest_container(&spec)?;
        spec.linux.resources.host_limits();
        for mount in &spec.mounts {
            MountOptions::parse(&mount.options, mount.is_bind())?;
        }
        namespaces::check(&spec)
    };
    check().map_err(Error::new)
}

impl Plan {
    /// Makes every check that needs no VM, so that `create` fails instead of `start`.
    pub fn new(spec: &Spec, options: &RuntimeOptions) -> Result<Self> {
        let affinity = cpu_affinity(spec)?;
        let mut vm = Vm::builder()
            .cpus(vcpu_count(spec, affinity.as_ref())?)
            .memory(memory_size(spec)?)
            .balloon(Balloon::new().free_page_reporting(true))
            .sandbox(options.sandbox);
        if let Some(kernel) = &options.kernel {
            vm = vm.kernel(kernel);
        }
        let command = spec.process.to_command()?;
        let container = guest_container(spec)?;
        let mounts = mounts::plan(spec)?;
        let map_ids = should_map_ids(spec)?;
        namespaces::check(spec)?;
        if spec.namespace("network").is_none() {
            let reason = "a VM can only connect outwards, through passt";
            warn_ignored("the shared network namespace", reason);
        }
        crate::host::check_kvm().context("KVM is not usable")?;
        Ok(Self { command, container, mounts, vm, affinity, map_ids, sandbox: options.sandbox })
    }

    /// Builds the `staging` directory, and makes the command the init process of the container.
    pub fn stage_mounts(&mut self, spec: &Spec, staging: &Path) -> Result<()> {
        let container = self.container.clone();
        let container = mounts::stage(staging, spec, &self.mounts, self.map_ids, container)?;
        self.command.in_new_container(container);
        Ok(())
    }

    /// Opens everything that the VM needs, and then sandboxes this process. `record_interfaces` gets the
    /// interfaces that will be redirected before they are touched, so that `delete` can restore them.
    pub fn prepare_vm(
        &self,
        spec: &Spec,
        staging: &Path,
        record_interfaces: impl FnOnce(&[String]),
    ) -> Result<PreparedVm> {
        if let Some(cpus) = &self.affinity {
            sched_setaffinity(None, cpus).context("can't keep to linux.resources.cpu.cpus")?;
        }
        let mut vm = mounts::add_shares(self.vm.clone(), staging, spec, self.map_ids);
        let mut interfaces = Vec::new();
        if spec.namespace("network").is_some() {
            for (interface, nic) in network::plan_nics()? {
                interfaces.push(interface);
                vm = vm.network(nic);
            }
        } else {
            vm = vm.network(Network::user());
        }
        let prepared = vm.prepare()?;
        record_interfaces(&interfaces);
        network::add_redirects(&interfaces)?;
        if self.sandbox {
            prepared.confine_process(&[], &[])?;
        }
        Ok(prepared)
    }
}

fn parse_cpu_list(list: &str) -> Option<CpuSet> {
    let mut set = CpuSet::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let first: usize = first.trim().parse().ok()?;
        let last: usize = last.trim().parse().ok()?;
        if first > last || last >= CpuSet::MAX_CPU {
            return None;
        }
        for cpu in first..=last {
            set.set(cpu);
        }
    }
    Some(set)
}

fn cpu_affinity(spec: &Spec) -> Result<Option<CpuSet>> {
    let list = &spec.linux.resources.cpu.cpus;
    if list.is_empty() {
        return Ok(None);
    }
    let set = parse_cpu_list(list).with_context(|| {
        format!("linux.resources.cpu.cpus is a list like 0-3,7, unlike {list:?}")
    })?;
    Ok(Some(set))
}

fn numeric_annotation(spec: &Spec, key: &str) -> Result<Option<u32>> {
    let Some(text) = spec.annotations.get(key) else { return Ok(None) };
    let number = text
        .parse()
        .with_context(|| format!("the annotation {key} is a whole number, unlike {text:?}"))?;
    Ok(Some(number))
}

fn vcpu_count(spec: &Spec, affinity: Option<&CpuSet>) -> Result<u32> {
    if let Some(count) = numeric_annotation(spec, CPUS_ANNOTATION)? {
        return Ok(count);
    }
    let available = match affinity {
        Some(cpus) => cpus.count().into(),
        None => thread::available_parallelism()?.get() as u64,
    };
    let wanted = spec.linux.resources.cpu.cpus_for_quota().unwrap_or(MAX_DEFAULT_VCPUS);
    Ok(wanted.min(available).min(MAX_VCPUS) as u32)
}

fn memory_size(spec: &Spec) -> Result<u64> {
    if let Some(mib) = numeric_annotation(spec, MEMORY_ANNOTATION)? {
        return Ok(u64::from(mib) * MIB);
    }
    Ok(match spec.linux.resources.memory_limit() {
        Some(limit) => (limit + limit / 32 + KERNEL_MEMORY).next_multiple_of(2 * MIB),
        None => DEFAULT_MEMORY,
    })
}

fn guest_container(spec: &Spec) -> Result<Container> {
    let mut container = Container::new(CONTAINER_NAME, mounts::guest_root(spec));
    if let Some(name) = spec.hostname() {
        container = container.hostname(name);
    }
    if let Some(name) = &spec.domainname {
        container = container.sysctl("kernel.domainname", name);
    }
    for (name, value) in &spec.linux.sysctl {
        container = container.sysctl(name, value);
    }
    for path in &spec.linux.masked_paths {
        container = container.mask(path);
    }
    for path in spec.read_only_paths() {
        container = container.read_only(path);
    }
    let filter = spec.linux.seccomp.compile().context("can't enforce linux.seccomp")?;
    if let Some((program, flags)) = filter {
        container = container.seccomp(program, flags);
    }
    spec.linux.resources.add_guest_limits(container)
}

/// Root has the shares apply the ID mappings. Any other user can only map itself to the container's
/// root, which the monitor's user namespace does already.
fn should_map_ids(spec: &Spec) -> Result<bool> {
    if geteuid().is_root() {
        return Ok(true);
    }
    for (field, mappings, own_id) in [
        ("linux.uidMappings", &spec.linux.uid_mappings, geteuid().as_raw()),
        ("linux.gidMappings", &spec.linux.gid_mappings, getegid().as_raw()),
    ] {
        let is_own = |mapping: &IdMapping| mapping.container_id == 0 && mapping.host_id == own_id;
        ensure!(
            mappings.is_empty() || mappings.iter().any(is_own),
            "an ordinary user's {field} must map 0 to its own id, {own_id}"
        );
        if mappings.iter().any(|mapping| !is_own(mapping) || mapping.size > 1) {
            let reason = "an ordinary user has only its own ids";
            warn_ignored(format_args!("the rest of {field}"), reason);
        }
    }
    Ok(false)
}
