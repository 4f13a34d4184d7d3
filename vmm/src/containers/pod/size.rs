//! The size of a pod's VM. Its first container decides the size at the boot, and then it follows the
//! limits of all containers.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};

use crate::arch::Feature;
use crate::containers::spec::{Resources, Spec};
use crate::{Vm, VmBuilder};

pub const CPUS_ANNOTATION: &str = "ringlet.cpus";
pub const MEMORY_ANNOTATION: &str = "ringlet.memory-mib";
/// containerd's sum of the memory limits of those containers that have one.
const SANDBOX_MEMORY_ANNOTATION: &str = "io.kubernetes.cri.sandbox-memory";

const MIB: u64 = 1 << 20;
const DEFAULT_MEMORY: u64 = 1024 * MIB;
/// The guest kernel gets this much RAM, plus 1/32 of the memory limit.
const KERNEL_MEMORY: u64 = 128 * MIB;
/// The runtime's processes need this much beside the VM's RAM, plus 1/256 of that for page tables.
const HOST_MEMORY: u64 = 16 * MIB;
/// The most vCPUs that a VM without a CPU quota gets, since each vCPU slows the boot.
const MAX_DEFAULT_VCPUS: u64 = 8;
const MAX_VCPUS: u64 = 254;
/// The most that is added to a VM's memory, since a guest has only so many addresses.
const MAX_GROWTH: u64 = 256 << 30;
const GROWTH_UNIT: u64 = 128 * MIB;
const GROWTH_TIMEOUT: Duration = Duration::from_secs(30);
const GROWTH_CHECK_INTERVAL: Duration = Duration::from_millis(2);

/// Those limits of a container that its VM must be large enough for.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Demand {
    memory: Option<u64>,
    cpus: Option<u64>,
}

impl Demand {
    pub fn new(resources: &Resources) -> Self {
        let cpu = &resources.cpu;
        let cpus = cpu.cpus_for_quota().or(cpu.lifts_quota().then_some(u64::MAX));
        Self { memory: resources.memory_limit(), cpus }
    }

    /// The higher of each limit.
    pub fn max(self, other: Self) -> Self {
        Self { memory: self.memory.max(other.memory), cpus: self.cpus.max(other.cpus) }
    }

    /// What an update leaves out stays as it is.
    pub fn update(&mut self, new: Self) {
        *self = Self { memory: new.memory.or(self.memory), cpus: new.cpus.or(self.cpus) };
    }
}

/// A file of the cgroup on the host in which an engine limits all of a pod's containers. It stays open,
/// since the pod's process is confined later.
#[derive(Clone)]
struct PodLimit(Option<Arc<File>>);

impl PodLimit {
    fn open(pod_cgroup: Option<&Path>, name: &str) -> Self {
        Self(pod_cgroup.and_then(|cgroup| File::open(cgroup.join(name)).ok()).map(Arc::new))
    }

    /// The numbers in the file, up to the word `max`.
    fn read(&self) -> Vec<u64> {
        let mut text = [0; 64];
        let len = self.0.as_ref().and_then(|file| file.read_at(&mut text, 0).ok()).unwrap_or(0);
        let text = String::from_utf8_lossy(&text[..len]);
        text.split_whitespace().map_while(|word| word.parse().ok()).collect()
    }

    fn cpus(&self) -> Option<u64> {
        match self.read()[..] {
            [quota, period] if period > 0 => Some(quota.div_ceil(period)),
            _ => None,
        }
    }

    /// With more RAM than this, the host would kill the whole VM before the guest reclaimed anything.
    fn memory(&self) -> Option<u64> {
        let limit = *self.read().first()?;
        Some((limit - limit / 256).saturating_sub(HOST_MEMORY).max(KERNEL_MEMORY / 2))
    }
}

#[derive(Clone)]
pub struct Size {
    cpus: u32,
    max_cpus: u32,
    memory: u64,
    /// This is 0 if an annotation has set the memory.
    max_growth: u64,
    pod_cpus: PodLimit,
    pod_memory: PodLimit,
}

