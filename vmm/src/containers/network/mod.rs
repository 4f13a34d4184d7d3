//! Connects the VM to the network that the engine has set up in the pod's namespace.
//!
//! Each Ethernet interface gets a tap, and tc filters redirect all frames between the two. The guest's NIC
//! takes over the interface's name and addresses, and the guest gets the namespace's routes. A process of
//! its own does this and follows later changes, so that the VM's process needs no netlink socket.

mod dns;
mod interfaces;
mod loopback;
mod netlink;
mod nftables;
mod settings;
mod tc;

use std::os::fd::RawFd;
use std::path::Path;
use std::{process, thread};

use anyhow::{Context, Result, anyhow};
use interfaces::Interfaces;
use netlink::Netlink;
use rustix::event::{PollFd, PollFlags, poll};
use settings::Settings;

use super::channel::Channel;
use super::error::ErrorReporter;
use super::fork::ChildProcess;
use super::pod::{Pod, Request};
use super::{namespaces, sys};
use crate::Endpoint;

/// Forks the network process, which closes the `foreign_fds` and ends with the returned channel.
///
/// It replies to a first message with the NICs for the boot, and to a second once the guest has its network.
pub fn spawn(pod: &Pod, foreign_fds: &[RawFd], report_error: ErrorReporter) -> Result<Channel> {
    let process = ChildProcess::spawn(report_error, |parent| {
        sys::close_fds(foreign_fds)?;
        rustix::thread::set_name(c"ringlet-net")?;
        run(pod, parent);
        // Other threads may still be relaying.
        process::exit(0)
    })?;
    Ok(process.channel)
}

/// Returns `None` at the pod's end, or after an error that the pod has been told of.
fn run(pod: &Pod, mut parent: Channel) -> Option<()> {
    parent.receive::<()>()?;
    let mut planned = Network::new(pod);
    parent
        .reply(planned.as_mut().map(|network| network.interfaces.nics()).map_err(|error| &*error));
    let mut network = planned.ok()?;

    parent.receive::<()>()?;
    let followed = network.follow();
    parent.reply(followed.as_ref());
    followed.ok()?;
    loop {
        let mut fds = [
            PollFd::new(parent.socket(), PollFlags::IN),
            PollFd::new(&network.changes, PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| poll(&mut fds, None)).ok()?;
        if !fds[0].revents().is_empty() {
            return None;
        }
        // An engine takes the network down when the pod ends.
        if let Err(error) = network.follow()
            && pod.open_process().is_some()
        {
            tracing::warn!("can't give the guest a change to its network: {error:#}");
        }
    }
}

struct Network<'a> {
    pod: &'a Pod,
    host: Netlink,
    /// Becomes readable when the namespace changes.
    changes: netlink::Changes,
    guest: Option<Netlink>,
    interfaces: Interfaces,
    /// What the guest has been given.
    settings: Settings,
    has_loopback: bool,
    has_dns: bool,
}

impl<'a> Network<'a> {
    fn new(pod: &'a Pod) -> Result<Self> {
        let changes = netlink::Changes::subscribe().context("can't open a netlink socket")?;
        let host = Netlink::open(None).context("can't open a netlink socket")?;
        Ok(Self {
            pod,
            interfaces: Interfaces::at_boot(&host)?,
            host,
            changes,
            guest: None,
            settings: Settings::default(),
            has_loopback: false,
            has_dns: false,
        })
    }

    /// Makes the guest's network like the namespace's.
    fn follow(&mut self) -> Result<()> {
        self.changes.clear();
        let links = self.host.links().context("can't list the network interfaces")?;
        self.interfaces.hotplug(self.pod, &self.host, &links)?;
        if self.interfaces.is_empty() && self.guest.is_none() {
            return Ok(());
        }
        let guest = match &self.guest {
            Some(guest) => guest,
            None => {
                self.guest.insert(Netlink::in_guest(connect(self.pod, Endpoint::RouteNetlink)?))
            }
        };
        self.interfaces.connect(self.pod, &self.host, guest, &links)?;
        if !self.has_loopback {
            self.has_loopback = true;
            if let Err(error) = loopback::lead_to_guest(self.pod) {
                tracing::warn!(
                    "a port forward can't reach the container, since the host's kernel lacks nf_tables \
                    or nft_tproxy: {error:#}"
                );
            }
        }
        if !self.has_dns && dns::is_served() {
            self.has_dns = true;
            dns::lead_to_host(self.pod).context("can't give the guest Docker's DNS server")?;
        }
        if self.has_dns {
            self.interfaces.pass_dns_replies(&self.host)?;
        }
        let wanted = Settings::of(&self.host, &links, &self.interfaces)?;
        self.settings.change_to(wanted, guest)
    }
}

/// Returns a stream to a socket in the guest, as [`Vm::connect`](crate::Vm::connect) does.
fn connect(pod: &Pod, endpoint: Endpoint) -> Result<std::os::unix::net::UnixStream> {
    let mut channel = pod.send(&Request::Connect(endpoint))?;
    channel.receive_reply::<()>()?;
    Ok(channel.take_fds().pop().context("the connection to the guest didn't arrive")?.into())
}

/// Gives the `interfaces` back to the `namespace`, unless that has gone or another VM uses it by now.
pub fn remove_redirects(namespace: &Path, interfaces: &[u32]) -> Result<()> {
    if interfaces.is_empty() {
        return Ok(());
    }
    // A socket stays in the namespace where it was opened, so only a temporary thread has to move.
    let open_in_namespace =
        || namespaces::join_network(namespace).ok().map(|()| Netlink::open(None));
    let netlink = thread::scope(|scope| {
        let opener = thread::Builder::new().spawn_scoped(scope, open_in_namespace);
        let opener = opener.context("can't start a thread")?;
        opener.join().map_err(|_| anyhow!("the thread panicked"))
    })?;
    let Some(netlink) = netlink.transpose()? else { return Ok(()) };
    if !interfaces::has_tap(&netlink.links()?) {
        for &interface in interfaces {
            // The interface or its qdisc may have gone.
            let _ = tc::remove_redirect(&netlink, interface);
        }
    }
    Ok(())
}
