//! A config in the API's JSON, which is Cloud Hypervisor's.

use std::io::{self, Read};
use std::os::fd::OwnedFd;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::deserializer::{self, is_snapshot_only};
use crate::config::{Device, Network, VmConfig};
use crate::error::{Error, Result, invalid};
use crate::vm::VmBuilder;

/// The most bytes in a config file or in a request's body.
pub(crate) const MAX_LEN: usize = 1 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Reads a config file for [`VmBuilder::from_json`]: up to 1 MiB of JSON in UTF-8, which may start
/// with a byte order mark.
pub fn read_json(file: impl Read) -> io::Result<Value> {
    let mut text = Vec::new();
    file.take(MAX_LEN as u64 + 1).read_to_end(&mut text)?;
    let result = match text[..] {
        _ if text.len() > MAX_LEN => Err("it has more than 1 MiB".into()),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Err("it is in UTF-16; save it as UTF-8".into()),
        _ => parse(&text).map_err(|error| error.to_string()),
    };
    result.map_err(|why| io::Error::new(io::ErrorKind::InvalidData, why))
}

pub(crate) fn strip_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text)
}

pub(crate) fn parse(text: &[u8]) -> Result<Value> {
    serde_json::from_slice(strip_byte_order_mark(text))
        .map_err(|error| Error::Config(format!("this is not JSON: {error}")))
}

/// Reads an object, and skips the fields that Cloud Hypervisor's clients send by default.
pub(crate) fn read<T: DeserializeOwned>(json: Value) -> Result<T> {
    deserializer::from_json(json)
}

/// Reads a device of type `T`. A network card takes the `tap_fds` that came with the request.
pub(crate) fn read_device<T: DeserializeOwned + Into<Device>>(
    json: Value,
    tap_fds: Vec<OwnedFd>,
) -> Result<Device> {
    let mut device = read::<T>(json)?.into();
    match &mut device {
        Device::Disk(disk) => drop(disk.backend()?),
        Device::Share(share) => drop((share.backend()?, share.target()?)),
        Device::Network(network) if tap_fds.is_empty() => {
            network.default_to_new_tap();
            check_network_without_fds(network)?;
        }
        Device::Network(network) => {
            *network = network.clone().with_tap_fds(tap_fds);
            network.check_backend()?;
        }
        Device::Vsock(vsock) => vsock.check_backend()?,
        Device::Pmem(_) | Device::Passthrough(_) => {}
    }
    Ok(device)
}

fn check_network_without_fds(network: &Network) -> Result<()> {
    // The numbers in `fds` are the client's own.
    if !network.fd_numbers.is_empty() {
        invalid!(
            "`fds` means nothing here; pass the file descriptors with a request for vm.add-net"
        );
    }
    network.check_backend()
}

fn read_config(json: Value) -> Result<VmConfig> {
    let mut config: VmConfig = read(json)?;
    // Such a maximum only says that the number is fixed, also once a flag has changed that number.
    config.cpus.max_count.take_if(|max| *max == config.cpus.count);
    config.networks.iter_mut().for_each(Network::default_to_new_tap);
    check_each("disks", &config.disks, |disk| disk.backend().map(drop))?;
    check_each("fs", &config.shares, |share| share.backend().and(share.target()).map(drop))?;
    check_each("net", &config.networks, check_network_without_fds)?;
    if let Some(Err(error)) = config.vsock.as_ref().map(|vsock| vsock.check_backend()) {
        invalid!("vsock: {error}");
    }
    Ok(config)
}

/// Names the item that fails the `check`, as in `disks[1]`.
fn check_each<T>(key: &str, items: &[T], check: impl Fn(&T) -> Result<()>) -> Result<()> {
    for (index, item) in items.iter().enumerate() {
        if let Err(error) = check(item) {
            invalid!("{key}[{index}]: {error}");
        }
    }
    Ok(())
}

/// Writes a config or a device without the keys that only snapshots have.
pub(crate) fn write(config: &impl Serialize) -> Value {
    fn tidy(value: &mut Value) {
        match value {
            // Cloud Hypervisor has null for an empty list.
            Value::Array(items) if items.is_empty() => *value = Value::Null,
            Value::Array(items) => items.iter_mut().for_each(tidy),
            Value::Object(fields) => {
                fields.retain(|key, _| !is_snapshot_only(key));
                fields.values_mut().for_each(tidy);
            }
            _ => {}
        }
    }
    let mut json = serde_json::to_value(config).expect("a config is plain data");
    tidy(&mut json);
    json
}

/// Writes a config as `vm.info` shows it, with the values that other fields imply filled in.
pub(crate) fn write_config(mut config: VmConfig) -> Value {
    config.cpus.max_count = Some(config.cpus.max());
    config.memory.shared = Some(config.has_shared_memory());
    config.memory.set_huge_pages(config.memory.huge_pages());
    for network in &mut config.networks {
        network.pairs = Some(network.pair_count());
        network.tcp_offload &= network.checksum_offload;
        network.udp_offload &= network.checksum_offload;
    }
    if let Some(vsock) = &mut config.vsock
        && !vsock.vhost_user
    {
        vsock.cid = Some(vsock.guest_cid());
    }
    let mut json = write(&config);
    for (key, path) in ["serial", "console"].into_iter().zip(config.pty_paths) {
        if let Some(path) = path {
            json[key]["file"] = path.to_string_lossy().into();
        }
    }
    json
}

impl VmBuilder {
    /// Takes the body of the API's `vm.create`, which `docs/openapi.json` describes. The guest has
    /// [its own init](Self::own_init), and the defaults are those of `ringlet vm`.
    pub fn from_json(json: Value) -> Result<Self> {
        read_config(json).map(Self::with_config)
    }

    /// The config as the API's `vm.info` shows it. This leaves out what JSON can't say, such as a
    /// [`root`](Self::root), and shows a path that isn't UTF-8 only approximately.
    pub fn to_json(&self) -> Value {
        write_config(self.config.clone())
    }
}