/// Adds the CPUs of a list such as `0-3,7` to `set`.
pub fn parse_cpu_list(list: &str, set: &mut CpuSet) -> Result<()> {
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let ends = first.trim().parse().ok().zip(last.trim().parse().ok());
        let (first, last): (usize, usize) =
            ends.filter(|(first, last)| first <= last && *last < CpuSet::MAX_CPU).with_context(
                || format!("linux.resources.cpu.cpus is a list like 0-3,7, unlike {list:?}"),
            )?;
        (first..=last).for_each(|cpu| set.set(cpu));
    }
    Ok(())
}

fn numeric_annotation(spec: &Spec, key: &str) -> Result<Option<u32>> {
    let Some(text) = spec.annotations.get(key) else { return Ok(None) };
    let number = text
        .parse()
        .with_context(|| format!("the annotation {key} is a whole number, unlike {text:?}"))?;
    Ok(Some(number))
}

/// The number of vCPUs at the boot, and the most that the VM can get.
fn vcpu_counts(spec: &Spec, pod_cpus: &PodLimit) -> Result<[u32; 2]> {
    let cpu = &spec.linux.resources.cpu;
    let mut available = thread::available_parallelism()?.get() as u64;
    if !cpu.cpus.is_empty() {
        let mut set = CpuSet::new();
        parse_cpu_list(&cpu.cpus, &mut set)?;
        available = set.count().into();
    }
    let wanted = cpu.cpus_for_quota().or(pod_cpus.cpus()).unwrap_or(MAX_DEFAULT_VCPUS);
    let counts = [wanted, wanted.max(MAX_DEFAULT_VCPUS)];
    let counts = counts.map(|count| count.min(available).min(MAX_VCPUS) as u32);
    // The quotas hold in the guest's cgroups, however many vCPUs there are.
    let counts = if Feature::CpuHotplug.exists() { counts } else { [counts[1]; 2] };
    Ok(numeric_annotation(spec, CPUS_ANNOTATION)?.map_or(counts, |count| [count; 2]))
}

/// The RAM for containers whose limits add up to `limited`.
fn memory_for(limited: u64, has_unlimited: bool) -> u64 {
    let rest = if has_unlimited { DEFAULT_MEMORY } else { KERNEL_MEMORY };
    limited.saturating_add(limited / 32 + rest)
}

fn memory_at_boot(spec: &Spec) -> u64 {
    let limited = spec.annotations.get(SANDBOX_MEMORY_ANNOTATION).filter(|_| spec.is_pod_sandbox());
    let limited: u64 =
        limited.and_then(|text| text.parse::<i64>().ok()?.try_into().ok()).unwrap_or(0);
    match spec.linux.resources.memory_limit() {
        Some(limit) => memory_for(limit, false),
        None => memory_for(limited, true),
    }
}

impl Size {
    /// `pod_cgroup` is the cgroup on the host in which an engine limits all of the pod's containers.
    pub fn new(spec: &Spec, pod_cgroup: Option<&Path>) -> Result<Self> {
        let pod_cpus = PodLimit::open(pod_cgroup, "cpu.max");
        let pod_memory = PodLimit::open(pod_cgroup, "memory.max");
        let [cpus, max_cpus] = vcpu_counts(spec, &pod_cpus)?;
        let (memory, max_growth) = match numeric_annotation(spec, MEMORY_ANNOTATION)? {
            Some(mib) => (u64::from(mib) * MIB, 0),
            None => {
                let host = rustix::system::sysinfo();
                let host_memory = host.totalram * u64::from(host.mem_unit);
                let memory = pod_memory.memory().unwrap_or_else(|| memory_at_boot(spec));
                let growth = host_memory.min(MAX_GROWTH).next_multiple_of(GROWTH_UNIT);
                (memory.next_multiple_of(2 * MIB), growth)
            }
        };
        Ok(Self { cpus, max_cpus, memory, max_growth, pod_cpus, pod_memory })
    }

