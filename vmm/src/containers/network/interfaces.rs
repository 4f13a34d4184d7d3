//! The namespace's interfaces that the guest has taken over.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::netlink::{Link, Netlink};
use super::tc;
use crate::containers::error::warn_ignored;
use crate::containers::pod::{Nic, Pod, Request};

const TAP_PREFIX: &str = "ringlet";
/// A tap's largest frame has 65,535 bytes, including the Ethernet header.
const MAX_MTU: u32 = 65_521;
const HOTPLUG_TIMEOUT: Duration = Duration::from_secs(60);
const HOTPLUG_CHECK_INTERVAL: Duration = Duration::from_millis(5);

struct Interface {
    host_index: u32,
    nic: Nic,
    /// Set once the traffic is redirected.
    guest_index: Option<u32>,
    passes_dns_replies: bool,
}

#[derive(Default)]
pub struct Interfaces {
    taken: Vec<Interface>,
    /// The indexes of the interfaces that the user has been warned of.
    ignored: BTreeSet<u32>,
    taps_made: u32,
}

pub fn has_tap(links: &[Link]) -> bool {
    links.iter().any(|link| link.name.starts_with(TAP_PREFIX))
}

impl Link {
    pub fn mtu_of_nic(&self) -> u16 {
        self.mtu.min(MAX_MTU) as u16
    }
}

impl Interfaces {
    pub fn at_boot(host: &Netlink) -> Result<Self> {
        let mut links = host.links().context("can't list the network interfaces")?;
        ensure!(
            !has_tap(&links),
            "another VM has this network; containers can share one only if they have the same --root"
        );
        // The guest then numbers its NICs as the namespace does, and seldom has to rename them.
        links.sort_by(|one, other| one.name.cmp(&other.name));
        let mut interfaces = Self::default();
        interfaces.taken = interfaces.find_new(host, &links)?;
        Ok(interfaces)
    }

    pub fn nics(&self) -> Vec<Nic> {
        self.taken.iter().map(|interface| interface.nic.clone()).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.taken.is_empty()
    }

    /// The index in the guest of the link with this index on the host.
    pub fn guest_index(&self, host_index: u32) -> Option<u32> {
        if host_index == Link::LOOPBACK {
            return Some(Link::LOOPBACK);
        }
        self.taken.iter().find(|interface| interface.host_index == host_index)?.guest_index
    }

    /// An interface is ready once it is up and has an address: engines rename it before that.
    fn find_new(&mut self, host: &Netlink, links: &[Link]) -> Result<Vec<Interface>> {
        let addresses = host.addresses().context("can't list the IP addresses")?;
        let mut new = Vec::new();
        for link in links {
            let is_known = link.index == Link::LOOPBACK
                || self.taken.iter().any(|interface| interface.host_index == link.index);
            if is_known
                || !link.is_up
                || !addresses.iter().any(|own| own.header.index == link.index)
            {
                continue;
            }
            let Some(mac) = link.ethernet_address else {
                if self.ignored.insert(link.index) {
                    warn_ignored(
                        format_args!("the interface {}", link.name),
                        "it isn't like Ethernet",
                    );
                }
                continue;
            };
            let nic =
                Nic { tap: format!("{TAP_PREFIX}{}", self.taps_made), mac, mtu: link.mtu_of_nic() };
            self.taps_made += 1;
            let host_index = link.index;
            new.push(Interface { host_index, nic, guest_index: None, passes_dns_replies: false });
        }
        Ok(new)
    }

    /// Removes the NICs of interfaces that have gone, and adds those of new ones.
    pub fn hotplug(&mut self, pod: &Pod, host: &Netlink, links: &[Link]) -> Result<()> {
        let has_gone = |own: &mut Interface| !links.iter().any(|link| link.index == own.host_index);
        for interface in self.taken.extract_if(.., has_gone) {
            pod.request::<()>(&Request::RemoveNic(interface.nic.tap))?;
        }
        for interface in self.find_new(host, links)? {
            pod.request::<()>(&Request::AddNic(interface.nic.clone()))?;
            self.taken.push(interface);
        }
        Ok(())
    }

    /// Redirects the traffic of each new interface to its NIC, and gives the NIC the interface's name.
    pub fn connect(
        &mut self,
        pod: &Pod,
        host: &Netlink,
        guest: &Netlink,
        links: &[Link],
    ) -> Result<()> {
        if self.taken.iter().all(|interface| interface.guest_index.is_some()) {
            return Ok(());
        }
        pod.set_redirected(&Vec::from_iter(self.taken.iter().map(|own| own.host_index)))?;
        let taps = host.links()?;
        let mut renames = Vec::new();
        for position in 0..self.taken.len() {
            let Interface { host_index, nic, guest_index: None, .. } = &self.taken[position] else {
                continue;
            };
            let name =
                &links.iter().find(|link| link.index == *host_index).context("it has gone")?.name;
            let tap = taps.iter().find(|link| link.name == nic.tap).context("a tap has gone")?;
            tc::redirect(host, *host_index, tap.index).with_context(|| {
                format!(
                    "can't redirect {name} to the VM; \
                    the host's kernel needs sch_ingress, cls_u32 and act_mirred"
                )
            })?;
            let found = self.wait_for_nic(guest, nic.mac)?;
            self.taken[position].guest_index = Some(found.index);
            if found.name != *name {
                // Another new NIC may still have the wanted name.
                guest.rename(found.index, &format!("renamed{}", found.index))?;
                renames.push((found.index, name));
            }
        }
        for (index, name) in renames {
            guest.rename(index, name).with_context(|| format!("can't name the guest's {name}"))?;
        }
        Ok(())
    }

    /// Interfaces of ipvlan have the same MAC address, and the guest finds their NICs in order.
    fn wait_for_nic(&self, guest: &Netlink, mac: [u8; 6]) -> Result<Link> {
        let is_new = |link: &Link| {
            link.ethernet_address == Some(mac)
                && self.taken.iter().all(|interface| interface.guest_index != Some(link.index))
        };
        let start = Instant::now();
        loop {
            if let Some(link) = guest.links()?.into_iter().find(is_new) {
                return Ok(link);
            }
            ensure!(start.elapsed() < HOTPLUG_TIMEOUT, "the guest's kernel hasn't found a NIC");
            thread::sleep(HOTPLUG_CHECK_INTERVAL);
        }
    }

    pub fn pass_dns_replies(&mut self, host: &Netlink) -> Result<()> {
        for interface in self.taken.iter_mut().filter(|interface| !interface.passes_dns_replies) {
            interface.passes_dns_replies = true;
            tc::pass_dns_replies(host, interface.host_index, &interface.nic.tap)?;
        }
        Ok(())
    }
}
