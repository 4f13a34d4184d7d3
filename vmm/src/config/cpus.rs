//! The config of the vCPUs: how many there are, where they run, and what they do when idle.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use std::{fmt, thread};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::formats::{Nanoseconds, describe_format};
use super::topology::TopologyFormat;
use crate::arch::{MAX_VCPUS, Topology};
use crate::error::{Context, Result, invalid};

const MAX_HALT_POLLING: Duration = Duration::from_secs(1);

/// The trade between what an idle vCPU costs the host and how soon it wakes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Latency {
    /// An idle vCPU gives up its host CPU.
    #[default]
    #[serde(rename = "normal")]
    Normal,
    /// HLT and PAUSE cause no VM exit, where KVM allows that. Every vCPU must be pinned, and keeps
    /// its host CPU even when idle.
    #[serde(rename = "low")]
    Low,
}

/// What may run on the sibling hyperthreads of a vCPU, and so spy on it or be spied on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
#[non_exhaustive]
pub enum CoreScheduling {
    /// Anything.
    #[default]
    #[serde(rename = "Off")]
    Off,
    /// Only the vCPUs of this VM.
    #[serde(rename = "Vm")]
    Vm,
    /// Nothing.
    #[serde(rename = "Vcpu")]
    Vcpu,
}

/// The host CPUs of each pinned vCPU.
type Pins = BTreeMap<u32, Vec<usize>>;

/// The vCPUs.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "Cpus", default)]
pub(crate) struct CpuConfig {
    /// The number of vCPUs, from 1 to 254.
    #[serde(rename = "boot_vcpus")]
    pub count: u32,
    /// The most vCPUs that a resize can give the guest. By default, the number is fixed.
    #[serde(rename = "max_vcpus")]
    pub max_count: Option<u32>,
    /// How all possible vCPUs are grouped. By default, each is a core of one package.
    #[serde(rename = "topology", with = "TopologyFormat")]
    pub topology: Option<Topology>,
    /// The most bits in a guest physical address, from 36. By default the host's.
    #[serde(rename = "max_phys_bits")]
    pub max_address_bits: Option<u8>,
    /// What may share a host core with a vCPU: anything, this VM's vCPUs, or nothing.
    #[serde(rename = "core_scheduling")]
    pub core_scheduling: CoreScheduling,
    /// Whether the machine has a CPU hotplug controller. It keeps that once all vCPUs are plugged.
    #[serde(rename = "_hotplug")]
    #[cfg_attr(test, schemars(skip))]
    pub has_hotplug: bool,
    /// The host CPUs that each vCPU may run on.
    #[serde(rename = "affinity", with = "Affinity")]
    pub affinity: Pins,
    /// How many nanoseconds an idle vCPU polls before it sleeps. Ringlet's own.
    #[serde(rename = "halt_poll_ns", with = "Nanoseconds")]
    pub halt_polling: Option<Duration>,
    #[serde(rename = "_latency")]
    #[cfg_attr(test, schemars(skip))]
    pub latency: Latency,
}

impl Default for CpuConfig {
    fn default() -> Self {
        Self {
            count: 1,
            max_count: None,
            topology: None,
            max_address_bits: None,
            core_scheduling: CoreScheduling::Off,
            has_hotplug: false,
            affinity: Pins::new(),
            halt_polling: None,
            latency: Latency::default(),
        }
    }
}

impl CpuConfig {
    /// The number of vCPUs that are present or can be added.
    pub(crate) fn max(&self) -> u32 {
        self.max_count.unwrap_or(self.count)
    }

    /// Only for a checked config.
    pub(crate) fn topology(&self) -> Topology {
        self.topology.unwrap_or(Topology::flat(self.max() as u8))
    }

    pub(super) fn check(&self) -> Result<()> {
        if !(1..=MAX_VCPUS).contains(&self.count) {
            invalid!("a VM has 1 to {MAX_VCPUS} vCPUs, not {}", self.count);
        }
        let max = self.max();
        if !(self.count..=MAX_VCPUS).contains(&max) {
            invalid!(
                "the most vCPUs are from {}, as at the boot, to {MAX_VCPUS}, not {max}",
                self.count
            );
        }
        if let Some(topology) = self.topology {
            if topology.count() != max {
                invalid!("the topology has {} vCPUs, and the VM up to {max}", topology.count());
            }
            if !topology.fits() {
                invalid!("the topology needs more than 255 APIC ids; use powers of two in it");
            }
        }
        if let Some(bits @ ..36) = self.max_address_bits {
            invalid!("max_phys_bits is at least 36, not {bits}");
        }
        if let Some(limit) = self.halt_polling
            && limit > MAX_HALT_POLLING
        {
            invalid!("halt polling lasts at most a second, not {limit:?}");
        }
        if !self.affinity.is_empty() {
            self.check_affinity(&available_host_cpus()?)?;
        }
        if self.latency == Latency::Low
            && let Some(vcpu) = (0..max).find(|vcpu| !self.affinity.contains_key(vcpu))
        {
            invalid!("low latency needs every vCPU pinned; give vCPU {vcpu} an affinity");
        }
        Ok(())
    }