    pub fn configure(&self, vm: VmBuilder) -> VmBuilder {
        vm.cpus(self.cpus)
            .max_cpus(self.max_cpus)
            .memory(self.memory)
            .hotplug_memory(self.max_growth)
    }

    /// Fails if the pod's own limit would leave a container out of memory below its limit.
    pub fn check(&self, demand: Demand) -> Result<()> {
        if let (Some(limit), Some(most), 1..) =
            (demand.memory, self.pod_memory.memory(), self.max_growth)
        {
            let most = most.next_multiple_of(2 * MIB).max(self.memory);
            ensure!(
                limit <= most,
                "a memory limit of {} MiB exceeds the {} MiB that the pod's limit leaves its VM; give the \
                 pod a higher limit or overhead",
                limit / MIB,
                most / MIB
            );
        }
        Ok(())
    }

    /// The vCPUs and the RAM for containers with these demands. RAM stays at least as at the boot.
    fn needed_for(&self, demands: &[Demand]) -> (u32, u64) {
        let quotas: Option<Vec<_>> = demands.iter().map(|demand| demand.cpus).collect();
        let quotas = quotas.map(|quotas| quotas.into_iter().fold(0, u64::saturating_add));
        let cpus = self.pod_cpus.cpus().or(quotas).unwrap_or(u64::MAX);
        let limited =
            demands.iter().filter_map(|demand| demand.memory).fold(0, u64::saturating_add);
        let has_unlimited = demands.iter().any(|demand| demand.memory.is_none());
        let memory = self.pod_memory.memory().unwrap_or(memory_for(limited, has_unlimited));
        let growth = memory.saturating_sub(self.memory).min(self.max_growth);
        let least_cpus = if self.cpus == self.max_cpus { self.cpus } else { 1 };
        let cpus = cpus.clamp(least_cpus.into(), self.max_cpus.into()) as u32;
        (cpus, self.memory + growth.next_multiple_of(2 * MIB))
    }
}

/// Keeps a running VM at the size that its containers need.
pub struct Resizer {
    size: Size,
    /// By the container's name.
    demands: BTreeMap<String, Demand>,
    /// The vCPUs and the RAM that the VM was last given.
    current: (u32, u64),
}

impl Resizer {
    pub fn new(size: Size) -> Self {
        Self { current: (size.cpus, size.memory), size, demands: BTreeMap::new() }
    }

    pub fn update(&mut self, name: &str, demand: Demand) {
        self.demands.entry(name.into()).or_default().update(demand);
    }

    pub fn demand(&self, name: &str) -> Demand {
        self.demands.get(name).copied().unwrap_or_default()
    }

    pub fn remove(&mut self, name: &str) {
        self.demands.remove(name);
    }

    /// Returns once the VM has grown. It shrinks later, as far as the guest can.
    pub fn fit(&mut self, vm: &Vm) -> Result<()> {
        if self.demands.is_empty() {
            return Ok(());
        }
        let (cpus, memory) = self.size.needed_for(&Vec::from_iter(self.demands.values().copied()));
        if cpus != self.current.0 {
            vm.resize_cpus(cpus)?;
            self.current.0 = cpus;
        }
        if memory != self.current.1 {
            vm.resize_memory(memory)?;
            self.current.1 = memory;
            let deadline = Instant::now() + GROWTH_TIMEOUT;
            // Linux may plug memory in blocks that are larger than the device's.
            while vm.memory_size() + 2 * MIB < memory && vm.try_wait()?.is_none() {
                ensure!(
                    Instant::now() < deadline,
                    "the VM has not grown to {} MiB; its kernel needs virtio-mem, or the first container \
                     the annotation {MEMORY_ANNOTATION}",
                    memory / MIB
                );
                thread::sleep(GROWTH_CHECK_INTERVAL);
            }
        }
        Ok(())
    }
}
