//! The flags that describe vCPUs.

use std::time::Duration;

use clap::ValueEnum;
use ringlet::VmBuilder;

use crate::options::{Options, parsed};

type Affinity = Vec<(u32, Vec<usize>)>;

/// A bound on ranges, so that none takes much memory before it is checked.
const MAX_HOST_CPUS: usize = rustix::thread::CpuSet::MAX_CPU;

#[derive(Clone)]
pub struct Cpus {
    count: Option<u32>,
    affinity: Affinity,
    halt_polling: Option<Duration>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Latency {
    /// Idle vCPUs sleep
    Normal,
    /// Idle vCPUs keep their processors; each needs an affinity
    Low,
}

impl From<Latency> for ringlet::Latency {
    fn from(latency: Latency) -> Self {
        match latency {
            Latency::Normal => Self::Normal,
            Latency::Low => Self::Low,
        }
    }
}

impl Cpus {
    pub fn parse<O: Options + ?Sized>(options: &O) -> Result<Self, String> {
        let list = options.list(&["boot", "affinity", "halt_poll_ns"])?;
        Ok(Self {
            count: list.get("boot", parsed)?,
            affinity: list.get("affinity", affinity)?.unwrap_or_default(),
            halt_polling: list.get("halt_poll_ns", parsed)?.map(Duration::from_nanos),
        })
    }

    pub fn add_to(self, builder: VmBuilder) -> VmBuilder {
        let pin = |builder: VmBuilder, (vcpu, host_cpus)| builder.pin(vcpu, host_cpus);
        let builder = self.count.into_iter().fold(builder, VmBuilder::cpus);
        let builder = self.affinity.into_iter().fold(builder, pin);
        self.halt_polling.into_iter().fold(builder, VmBuilder::halt_polling)
    }
}

fn host_cpus(list: &str) -> Option<Vec<usize>> {
    let mut cpus = std::collections::BTreeSet::new();
    for item in list.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last): (usize, usize) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last).then_some(())?;
        cpus.extend((first..=last).take(MAX_HOST_CPUS + 1));
    }
    Some(cpus.into_iter().collect())
}

fn affinity(text: &str) -> Result<Affinity, String> {
    let entry = |entry: &str| {
        let (vcpu, list) = entry.trim_start_matches(',').split_once("@[")?;
        Some((vcpu.trim().parse().ok()?, host_cpus(list)?))
    };
    let entries = text.strip_prefix('[').and_then(|it| it.strip_suffix("]]"));
    let entries: Affinity = (entries.and_then(|it| it.split(']').map(entry).collect()))
        .ok_or("write each vCPU with the host's processors, as in [0@[2],1@[3,6-7]]")?;
    let mut seen = std::collections::BTreeSet::new();
    match entries.iter().find(|(vcpu, _)| !seen.insert(vcpu)) {
        Some((vcpu, _)) => Err(format!("vCPU {vcpu} is given twice")),
        None => Ok(entries),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn affinities() {
        let cpus = Cpus::parse("affinity=[1@[3, 6-8], 0@[2]],boot=2").unwrap();
        assert_eq!(
            (cpus.count, cpus.affinity),
            (Some(2), vec![(1, vec![3, 6, 7, 8]), (0, vec![2])])
        );
        for bad in ["[]", "0@[1]", "[0@1]", "[0@[]]", "[0@[2-1]]", "[0@[1]", "[0@[1],0@[2]]"] {
            assert!(affinity(bad).is_err(), "{bad}");
        }
    }
}
