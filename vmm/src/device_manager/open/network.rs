//! Network cards and vsock.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ringlet_devices::net::{Net, Nic, Stream, Tap, TapInterface};
use ringlet_devices::vsock::Forward;
use ringlet_devices::vsock::packet::SocketType;
use ringlet_devices::{GuestDevice, vsock};
use ringlet_vhost_user::frontend::Kind;
use ringlet_vhost_user::vhost_kernel;

use super::DeviceOpener;
use crate::config::{Connection, Network, Vsock};
use crate::device_manager::HostEnds;
use crate::error::{Context, Error, Result};
use crate::passt::{self, Passt};
use crate::{guest, random};

fn random_mac() -> Result<[u8; 6]> {
    let mut mac: [u8; 6] = random::bytes().context("choose a MAC address")?;
    // Locally administered, and not multicast.
    mac[0] = mac[0] & !1 | 2;
    Ok(mac)
}

fn vsock_options(config: &Vsock) -> vsock::Options {
    let mut options =
        vsock::Options { socket: config.socket.as_deref().map(Into::into), ..Default::default() };
    for forward in &config.forwards {
        let path = forward.socket.to_path_buf();
        if let Some(port) = forward.to_guest {
            let is_seqpacket = forward.seqpacket == Some(true);
            let socket_type = if is_seqpacket { SocketType::Seqpacket } else { SocketType::Stream };
            options.forwards.push(Forward::ToGuest { path, port, socket_type });
        } else if let Some(port) = forward.to_host {
            options.forwards.push(Forward::ToHost { port, path });
        }
    }
    options
}

impl DeviceOpener {
    /// A network without a MAC address gets a random one, which is written to its config. So is the
    /// name of a new tap.
    pub fn add_network(&mut self, network: &mut Network) -> Result<()> {
        let mac = network.mac.map_or_else(random_mac, Ok)?;
        let mtu = network.mtu;
        network.mac = Some(mac);
        let limiters = self.rate_limiters.for_network(network);
        if !self.is_restore {
            network.announces = self.offers_announcement;
        }
        let mut tap_name = None;
        let mut host_ends = HostEnds::default();
        let mut on_taps = |taps: io::Result<Vec<Tap>>, tap: &str| -> Result<Box<dyn GuestDevice>> {
            let taps = taps.map_err(|source| Error::Tap { tap: tap.into(), source })?;
            host_ends.taps = taps.iter().map(Tap::shared_fd).collect();
            Ok(if network.vhost {
                Box::new(vhost_kernel::Net::open(taps).context("use the kernel's vhost-net")?)
            } else {
                Box::new(Net::new(taps, mtu).with_limiters(limiters.clone()))
            })
        };
        let mut passt = None;
        let data_path: Box<dyn GuestDevice> = match network.connection() {
            _ if let Some(queues) = self.inheritance.taps.remove(&network.id) => {
                tap_name = network.tap.clone();
                on_taps(Tap::adopt(queues), "a descriptor")?
            }
            Connection::Tap(name) => {
                let address = network.host_prefix()?;
                let mut tap =
                    TapInterface { name: name.into(), mtu, mac: network.host_mac, address };
                let queues = Tap::open(&mut tap, network.pair_count().into());
                let device =
                    on_taps(queues, if tap.name.is_empty() { "a new tap" } else { &tap.name })?;
                tap_name = Some(tap.name);
                device
            }
            Connection::TapFds(queues) => {
                let copies: io::Result<_> = queues.iter().map(OwnedFd::try_clone).collect();
                on_taps(copies.and_then(Tap::adopt), "a descriptor")?
            }
            Connection::VhostUser(socket) => {
                let kind = Kind::Net { pairs: network.pair_count() };
                let remote = self.connect(&network.id, socket, kind)?;
                host_ends.daemon = Some(remote.daemon());
                Box::new(remote)
            }
            Connection::User => {
                let stream = match passt::emulator_port()? {
                    Some(port) => port,
                    None => {
                        let started = Passt::start(passt::Options {
                            mac,
                            mtu: mtu.unwrap_or_default(),
                            tcp_ports: &network.published,
                            udp_ports: &network.published_udp,
                            policy: network.policy(),
                        })?;
                        passt.insert(started).socket().context("connect to passt")?.into()
                    }
                };
                let stream = Stream::new(stream).context("connect to passt")?;
                let links = vec![stream.with_filter(passt::egress_filter())];
                Box::new(Net::new(links, mtu).with_limiters(limiters))
            }
        };
        let withheld = network.withheld_features();
        network.tap = tap_name;
        let queue_size = network.queue_size;
        let announcement = network.announces.then(Arc::default);
        let nic = Nic { data_path, mac, mtu, withheld, queue_size, announcement };
        let device = self.add(&network.id, nic)?;
        device.passt = passt;
        device.host_ends = host_ends;
        self.drivers.push(guest::NETWORK_DRIVER);
        if let Some(setup) = &mut self.agent_setup {
            setup.add_network(network);
        }
        Ok(())
    }

    pub fn add_vsock(&mut self, config: &Vsock) -> Result<()> {
        if let Some(socket) = config.daemon_socket() {
            let remote = self.connect(&config.id, socket, Kind::Vsock)?;
            return self.add_remote(&config.id, remote);
        } else if config.vhost {
            let device = vhost_kernel::Vsock::open(config.guest_cid())
                .context("use the kernel's vhost-vsock")?;
            return self.add(&config.id, device).map(drop);
        }
        let mut options = vsock_options(config);
        options.forwards.append(&mut self.shared_sockets);
        options.inherited = self.inheritance.listeners.clone();
        self.rules.extend(options.rules());
        let device =
            vsock::Vsock::new(config.guest_cid(), options).map_err(|error| match error {
                vsock::Error::Socket { path, source } => {
                    Error::unusable("a vsock socket", &path)(source)
                }
                vsock::Error::System(source) => {
                    Error::System { task: "create the vsock device", source }
                }
                vsock::Error::Repeated(_) => Error::Config(error.to_string()),
            })?;
        self.vsock = Some(device.connector());
        let listeners = device.sockets().collect();
        self.add(&config.id, device)?.host_ends.listeners = listeners;
        Ok(())
    }
}
