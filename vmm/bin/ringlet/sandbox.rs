//! How `ringlet vm` confines its process.

use std::io;
use std::path::{Path, PathBuf};

use ringlet::PreparedVm;
use ringlet_devices::roles::confine_process;
use ringlet_sandbox::{Access, Rule, has_landlock, syscalls};

use crate::options::{List, parsed};

/// What devices open when a request brings them, besides the paths that it names.
const FOR_DEVICES: [(&str, Access); 6] = [
    ("/dev/urandom", Access::Read),
    ("/dev/net/tun", Access::Write),
    ("/dev/vhost-net", Access::Write),
    ("/dev/vhost-vsock", Access::Write),
    (ringlet_vfio::CONTAINER, Access::Write),
    (ringlet_vfio::GROUPS, Access::List),
];

#[derive(clap::Args)]
pub struct Sandbox {
    /// path=PATH,access=r|rw for what requests to the API may use; without any, they may use all
    #[arg(long, value_name = "OPTIONS", num_args = 1.., value_parser = rule)]
    landlock_rules: Vec<Rule>,
    /// Leave this process's system calls and paths unrestricted
    #[arg(long, conflicts_with = "landlock_rules")]
    no_sandbox: bool,
}

fn rule(text: &str) -> Result<Rule, String> {
    let list = List::parse(text, &["path", "access"])?;
    let access = list.require("access", |text| match &*text.to_ascii_lowercase() {
        "r" => Ok(Access::Read),
        "rw" => Ok(Access::Write),
        _ => Err(format!("`{text}` is neither r nor rw")),
    })?;
    let path = list.require("path", parsed::<PathBuf>)?;
    path.metadata().map_err(|error| format!("can't find {}: {error}", path.display()))?;
    if !has_landlock() {
        return Err("this host has no Landlock; see `ringlet doctor`".into());
    }
    Ok(Rule::new(path, access))
}

impl Sandbox {
    pub fn is_on(&self) -> bool {
        !self.no_sandbox
    }

    pub fn enter(self, vm: Option<&PreparedVm>, api_socket: Option<&Path>) -> io::Result<()> {
        let mut rules = self.landlock_rules;
        match api_socket {
            _ if self.no_sandbox => return Ok(()),
            // A request may name any path. The threads that serve the guest still can't.
            Some(_) if rules.is_empty() => return confine_process(syscalls::ALL, None),
            Some(path) => {
                rules.extend(FOR_DEVICES.map(|(path, access)| Rule::new(path, access)));
                rules.push(Rule::to_remove(path));
            }
            None => {}
        }
        rules.extend(vm.map_or_else(|| ringlet::host::rules().into(), PreparedVm::rules));
        confine_process(syscalls::ALL, Some(&rules))
    }
}
