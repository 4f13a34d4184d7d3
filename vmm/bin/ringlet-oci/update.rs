//! `update`: new limits, from a file or from runc's flags.

use std::fs;
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::json;

use crate::arguments::Id;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Update {
    /// A JSON file like config.json's `linux.resources`, or - for standard input
    #[arg(long, short, value_name = "FILE", conflicts_with = "Limits")]
    resources: Option<PathBuf>,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    pub container: Id,
}

#[derive(clap::Args)]
struct Limits {
    /// The memory limit, or -1 for none
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<i64>,
    /// The memory that is reclaimed last
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory_reservation: Option<i64>,
    /// The limit on memory plus swap
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory_swap: Option<i64>,
    /// The CPU time in each period, or -1 for no limit
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_quota: Option<i64>,
    /// The quota's period
    #[arg(long, value_name = "MICROSECONDS", requires = "cpu_quota")]
    cpu_period: Option<u64>,
    /// The CPU shares, of which the default is 1024
    #[arg(long, value_name = "N")]
    cpu_share: Option<u64>,
    /// The host's CPUs to use, such as 0-3,7
    #[arg(long, value_name = "LIST")]
    cpuset_cpus: Option<String>,
    /// The host's memory nodes to use
    #[arg(long, value_name = "LIST")]
    cpuset_mems: Option<String>,
    /// The most processes, or -1 for no limit
    #[arg(long, value_name = "N")]
    pids_limit: Option<i64>,
    /// The weight for block I/O, from 10 to 1000
    #[arg(long, value_name = "N")]
    blkio_weight: Option<u64>,
}

fn parse_size(text: &str) -> Result<i64> {
    if text == "-1" {
        return Ok(-1);
    }
    Ok(ringlet_sys::units::size(text).map_err(anyhow::Error::msg)?.try_into()?)
}

impl Update {
    pub fn to_json(&self) -> Result<Vec<u8>> {
        let limits = &self.limits;
        match &self.resources {
            Some(path) if path.as_os_str() == "-" => {
                let mut json = Vec::new();
                io::stdin().read_to_end(&mut json)?;
                Ok(json)
            }
            Some(path) => fs::read(path).with_context(|| format!("can't read {}", path.display())),
            None => Ok(serde_json::to_vec(&json!({
                "memory": {
                    "limit": limits.memory,
                    "reservation": limits.memory_reservation,
                    "swap": limits.memory_swap,
                },
                "cpu": {
                    "quota": limits.cpu_quota,
                    "period": limits.cpu_period,
                    "shares": limits.cpu_share,
                    "cpus": limits.cpuset_cpus,
                    "mems": limits.cpuset_mems,
                },
                "pids": { "limit": limits.pids_limit },
                "blockIO": { "weight": limits.blkio_weight },
            }))?),
        }
    }
}
