//! Starts a pod's process, and boots its VM.

use std::fs::File;
use std::io::{self, PipeReader};
use std::os::fd::{AsRawFd, RawFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::stdio;
use rustix::thread::UnshareFlags;

use super::directory::Pod;
use super::requests::{DNS_PORTS, Nic};
use super::size::Size;
use super::{server, small_pages};
use crate::containers::channel::Channel;
use crate::containers::error::ErrorReporter;
use crate::containers::exit_status::RUNTIME_FAILURE;
use crate::containers::fork::ChildProcess;
use crate::containers::spec::Spec;
use crate::containers::{mounts, network, sys};
use crate::{Balloon, Network, Vm, VmBuilder, Vsock};

/// What the first container decides for the pod.
pub struct Settings<'a> {
    pub spec: &'a Spec,
    pub size: Size,
    pub kernel: Option<PathBuf>,
    pub sandbox: bool,
    /// Whether the shares must apply the ID mappings of `spec`.
    pub map_ids: bool,
    /// Whether the pod has a network namespace, whose interfaces the guest takes over.
    pub has_own_network: bool,
    pub report_error: ErrorReporter,
}

/// A VM that has yet to boot, since some engines set the network up only after `create`.
pub struct Boot {
    vm: VmBuilder,
    sandbox: bool,
    /// A node has many idle pods, which take less memory if they boot without huge pages.
    pub has_small_pages: bool,
    /// Leads to the network process.
    network: Option<Channel>,
    /// The paths of the DNS sockets go through this fd.
    _directory: File,
}

impl Nic {
    pub(super) fn to_network(&self) -> Network {
        Network::tap(&self.tap).mac(self.mac).mtu(self.mtu).id(&self.tap)
    }
}

/// Forks the pod's process, in the caller's namespaces and cgroup. The process closes the `foreign_fds`.
/// Returns its standard error, and the connection on which the first container must join.
pub fn spawn(
    pod: &Pod,
    settings: Settings,
    foreign_fds: &[RawFd],
) -> Result<(PipeReader, Channel)> {
    let listener = pod.create().context("can't make the pod's directory")?;
    let (errors, errors_writer) = io::pipe()?;
    let mut process = ChildProcess::spawn(settings.report_error, |parent| {
        let set_up = || {
            sys::close_fds(&[foreign_fds, &[errors.as_raw_fd()]].concat())?;
            // The first container's streams must end with that container.
            let null = File::options().read(true).write(true).open("/dev/null")?;
            stdio::dup2_stdin(&null)?;
            stdio::dup2_stdout(&null)?;
            stdio::dup2_stderr(errors_writer)?;
            rustix::process::setsid()?;
            rustix::thread::set_name(c"ringlet-pod")?;
            Boot::new(pod, &settings, &[listener.as_raw_fd(), parent.socket().as_raw_fd()])
        };
        let boot = set_up();
        parent.reply(boot.as_ref().map(drop));
        let Ok(boot) = boot else { return Ok(RUNTIME_FAILURE) };
        server::serve(listener, parent, boot, settings.size.clone())
    })?;
    process.channel.receive_reply::<()>()?;
    pod.announce(process.pid.as_raw_pid(), settings.spec, settings.has_own_network)?;
    Ok((errors, process.channel))
}

impl Boot {
    fn new(pod: &Pod, settings: &Settings, own_fds: &[RawFd]) -> Result<Self> {
        sys::unshare(UnshareFlags::NEWNS).context("can't make a mount namespace")?;
        let directory = pod.open()?;
        let mut vsock = Vsock::new(3);
        for (port, name) in DNS_PORTS {
            vsock = vsock.forward_to_host(port, Pod::short_path(&directory, name));
        }
        let mut vm = settings
            .size
            .configure(Vm::builder())
            .balloon(Balloon::new().free_page_reporting(true))
            .vsock(vsock)
            .hotplug(true)
            .sandbox(settings.sandbox);
        let has_small_pages = settings.spec.is_pod_sandbox();
        if has_small_pages {
            vm = small_pages::boot_with(vm);
        }
        if let Some(kernel) = &settings.kernel {
            vm = vm.kernel(kernel);
        }
        vm = mounts::add_shares(vm, &pod.path, settings.spec, settings.map_ids)
            .context("can't make the directories of the VM's shares")?;
        let mut network = None;
        if settings.has_own_network {
            network = Some(network::spawn(pod, own_fds, settings.report_error)?);
        } else {
            vm = vm.network(Network::user());
        }
        Ok(Self { vm, sandbox: settings.sandbox, has_small_pages, network, _directory: directory })
    }

    /// Sandboxes this process, which must have no other thread yet, and boots the VM.
    pub fn start(&mut self) -> Result<Vm> {
        let mut vm = self.vm.clone();
        if let Some(network) = &mut self.network {
            network.send(&())?;
            for nic in network.receive_reply::<Vec<Nic>>()? {
                vm = vm.network(nic.to_network());
            }
        }
        let prepared = vm.prepare()?;
        if self.sandbox {
            // An interface that is added later needs a tap.
            let tun = self.network.is_some().then_some(Path::new("/dev/net/tun"));
            prepared.confine_process(&[], tun.as_slice())?;
        }
        Ok(prepared.start()?)
    }

    /// Waits while the network process configures the guest, for which it sends requests to the pod.
    pub fn set_up_network(&mut self) -> Result<()> {
        let Some(network) = &mut self.network else { return Ok(()) };
        network.send(&())?;
        network.receive_reply()
    }
}
