//! Gives the VM the network that the engine has prepared in the monitor's namespace.
//!
//! Each interface gets a tap, and the two exchange all of their frames. The guest's card then takes
//! over the interface's addresses and routes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use ringlet::Network;
use serde::Deserialize;

use crate::log::ignoring;
use crate::namespaces;

const TAP_PREFIX: &str = "ringlet";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Interface {
    ifname: String,
    link_type: String,
    address: String,
    mtu: u32,
    addr_info: Vec<Address>,
}

#[derive(Deserialize)]
struct Address {
    local: IpAddr,
    prefixlen: u8,
    scope: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Route {
    dst: String,
    dev: String,
    gateway: Option<IpAddr>,
    protocol: String,
}

fn iproute2(program: &str, arguments: &[&str]) -> Result<Vec<u8>> {
    let mut path = env::var_os("PATH").unwrap_or_default();
    path.push(format!("{}/usr/sbin:/usr/bin:/sbin:/bin", if path.is_empty() { "" } else { ":" }));
    let output =
        Command::new(program).args(arguments).env("PATH", path).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("can't run {program}; install iproute2"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{program} {}` failed: {}", arguments.join(" "), said.trim());
    Ok(output.stdout)
}

/// Each with the address that stands for any other.
fn routes() -> Result<Vec<(Route, IpAddr)>> {
    let mut all = Vec::new();
    for (version, any) in
        [("-4", Ipv4Addr::UNSPECIFIED.into()), ("-6", Ipv6Addr::UNSPECIFIED.into())]
    {
        let routes: Vec<Route> =
            serde_json::from_slice(&iproute2("ip", &["-json", version, "route"])?)?;
        // The guest's kernel adds the same ones.
        all.extend(routes.into_iter().filter(|it| it.protocol != "kernel").map(|it| (it, any)));
    }
    Ok(all)
}

impl Interface {
    fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.addr_info.iter().filter(|it| it.scope == "global" || it.local.is_ipv4())
    }

    fn to_network(&self, index: usize, routes: &[(Route, IpAddr)]) -> Option<Network> {
        let mac: Option<Vec<_>> =
            self.address.split(':').map(|it| u8::from_str_radix(it, 16).ok()).collect();
        let mut network = Network::tap(format!("{TAP_PREFIX}{index}")).mac(mac?.try_into().ok()?);
        network =
            self.addresses().fold(network, |network, it| network.address(it.local, it.prefixlen));
        for (Route { dst, gateway, .. }, any) in routes.iter().filter(|it| it.0.dev == self.ifname)
        {
            let (address, bits) = match dst.split_once('/') {
                Some((address, bits)) => (address.parse().ok()?, bits.parse().ok()?),
                None if dst == "default" => (*any, 0),
                None => (dst.parse().ok()?, if any.is_ipv4() { 32 } else { 128 }),
            };
            network = network.route(address, bits, *gateway);
        }
        // A tap's largest frame, with its header, has 65,535 bytes.
        Some(network.mtu(self.mtu.min(65_521) as u16))
    }
}

/// The interfaces' names, and the cards that take their places.
pub fn survey() -> Result<(Vec<String>, Vec<Network>)> {
    let mut all: Vec<Interface> = serde_json::from_slice(&iproute2("ip", &["-json", "address"])?)?;
    if all.iter().any(|it| it.ifname.starts_with(TAP_PREFIX)) {
        bail!("another container's VM has this network; a pod can have only one container");
    }
    all.retain(|it| it.link_type != "loopback" && it.addresses().next().is_some());
    let routes = if all.is_empty() { Vec::new() } else { routes()? };
    let (mut names, mut networks) = (Vec::new(), Vec::new());
    for interface in all {
        match interface.to_network(names.len(), &routes).filter(|_| interface.link_type == "ether")
        {
            Some(network) => {
                names.push(interface.ifname);
                networks.push(network);
            }
            None => ignoring(
                format_args!("the interface {}", interface.ifname),
                "it isn't like Ethernet",
            ),
        }
    }
    Ok((names, networks))
}

/// The taps must exist by now.
pub fn divert(interfaces: &[String]) -> Result<()> {
    for (index, interface) in interfaces.iter().enumerate() {
        let tap = format!("{TAP_PREFIX}{index}");
        // A pod's earlier container may not have been deleted yet.
        drop(undivert(interface));
        for (from, to) in [(interface, &tap), (&tap, interface)] {
            let filter = "ingress protocol all u32 match u8 0 0 action mirred egress redirect dev";
            let words =
                ["filter", "add", "dev", from].into_iter().chain(filter.split(' ')).chain([&**to]);
            iproute2("tc", &["qdisc", "add", "dev", from, "ingress"])?;
            iproute2("tc", &words.collect::<Vec<_>>())?;
        }
    }
    Ok(())
}

fn undivert(interface: &str) -> Result<Vec<u8>> {
    iproute2("tc", &["qdisc", "delete", "dev", interface, "ingress"])
}

/// Gives the `interfaces` back to their `namespace`, unless that is gone or has another VM by now.
pub fn release(namespace: &Path, interfaces: &[String]) {
    let is_taken = || iproute2("ip", &["link", "show", "dev", &format!("{TAP_PREFIX}0")]).is_ok();
    thread::scope(|scope| {
        let spawned = thread::Builder::new().spawn_scoped(scope, || {
            if !interfaces.is_empty() && namespaces::join_network(namespace).is_ok() && !is_taken()
            {
                interfaces.iter().for_each(|it| drop(undivert(it)));
            }
        });
        if let Err(error) = spawned {
            tracing::warn!("can't start a thread to release {interfaces:?}: {error}");
        }
    });
}
