//! Checks `config.json`, and translates it into a container for the guest.

use anyhow::{Context, Result, ensure};
use rustix::process::{getegid, geteuid};

use super::error::{Error, warn_ignored};
use super::mounts::{self, MountOptions, PlannedMount};
use super::namespaces::{self, NetworkMode};
use super::pod::Size;
use super::spec::{IdMapping, Spec};
use crate::Container;

pub struct Plan {
    /// Has no mounts, devices or shared namespaces yet.
    pub container: Container,
    pub mounts: Vec<PlannedMount>,
    pub network: NetworkMode,
    /// Whether the shares must apply the ID mappings of `config.json`.
    pub map_ids: bool,
}

/// Checks the text of a `config.json` as far as possible without looking at the host. Unsupported
/// restrictions are errors, and other unsupported settings are logged as warnings.
pub fn check_config(json: &[u8]) -> Result<(), Error> {
    let check = || {
        let spec = Spec::parse(json)?;
        Size::new(&spec, None)?;
        spec.process.to_command()?;
        let _ = guest_container(&spec, "checked")?;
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
    pub fn new(spec: &Spec, name: &str) -> Result<Self> {
        Size::new(spec, None)?;
        spec.process.to_command()?;
        let container = guest_container(spec, name)?;
        let mounts = mounts::plan(spec)?;
        let map_ids = should_map_ids(spec)?;
        namespaces::check(spec)?;
        namespaces::check_paths(spec)?;
        let network = NetworkMode::of(spec)?;
        if let NetworkMode::Host = network {
            let reason = "a VM can only connect outwards, through passt";
            warn_ignored("the shared network namespace", reason);
        }
        crate::host::check_kvm().context("KVM is not usable")?;
        Ok(Self { container, mounts, network, map_ids })
    }
}

fn guest_container(spec: &Spec, name: &str) -> Result<Container> {
    let mut container = Container::new(name, mounts::guest_root(spec, name));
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
    container = mounts::set_root_propagation(spec, container)?;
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
