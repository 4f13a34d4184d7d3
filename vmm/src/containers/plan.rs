//! Turns a container's configuration into a VM and a command.

use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, ensure};
use ringlet::{Balloon, Command, Container, Network, PreparedVm, Vm, VmBuilder};
use rustix::process::{getegid, geteuid};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::log::ignoring;
use crate::mounts::{self, Planned};
use crate::spec::{IdRange, Spec};
use crate::{namespaces, network};

/// The name of the one container in each guest.
pub const CONTAINER: &str = "container";
pub const CPUS: &str = "ringlet.cpus";
pub const MEMORY: &str = "ringlet.memory-mib";

const MIB: u64 = 1 << 20;
const DEFAULT_MEMORY: u64 = 1024 * MIB;
/// What the guest's kernel needs, besides a thirty-second of the rest.
const KERNEL_MEMORY: u64 = 128 * MIB;
/// Each one makes the boot longer.
const MAX_DEFAULT_CPUS: u64 = 8;

/// What the command line says of every container.
pub struct Host {
    pub kernel: Option<PathBuf>,
    pub sandbox: bool,
    pub systemd_cgroup: bool,
}

pub struct Plan {
    pub command: Command,
    /// Without its mounts.
    container: Container,
    mounts: Vec<Planned>,
    vm: VmBuilder,
    affinity: Option<CpuSet>,
    maps_ids: bool,
    sandbox: bool,
}

fn cpu_set(list: &str) -> Option<CpuSet> {
    let mut set = CpuSet::new();
    for item in list.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last): (usize, usize) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last && last < CpuSet::MAX_CPU)
            .then(|| (first..=last).for_each(|cpu| set.set(cpu)))?;
    }
    Some(set)
}

fn annotation(spec: &Spec, key: &str) -> Result<Option<u32>> {
    let parse = |text: &String| {
        text.parse()
            .with_context(|| format!("the annotation {key} is a whole number, unlike {text:?}"))
    };
    spec.annotations.get(key).map(parse).transpose()
}

fn container(spec: &Spec) -> Result<Container> {
    let mut container = Container::new(CONTAINER, mounts::root(spec));
    if let Some(name) = spec.hostname.as_ref().filter(|name| !name.is_empty()) {
        container = container.hostname(name);
    }
    if let Some(name) = &spec.domainname {
        container = container.sysctl("kernel.domainname", name);
    }
    for (name, value) in &spec.linux.sysctl {
        container = container.sysctl(name, value);
    }
    container = spec.linux.masked_paths.iter().fold(container, Container::mask);
    container = spec.linux.readonly_paths.iter().fold(container, Container::read_only);
    if spec.root.readonly {
        container = container.read_only("/");
    }
    let filter = spec.linux.seccomp.compile().context("can't enforce linux.seccomp")?;
    if let Some((program, flags)) = filter {
        container = container.seccomp(program, flags);
    }
    spec.linux.resources.limit(container)
}

/// An ordinary user's files become root's, and the guest has no other ids.
fn maps_ids(spec: &Spec) -> Result<bool> {
    if geteuid().is_root() {
        return Ok(true);
    }
    for (field, ranges, own) in [
        ("linux.uidMappings", &spec.linux.uid_mappings, geteuid().as_raw()),
        ("linux.gidMappings", &spec.linux.gid_mappings, getegid().as_raw()),
    ] {
        let is_own = |range: &IdRange| (range.container, range.host) == (0, own);
        ensure!(
            ranges.is_empty() || ranges.iter().any(is_own),
            "an ordinary user's {field} must map 0 to its own id, {own}"
        );
        if ranges.iter().any(|range| !is_own(range) || range.size > 1) {
            ignoring(format_args!("the rest of {field}"), "an ordinary user has only its own ids");
        }
    }
    Ok(false)
}

impl Plan {
    /// Finds all that can be wrong before a boot.
    pub fn new(spec: &Spec, host: &Host) -> Result<Self> {
        let (resources, cpu) = (&spec.linux.resources, &spec.linux.resources.cpu);
        let affinity = Some(&cpu.cpus).filter(|it| !it.is_empty()).map(|list| {
            cpu_set(list).with_context(|| {
                format!("linux.resources.cpu.cpus is a list like 0-3,7, unlike {list:?}")
            })
        });
        let affinity = affinity.transpose()?;
        let at_hand =
            affinity.map_or(thread::available_parallelism()?.get() as u64, |it| it.count().into());
        let wanted = cpu.needed().unwrap_or(MAX_DEFAULT_CPUS);
        let cpus = annotation(spec, CPUS)?.unwrap_or(wanted.min(at_hand).min(254) as u32);
        let fitting = resources
            .memory_limit()
            .map(|limit| (limit + limit / 32 + KERNEL_MEMORY).next_multiple_of(2 * MIB));
        let size = annotation(spec, MEMORY)?
            .map(|it| u64::from(it) * MIB)
            .or(fitting)
            .unwrap_or(DEFAULT_MEMORY);
        let mut vm = Vm::builder().cpus(cpus).memory(size).sandbox(host.sandbox);
        vm = host
            .kernel
            .iter()
            .fold(vm.balloon(Balloon::new().free_page_reporting(true)), VmBuilder::kernel);

        let (command, container) = (spec.process.to_command()?, container(spec)?);
        let (mounts, maps_ids) = (mounts::plan(spec)?, maps_ids(spec)?);
        namespaces::check(spec)?;
        if spec.namespace("network").is_none() {
            ignoring(
                "the shared network namespace",
                "a VM can only connect outwards, through passt",
            );
        }
        ringlet::host::check_kvm().context("KVM is not usable")?;
        Ok(Self { command, container, mounts, vm, affinity, maps_ids, sandbox: host.sandbox })
    }

    /// Mounts the container's files in the `stage`, and puts the command in the container.
    pub fn gather(&mut self, spec: &Spec, stage: &Path) -> Result<()> {
        let bare = self.container.clone();
        let container = mounts::gather(stage, spec, &self.mounts, self.maps_ids, bare)?;
        self.command.in_new_container(container);
        Ok(())
    }

    /// Opens all that the VM needs, and confines this process to that. Before the network is touched,
    /// `on_diversion` gets the interfaces whose traffic will go to the VM.
    pub fn prepare(
        &self,
        spec: &Spec,
        stage: &Path,
        on_diversion: impl FnOnce(&[String]),
    ) -> Result<PreparedVm> {
        if let Some(cpus) = &self.affinity {
            sched_setaffinity(None, cpus).context("can't keep to linux.resources.cpu.cpus")?;
        }
        let (interfaces, networks) = match spec.namespace("network") {
            Some(_) => network::survey()?,
            None => (Vec::new(), vec![Network::user()]),
        };
        let vm = mounts::share(stage, spec, self.maps_ids, self.vm.clone());
        let prepared = networks.into_iter().fold(vm, VmBuilder::network).prepare()?;
        on_diversion(&interfaces);
        network::divert(&interfaces)?;
        if self.sandbox {
            prepared.confine_process(&[], &[])?;
        }
        Ok(prepared)
    }
}
