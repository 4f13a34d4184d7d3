//! `linux.resources`. Limits on what the guest's kernel allocates go to a cgroup in the guest. Limits
//! on what the VM takes from the host go to a cgroup on the host.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::reader;
use crate::Container;

const DEFAULT_PERIOD: u64 = 100_000;
const DEFAULT_SHARES: u64 = 1024;
/// This cgroup file exists only if the host accounts for swap.
pub const SWAP_LIMIT_FILE: &str = "memory.swap.max";

/// A limit of 0 or less means no limit.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Resources {
    memory: Memory,
    pub cpu: Cpu,
    pids: Pids,
    devices: Vec<DeviceRule>,
    #[serde(rename = "blockIO")]
    block_io: BlockIo,
    /// Accepted and unused: the guest has no hugetlb pages, so it is within any such limit.
    hugepage_limits: Value,
    unified: BTreeMap<String, String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Memory {
    limit: i64,
    reservation: i64,
    /// The limit on memory plus swap.
    swap: i64,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Cpu {
    quota: i64,
    period: u64,
    burst: i64,
    pub shares: u64,
    idle: i64,
    pub cpus: String,
    mems: String,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Pids {
    limit: i64,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct DeviceRule {
    allow: bool,
    r#type: String,
    major: Option<i64>,
    minor: Option<i64>,
    access: String,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct BlockIo {
    weight: u64,
    throttle_read_bps_device: Vec<Throttle>,
    throttle_write_bps_device: Vec<Throttle>,
    #[serde(rename = "throttleReadIOPSDevice")]
    throttle_read_iops_device: Vec<Throttle>,
    #[serde(rename = "throttleWriteIOPSDevice")]
    throttle_write_iops_device: Vec<Throttle>,
}

#[derive(Deserialize, Serialize)]
struct Throttle {
    major: u32,
    minor: u32,
    rate: u64,
}

fn positive(limit: i64) -> Option<u64> {
    (limit > 0).then_some(limit as u64)
}

/// Whether a file of `unified` belongs to the guest's cgroup.
fn is_for_guest(file: &str) -> bool {
    let is_swap = file.starts_with("memory.swap.") || file.starts_with("memory.zswap.");
    let prefixes = ["memory.", "pids.", "cpu.max", "cgroup.max."];
    !is_swap && prefixes.iter().any(|prefix| file.starts_with(prefix))
}

impl Cpu {
    fn period(&self) -> u64 {
        if self.period > 0 { self.period } else { DEFAULT_PERIOD }
    }

    /// How many CPUs it takes to use up the quota.
    pub fn cpus_for_quota(&self) -> Option<u64> {
        positive(self.quota).map(|quota| quota.div_ceil(self.period()))
    }

    pub fn lifts_quota(&self) -> bool {
        self.quota < 0
    }

    pub fn weight(&self) -> u64 {
        (self.shares.saturating_mul(100) / DEFAULT_SHARES).clamp(1, 10_000)
    }

    pub fn has_default_shares(&self) -> bool {
        matches!(self.shares, 0 | DEFAULT_SHARES)
    }
}

impl DeviceRule {
    fn add_to(&self, container: Container) -> Result<Container> {
        let is_block = match &*self.r#type {
            "" | "a" => None,
            "b" => Some(true),
            "c" => Some(false),
            other => bail!("a type in linux.resources.devices is a, b or c, unlike {other:?}"),
        };
        let access = self.access();
        ensure!(
            access.chars().all(|letter| "rwm".contains(letter)),
            "an access in linux.resources.devices has the letters r, w and m, unlike {access:?}"
        );
        Ok(container.device_rule(self.allow, is_block, self.numbers(), access))
    }

    fn access(&self) -> &str {
        if self.access.is_empty() { "rwm" } else { &self.access }
    }

    /// The major and minor numbers. A missing or negative number matches any device.
    fn numbers(&self) -> (Option<u32>, Option<u32>) {
        let to_u32 = |number: i64| (number >= 0).then(|| number.try_into().unwrap_or(u32::MAX));
        (self.major.and_then(to_u32), self.minor.and_then(to_u32))
    }

    fn names_a_disk(&self) -> bool {
        self.r#type == "b" && matches!(self.numbers(), (Some(_), Some(_)))
    }

    fn allows_everything(&self) -> bool {
        let has_every_access = "rwm".chars().all(|letter| self.access().contains(letter));
        let has_every_device = matches!(&*self.r#type, "" | "a") && self.numbers() == (None, None);
        self.allow && has_every_access && has_every_device
    }
}

impl Resources {
    pub fn memory_limit(&self) -> Option<u64> {
        let unified = self.unified.get("memory.max").and_then(|text| text.trim().parse().ok());
        positive(unified.unwrap_or(self.memory.limit))
    }

    /// Reads the JSON of `update`. It has only the limits that change, and -1 lifts one.
    pub fn parse(json: &[u8]) -> Result<Self> {
        reader::parse(json, "linux.resources")
    }

    /// The limits that the guest enforces, as cgroup v2 files and their values.
    pub fn guest_limits(&self) -> Result<Vec<(String, String)>> {
        let Self { memory, cpu, pids, unified, .. } = self;
        let value_of = |limit: i64| positive(limit).map_or("max".into(), |limit| limit.to_string());
        let mut limits = Vec::new();
        if cpu.quota != 0 {
            // Without a period, the cgroup keeps the one that it has.
            let period = if cpu.period > 0 { format!(" {}", cpu.period) } else { String::new() };
            limits.push(("cpu.max".into(), value_of(cpu.quota) + &period));
        }
        if cpu.shares != 0 {
            limits.push(("cpu.weight".into(), cpu.weight().to_string()));
        }
        for (file, limit) in [("memory.max", memory.limit), ("pids.max", pids.limit)] {
            if limit != 0 {
                limits.push((file.into(), value_of(limit)));
            }
        }
        for (file, limit) in [("memory.low", memory.reservation), ("cpu.max.burst", cpu.burst)] {
            if limit != 0 {
                limits.push((file.into(), limit.max(0).to_string()));
            }
        }
        for (file, value) in unified {
            ensure!(!file.contains('/'), "linux.resources.unified names files, unlike {file:?}");
            if is_for_guest(file) || file == "cpu.weight" {
                limits.push((file.clone(), value.clone()));
            }
        }
        Ok(limits)
    }

    /// The access to a block device that the last rule with its numbers allows, such as `rw`.
    pub fn access_to_disk(&self, major: u32, minor: u32) -> Option<&str> {
        let is_for_disk =
            |rule: &&DeviceRule| rule.r#type == "b" && rule.numbers() == (Some(major), Some(minor));
        self.devices.iter().rfind(is_for_disk).filter(|rule| rule.allow).map(DeviceRule::access)
    }

    /// Adds the limits and device rules that the guest enforces.
    pub fn add_guest_limits(&self, mut container: Container) -> Result<Container> {
        for (file, value) in self.guest_limits()? {
            container = container.limit(file, value);
        }
        let devices = &self.devices;
        if devices.last().is_some_and(|rule| !rule.allows_everything()) {
            // The numbers of the host's block devices mean other devices in the guest.
            for rule in devices.iter().filter(|rule| !rule.names_a_disk()) {
                container = rule.add_to(container)?;
            }
            // As in runc, mknod is always allowed. The rules decide whether the node can be opened.
            container = container.device_rule(true, None, (None, None), "m");
        }
        Ok(container)
    }

    /// The limits that the host enforces, as cgroup v2 files and their values.
    pub fn host_limits(&self) -> Vec<(&str, String)> {
        let Self { memory, cpu, block_io, unified, .. } = self;
        let mut limits = Vec::<(&str, String)>::new();
        if !cpu.has_default_shares() {
            limits.push(("cpu.weight", cpu.weight().to_string()));
        }
        if cpu.idle != 0 {
            limits.push(("cpu.idle", cpu.idle.to_string()));
        }
        if !cpu.mems.is_empty() {
            limits.push(("cpuset.mems", cpu.mems.clone()));
        }
        // The guest has no swap, but the host may swap the guest's memory out.
        if let (Some(total), Some(limit)) = (positive(memory.swap), positive(memory.limit)) {
            limits.push((SWAP_LIMIT_FILE, total.saturating_sub(limit).to_string()));
        }
        if block_io.weight > 0 {
            // Scale cgroup v1's range, 10 to 1,000, to cgroup v2's, 1 to 10,000.
            let weight = 1 + (block_io.weight.clamp(10, 1000) - 10) * 9999 / 990;
            limits.push(("io.weight", weight.to_string()));
        }
        for (key, throttles) in [
            ("rbps", &block_io.throttle_read_bps_device),
            ("wbps", &block_io.throttle_write_bps_device),
            ("riops", &block_io.throttle_read_iops_device),
            ("wiops", &block_io.throttle_write_iops_device),
        ] {
            for Throttle { major, minor, rate } in throttles.iter().filter(|limit| limit.rate > 0) {
                limits.push(("io.max", format!("{major}:{minor} {key}={rate}")));
            }
        }
        for (file, value) in unified.iter().filter(|(file, _)| !is_for_guest(file)) {
            limits.push((file, value.clone()));
        }
        limits
    }
}
