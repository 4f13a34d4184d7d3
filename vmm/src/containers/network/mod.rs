//! Connects the VM to the network that the engine has set up in the monitor's namespace.
//!
//! Each Ethernet interface gets a tap, and tc filters redirect all frames between the two. The guest's
//! NIC takes over the interface's MAC address, IP addresses and routes.

mod netlink;

use std::path::Path;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use netlink::{Link, Netlink};

use super::error::warn_ignored;
use super::namespaces;
use crate::Network;

const TAP_PREFIX: &str = "ringlet";
/// A tap's largest frame has 65,535 bytes, including the Ethernet header.
const MAX_MTU: u32 = 65_521;

fn tap_name(number: usize) -> String {
    format!("{TAP_PREFIX}{number}")
}

fn has_tap(links: &[Link]) -> bool {
    links.iter().any(|link| link.name.starts_with(TAP_PREFIX))
}

fn index_of(links: &[Link], name: &str) -> Result<u32> {
    let link = links.iter().find(|link| link.name == name);
    Ok(link.with_context(|| format!("the interface {name} has gone"))?.index)
}

/// Returns the name of each interface that has an address, and the NIC that replaces it.
pub fn plan_nics() -> Result<Vec<(String, Network)>> {
    let netlink = Netlink::open().context("can't open a netlink socket")?;
    let links = netlink.links().context("can't list the network interfaces")?;
    ensure!(
        !has_tap(&links),
        "another container's VM has this network; a pod can have only one container"
    );
    let mut addresses = netlink.addresses().context("can't list the IP addresses")?;
    // The guest's kernel makes IPv6 link-local addresses itself.
    addresses.retain(|address| address.is_global || address.ip.is_ipv4());
    let routes = netlink.routes().context("can't list the routes")?;

    let mut nics = Vec::new();
    for link in links {
        if link.is_loopback || !addresses.iter().any(|address| address.link == link.index) {
            continue;
        }
        let Some(mac) = link.ethernet_address else {
            warn_ignored(format_args!("the interface {}", link.name), "it isn't like Ethernet");
            continue;
        };
        let mut nic = Network::tap(tap_name(nics.len())).mac(mac).mtu(link.mtu.min(MAX_MTU) as u16);
        for address in addresses.iter().filter(|address| address.link == link.index) {
            nic = nic.address(address.ip, address.prefix_len);
        }
        for route in routes.iter().filter(|route| route.link == link.index) {
            nic = nic.route(route.destination, route.prefix_len, route.gateway);
        }
        nics.push((link.name, nic));
    }
    Ok(nics)
}

/// Redirects frames between each interface and its tap. The VM must have created the taps.
pub fn add_redirects(interfaces: &[String]) -> Result<()> {
    if interfaces.is_empty() {
        return Ok(());
    }
    let netlink = Netlink::open()?;
    let links = netlink.links()?;
    for (number, name) in interfaces.iter().enumerate() {
        let interface = index_of(&links, name)?;
        let tap = index_of(&links, &tap_name(number))?;
        // An earlier container of the pod may have exited without being deleted yet.
        let _ = netlink.delete_ingress_qdisc(interface);
        for (from, to) in [(interface, tap), (tap, interface)] {
            netlink.redirect_ingress(from, to).with_context(|| {
                format!(
                    "can't redirect {name} to the VM; \
                    the host's kernel needs sch_ingress, cls_u32 and act_mirred"
                )
            })?;
        }
    }
    Ok(())
}

/// Undoes [`add_redirects`], unless the `namespace` has gone or another VM uses it by now.
pub fn remove_redirects(namespace: &Path, interfaces: &[String]) -> Result<()> {
    if interfaces.is_empty() {
        return Ok(());
    }
    // A socket stays in the namespace where it was opened, so only a temporary thread has to move.
    let open_in_namespace = || namespaces::join_network(namespace).ok().map(|()| Netlink::open());
    let netlink = thread::scope(|scope| {
        let opener = thread::Builder::new().spawn_scoped(scope, open_in_namespace);
        let opener = opener.context("can't start a thread")?;
        opener.join().map_err(|_| anyhow!("the thread panicked"))
    })?;
    let Some(netlink) = netlink.transpose()? else { return Ok(()) };
    let links = netlink.links()?;
    if !has_tap(&links) {
        for link in links.iter().filter(|link| interfaces.contains(&link.name)) {
            // The qdisc is missing if `start` failed early.
            let _ = netlink.delete_ingress_qdisc(link.index);
        }
    }
    Ok(())
}
