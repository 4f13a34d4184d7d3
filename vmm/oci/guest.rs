//! Turns a container's configuration into a VM and a command.

use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result};
use ringlet::{Balloon, Command, Container, Network, PreparedVm, Vm, VmBuilder};
use rustix::process::{getegid, geteuid};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::log::ignoring;
use crate::mounts::{self, Binds};
use crate::spec::{Cpu, Resources, Spec};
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
const DEFAULT_PERIOD: u64 = 100_000;

/// What the command line says of every container.
pub struct Host {
    pub kernel: Option<PathBuf>,
    pub sandbox: bool,
    pub systemd_cgroup: bool,
}

pub struct Plan {
    pub binds: Binds,
    pub command: Command,
    vm: VmBuilder,
    affinity: Option<CpuSet>,
    maps_ids: bool,
    sandbox: bool,
}

fn positive(figure: i64) -> Option<u64> {
    figure.try_into().ok().filter(|&it| it > 0)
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

fn container(spec: &Spec) -> Container {
    let Resources { memory, cpu, pids, .. } = &spec.linux.resources;
    let mut container = Container::new(CONTAINER, mounts::ROOT);
    container =
        spec.hostname.iter().filter(|it| !it.is_empty()).fold(container, Container::hostname);
    container =
        spec.domainname.iter().fold(container, |it, name| it.sysctl("kernel.domainname", name));
    container =
        spec.linux.sysctl.iter().fold(container, |it, (name, value)| it.sysctl(name, value));
    container = spec.linux.masked_paths.iter().fold(container, Container::mask);
    container = spec.linux.readonly_paths.iter().fold(container, Container::read_only);
    container = spec.root.readonly.then_some("/").into_iter().fold(container, Container::read_only);
    let limits = [
        ("memory.max", positive(memory.limit).map(|it| it.to_string())),
        ("pids.max", positive(pids.limit).map(|it| it.to_string())),
        ("cpu.max", positive(cpu.quota).map(|quota| format!("{quota} {}", period(cpu)))),
    ];
    limits.into_iter().fold(container, |it, (file, value)| {
        value.into_iter().fold(it, |it, value| it.limit(file, value))
    })
}

fn period(cpu: &Cpu) -> u64 {
    if cpu.period > 0 { cpu.period } else { DEFAULT_PERIOD }
}

/// An ordinary user's files become root's, and the guest has no other ids.
fn maps_ids(spec: &Spec) -> bool {
    let maps = [
        (&spec.linux.uid_mappings, geteuid().as_raw()),
        (&spec.linux.gid_mappings, getegid().as_raw()),
    ];
    let is_more = maps.iter().any(|(ranges, own)| {
        ranges.iter().any(|it| (it.container, it.host, it.size) != (0, *own, 1))
    });
    if !geteuid().is_root() && is_more {
        ignoring("linux.uidMappings and gidMappings", "an ordinary user has only its own ids");
    }
    geteuid().is_root()
}

impl Plan {
    /// Finds all that can be wrong before a boot.
    pub fn new(spec: &Spec, host: &Host) -> Result<Self> {
        let Resources { memory, cpu, .. } = &spec.linux.resources;
        let affinity = Some(&cpu.cpus).filter(|it| !it.is_empty()).map(|list| {
            cpu_set(list).with_context(|| {
                format!("linux.resources.cpu.cpus is a list like 0-3,7, unlike {list:?}")
            })
        });
        let affinity = affinity.transpose()?;
        let at_hand =
            affinity.map_or(thread::available_parallelism()?.get() as u64, |it| it.count().into());
        let wanted =
            positive(cpu.quota).map_or(MAX_DEFAULT_CPUS, |quota| quota.div_ceil(period(cpu)));
        let cpus = annotation(spec, CPUS)?.unwrap_or(wanted.min(at_hand).min(254) as u32);
        let fitting = positive(memory.limit)
            .map(|it| (it + it / 32 + KERNEL_MEMORY).next_multiple_of(2 * MIB));
        let size = annotation(spec, MEMORY)?
            .map(|it| u64::from(it) * MIB)
            .or(fitting)
            .unwrap_or(DEFAULT_MEMORY);
        let mut vm = Vm::builder().cpus(cpus).memory(size).sandbox(host.sandbox);
        vm = host
            .kernel
            .iter()
            .fold(vm.balloon(Balloon::new().free_page_reporting(true)), VmBuilder::kernel);

        let mut command = spec.process.to_command()?;
        let (binds, container) = Binds::plan(spec, container(spec))?;
        command.in_new_container(container);
        namespaces::warn_of_shared(spec);
        if spec.namespace("network").is_none() {
            ignoring(
                "the shared network namespace",
                "a VM can only connect outwards, through passt",
            );
        }
        ringlet::host::check_kvm().context("KVM is not usable")?;
        Ok(Self { binds, command, vm, affinity, maps_ids: maps_ids(spec), sandbox: host.sandbox })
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
