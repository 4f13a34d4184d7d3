//! The size of a pod's VM, which its first container decides.

use std::path::Path;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use rustix::thread::CpuSet;

use crate::containers::spec::Spec;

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

#[derive(Clone, Copy)]
pub struct Size {
    pub cpus: u32,
    pub memory: u64,
    /// Whether an annotation has set the memory.
    is_memory_chosen: bool,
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

/// The numbers in a file of the pod's cgroup, up to the word `max`.
fn read_limit(pod_cgroup: Option<&Path>, file: &str) -> Vec<u64> {
    let text = pod_cgroup.and_then(|cgroup| fs::read_to_string(cgroup.join(file)).ok());
    text.unwrap_or_default().split_whitespace().map_while(|word| word.parse().ok()).collect()
}

fn vcpu_count(spec: &Spec, pod_cgroup: Option<&Path>) -> Result<u32> {
    let cpu = &spec.linux.resources.cpu;
    let mut available = thread::available_parallelism()?.get() as u64;
    if !cpu.cpus.is_empty() {
        let mut set = CpuSet::new();
        parse_cpu_list(&cpu.cpus, &mut set)?;
        available = set.count().into();
    }
    let for_pod = match read_limit(pod_cgroup, "cpu.max")[..] {
        [quota, period] if period > 0 => Some(quota.div_ceil(period)),
        _ => None,
    };
    let wanted = cpu.cpus_for_quota().or(for_pod).unwrap_or(MAX_DEFAULT_VCPUS);
    let count = wanted.min(available).min(MAX_VCPUS) as u32;
    Ok(numeric_annotation(spec, CPUS_ANNOTATION)?.unwrap_or(count))
}

fn memory_size(spec: &Spec, pod_cgroup: Option<&Path>) -> u64 {
    // With more RAM than this, the host would kill the whole VM before the guest reclaimed anything.
    if let [limit] = read_limit(pod_cgroup, "memory.max")[..] {
        return (limit - limit / 256).saturating_sub(HOST_MEMORY).max(KERNEL_MEMORY / 2);
    }
    let limited = spec.annotations.get(SANDBOX_MEMORY_ANNOTATION).filter(|_| spec.is_pod_sandbox());
    let limited: u64 =
        limited.and_then(|text| text.parse::<i64>().ok()?.try_into().ok()).unwrap_or(0);
    match spec.linux.resources.memory_limit() {
        Some(limit) => limit + limit / 32 + KERNEL_MEMORY,
        None => limited + limited / 32 + DEFAULT_MEMORY,
    }
}

impl Size {
    /// `pod_cgroup` is the cgroup on the host in which an engine limits all of the pod's containers.
    pub fn new(spec: &Spec, pod_cgroup: Option<&Path>) -> Result<Self> {
        let chosen = numeric_annotation(spec, MEMORY_ANNOTATION)?.map(|mib| u64::from(mib) * MIB);
        Ok(Self {
            cpus: vcpu_count(spec, pod_cgroup)?,
            memory: chosen
                .unwrap_or_else(|| memory_size(spec, pod_cgroup).next_multiple_of(2 * MIB)),
            is_memory_chosen: chosen.is_some(),
        })
    }

    /// Fails if a container would run out of memory below its `limit`, unless the user chose that.
    pub fn check_memory_limit(&self, limit: Option<u64>) -> Result<()> {
        let limit = limit.unwrap_or(0);
        ensure!(
            self.is_memory_chosen || limit <= self.memory,
            "a memory limit of {} MiB exceeds the {} MiB of the VM, which can't grow; create the first \
            container with the annotation {MEMORY_ANNOTATION}, or give its pod a higher limit or overhead",
            limit / MIB,
            self.memory / MIB
        );
        Ok(())
    }
}
