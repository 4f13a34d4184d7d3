//! A container's cgroup as a scope of systemd, through `busctl` and `systemctl`.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::containers::namespaces;

const START_TIMEOUT: Duration = Duration::from_secs(60);
const CHECK_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Deserialize, Serialize)]
pub struct Scope {
    slice: String,
    name: String,
    /// Whether the user's own systemd has the scope.
    is_rootless: bool,
}

/// The test of `sd_booted(3)`.
pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// The property that makes systemd write a value to a cgroup file.
fn property(file: &str, value: &str) -> Option<String> {
    let value = value.trim().replace("max", "infinity");
    let name = match file {
        "cpu.weight" => "CPUWeight",
        "cpuset.mems" => "AllowedMemoryNodes",
        "io.weight" => "IOWeight",
        "memory.swap.max" => "MemorySwapMax",
        "io.max" => {
            let (device, limit) = value.split_once(' ')?;
            let (key, rate) = limit.split_once('=').filter(|(_, rate)| !rate.contains(' '))?;
            let name = match key {
                "rbps" => "IOReadBandwidthMax",
                "wbps" => "IOWriteBandwidthMax",
                "riops" => "IOReadIOPSMax",
                _ => "IOWriteIOPSMax",
            };
            return Some(format!("{name}=/dev/block/{device} {rate}"));
        }
        _ => return None,
    };
    Some(format!("{name}={value}"))
}

impl Scope {
    /// Takes `slice:prefix:name`.
    pub fn parse(text: &str) -> Result<Self> {
        let [slice, prefix, name] = Vec::from_iter(text.split(':'))[..] else {
            bail!("with --systemd-cgroup, write it as slice:prefix:name");
        };
        let is_rootless = !namespaces::is_real_root();
        let default = if is_rootless { "user.slice" } else { "system.slice" };
        let slice = if slice.is_empty() { default } else { slice };
        ensure!(slice.ends_with(".slice"), "a slice's name ends in .slice");
        Ok(Self { slice: slice.into(), name: format!("{prefix}-{name}.scope"), is_rootless })
    }

    /// The cgroup that systemd would give the scope. Dashes nest slices, so `a-b.slice` is inside `a.slice`.
    pub fn path(&self) -> PathBuf {
        let mut path = PathBuf::new();
        if self.slice != "-.slice" {
            for (dash, _) in self.slice.match_indices('-') {
                path.push(format!("{}.slice", &self.slice[..dash]));
            }
            path.push(&self.slice);
        }
        path.join(&self.name)
    }

    fn run(&self, program: &str, arguments: &[&str]) -> Result<()> {
        let mut command = Command::new(program);
        command.arg(if self.is_rootless { "--user" } else { "--system" }).args(arguments);
        let output = command.stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("can't run {program}"))?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }

    /// Asks for the scope, with the process `pid` in it.
    pub fn start(&self, pid: i32) -> Result<()> {
        let manager = ["org.freedesktop.systemd1", "/org/freedesktop/systemd1"];
        let method = ["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"];
        let pid = pid.to_string();
        let properties: [&[&str]; 6] = [
            &["Slice", "s", &self.slice],
            &["PIDs", "au", "1", &pid],
            &["Delegate", "b", "true"],
            &["DefaultDependencies", "b", "false"],
            &["CollectMode", "s", "inactive-or-failed"],
            // The container's limit on processes is in the guest.
            &["TasksMax", "t", &u64::MAX.to_string()],
        ];
        let count = properties.len().to_string();
        let unit = [&self.name, "fail", &count];
        let call = [&["call", "--"][..], &manager, &method, &unit, &properties.concat(), &["0"]];
        self.run("busctl", &call.concat())
    }

    /// Waits until `cgroups_of_process` shows that systemd has moved the process, and returns the cgroup.
    pub fn wait_for(
        &self,
        cgroups_of_process: impl Fn() -> Result<Vec<PathBuf>>,
    ) -> Result<PathBuf> {
        let start = Instant::now();
        while start.elapsed() < START_TIMEOUT {
            if let Some(cgroup) =
                cgroups_of_process()?.pop().filter(|path| path.ends_with(&self.name))
            {
                return Ok(cgroup);
            }
            thread::sleep(CHECK_INTERVAL);
        }
        bail!("systemd hasn't started {}; see its journal", self.name)
    }

    /// Tells systemd of the limits that it would otherwise undo when it reloads.
    pub fn set_limits(&self, limits: &[(&str, String)]) -> Result<()> {
        let properties =
            Vec::from_iter(limits.iter().filter_map(|(file, value)| property(file, value)));
        if properties.is_empty() {
            return Ok(());
        }
        let mut arguments = vec!["set-property", "--runtime", "--", &self.name];
        arguments.extend(properties.iter().map(String::as_str));
        self.run("systemctl", &arguments)
    }

    /// Waits until the name can be used again.
    pub fn stop(&self) {
        // This fails if systemd has removed the empty scope already.
        let _ = self.run("systemctl", &["stop", "--", &self.name]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scope_has_the_cgroup_that_systemd_would_give_it() {
        for (unit, path) in [
            ("system.slice:docker:1", "system.slice/docker-1.scope"),
            ("-.slice:libpod:1", "libpod-1.scope"),
            ("a-b-c.slice:cri:1", "a.slice/a-b.slice/a-b-c.slice/cri-1.scope"),
        ] {
            assert_eq!(Scope::parse(unit).unwrap().path(), Path::new(path));
        }
        assert!(Scope::parse("/a/b").is_err() && Scope::parse("a:b:c").is_err());
    }

    #[test]
    fn limits_become_properties() {
        let device = property("io.max", "8:0 wbps=100").unwrap();
        assert_eq!(device, "IOWriteBandwidthMax=/dev/block/8:0 100");
        assert_eq!(property("memory.swap.max", "max").unwrap(), "MemorySwapMax=infinity");
        assert_eq!(property("cpu.idle", "1"), None);
    }
}