    fn check_affinity(&self, available: &CpuSet) -> Result<()> {
        let is_available = |&cpu: &usize| cpu < CpuSet::MAX_CPU && available.is_set(cpu);
        for (&vcpu, host_cpus) in &self.affinity {
            if vcpu >= self.max() {
                invalid!("there is no vCPU {vcpu} to pin; they go from 0 to {}", self.max() - 1);
            }
            if host_cpus.is_empty() {
                invalid!("vCPU {vcpu} is pinned to nothing; name a CPU of the host");
            }
            if let Some(cpu) = host_cpus.iter().find(|cpu| !is_available(cpu)) {
                let others: Vec<_> = (0..CpuSet::MAX_CPU).filter(is_available).collect();
                invalid!("this process can't use the host's CPU {cpu}; choose among {others:?}");
            }
        }
        Ok(())
    }
}

/// The CPUs that a thread of this process may be pinned to. The current affinity lacks isolated CPUs,
/// so a scratch thread asks for all CPUs and reads back what it got.
fn available_host_cpus() -> Result<CpuSet> {
    let ask_for_all = || {
        let mut all = CpuSet::new();
        for cpu in 0..CpuSet::MAX_CPU {
            all.set(cpu);
        }
        sched_setaffinity(None, &all)?;
        sched_getaffinity(None)
    };
    let thread = thread::Builder::new().spawn(ask_for_all).context("start a thread")?;
    thread.join().expect("the thread doesn't panic").context("list the host's CPUs")
}

/// `[0@[2],1@[3,6-7]]` in a flag, and a list of [`Pin`]s elsewhere.
struct Affinity;
describe_format!(Affinity, "[VCPU@[CPU,...],...]", {
    "type": "array",
    "items": {
        "type": "object",
        "required": ["vcpu", "host_cpus"],
        "properties": {
            "vcpu": { "type": "integer" },
            "host_cpus": { "type": "array", "items": { "type": "integer" } },
        },
    },
});

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Pin {
    #[serde(rename = "vcpu")]
    vcpu: u32,
    #[serde(rename = "host_cpus")]
    host_cpus: BTreeSet<usize>,
}

impl Affinity {
    fn serialize<S: Serializer>(pins: &Pins, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(
            pins.iter()
                .map(|(&vcpu, cpus)| Pin { vcpu, host_cpus: cpus.iter().copied().collect() }),
        )
    }

    fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Pins, D::Error> {
        let mut pins = Pins::new();
        for Pin { vcpu, host_cpus } in input.deserialize_any(Self)? {
            if pins.insert(vcpu, host_cpus.into_iter().collect()).is_some() {
                return Err(de::Error::custom(format!("vCPU {vcpu} is given twice")));
            }
        }
        Ok(pins)
    }
}

impl<'de> Visitor<'de> for Affinity {
    type Value = Vec<Pin>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a list of objects with vcpu and host_cpus")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<Pin>, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(list))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<Pin>, E> {
        parse_pins(text)
            .ok_or_else(|| E::custom("write each vCPU with its host CPUs, as in [0@[2],1@[3,6-7]]"))
    }
}

fn parse_pins(text: &str) -> Option<Vec<Pin>> {
    let mut pins = Vec::new();
    for entry in text.strip_prefix('[')?.strip_suffix("]]")?.split(']') {
        let (vcpu, list) = entry.trim_start_matches(',').split_once("@[")?;
        pins.push(Pin { vcpu: vcpu.trim().parse().ok()?, host_cpus: parse_cpu_list(list)? });
    }
    Some(pins)
}

fn parse_cpu_list(list: &str) -> Option<BTreeSet<usize>> {
    let mut cpus = BTreeSet::new();
    for item in list.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let first: usize = first.trim().parse().ok()?;
        let last: usize = last.trim().parse().ok()?;
        if first > last {
            return None;
        }
        // The bound keeps a huge range from filling memory, and still fails the later check.
        cpus.extend((first..=last).take(CpuSet::MAX_CPU + 1));
    }
    Some(cpus)
}
