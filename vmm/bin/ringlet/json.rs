//! Reads Cloud Hypervisor's JSON as the flags that say the same.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Result, ensure};
use ringlet::{Balloon, Console, Device, Disk, Network, Passthrough, Pmem, Share, Vsock};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::cpus::Cpus;
use crate::description::{self, Description, Memory};
use crate::devices;
use crate::idle_fields;
use crate::options::{List, Options, parsed};

pub const MAX_LEN: usize = 1 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const DAEMON: (&str, &str) = ("socket", "vhost_socket");

/// `-` is standard input.
pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    let file: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    file.take(MAX_LEN as u64 + 1).read_to_end(&mut text)?;
    ensure!(text.len() <= MAX_LEN, "it has more than 1 MiB");
    ensure!(
        !matches!(text[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]),
        "it is in UTF-16; save it as UTF-8"
    );
    Ok(text)
}

pub fn parse<'a, T: Deserialize<'a>>(text: &'a [u8]) -> serde_json::Result<T> {
    serde_json::from_slice(text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text))
}

/// An object, the field that stands for each option of another name, and the object's own name.
struct Fields(Map<String, Value>, &'static [(&'static str, &'static str)], &'static str);

impl Fields {
    fn new(
        object: &'static str,
        value: Value,
        renamed: &'static [(&str, &str)],
    ) -> Result<Self, String> {
        match value {
            Value::Object(fields) => Ok(Self(fields, renamed, object)),
            _ => Err("this must be an object, as in {\"name\": ...}".into()),
        }
    }

    fn of(object: &'static str, value: Value) -> Result<Self, String> {
        Self::new(object, value, &[])
    }

    fn take<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(Value) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let value = self.0.remove(name).filter(|it| !it.is_null());
        value.map(read).transpose().map_err(|why| format!("{name}: {why}"))
    }

    fn take_all<T>(
        &mut self,
        name: &str,
        read: fn(Value) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        let items =
            self.take(name, typed::<Vec<Value>>)?.unwrap_or_default().into_iter().enumerate();
        items.map(|(index, it)| read(it).map_err(|why| format!("{name}[{index}]: {why}"))).collect()
    }
}

impl Options for Fields {
    fn list(&self, known: &[&str]) -> Result<List, String> {
        let field = |&option| self.1.iter().find(|it| it.0 == option).map_or(option, |it| it.1);
        let mut pairs = Vec::new();
        for (name, value) in &self.0 {
            let text = match (known.iter().find(|it| field(*it) == name), value) {
                (Some(_), Value::Null) => continue,
                (None | Some(&"image_type"), _) if idle_fields::is_idle(self.2, name, value) => {
                    continue;
                }
                (None, _) => {
                    let known = known.iter().map(field).collect::<Vec<_>>().join(", ");
                    let when =
                        if idle_fields::exists(self.2, name) { " with this value" } else { "" };
                    return Err(format!("`{name}` is not supported{when}; the fields are {known}"));
                }
                (_, Value::Array(_) | Value::Object(_)) => {
                    return Err(format!("`{name}` takes a single value"));
                }
                (Some(option), Value::String(text)) => (option.to_string(), text.clone()),
                (Some(option), other) => (option.to_string(), other.to_string()),
            };
            pairs.push(text);
        }
        Ok(List(pairs))
    }
}

fn typed<T: for<'a> Deserialize<'a>>(value: Value) -> Result<T, String> {
    serde_json::from_value(value).map_err(|error| error.to_string())
}

fn cpus(value: Value) -> Result<Cpus, String> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Pin {
        vcpu: u32,
        host_cpus: Vec<usize>,
    }
    let mut fields = Fields::new("cpus", value, &[("boot", "boot_vcpus")])?;
    let boot = fields.0.get("boot_vcpus").cloned().unwrap_or(1.into());
    if fields.take("max_vcpus", Ok)?.is_some_and(|max| max != boot) {
        return Err("the number of vCPUs is fixed; make max_vcpus equal to boot_vcpus".into());
    }
    let pins = fields.take_all("affinity", typed::<Pin>)?;
    let pins: Vec<_> = pins.iter().map(|it| format!("{}@{:?}", it.vcpu, it.host_cpus)).collect();
    if !pins.is_empty() {
        fields.0.insert("affinity".into(), format!("[{}]", pins.join(",")).into());
    }
    Cpus::parse(&fields)
}

fn console(value: Value) -> Result<Console, String> {
    let list = Fields::of("console", value)?.list(&["mode", "file"])?;
    match &*list.require("mode", parsed::<String>)?.to_ascii_lowercase() {
        "off" => Ok(Console::Off),
        "null" => Ok(Console::Null),
        "tty" => Ok(Console::Stdio),
        "file" => list.require("file", parsed).map(Console::File),
        other => Err(format!(
            "the mode `{other}` is not supported; the modes are Off, Null, Tty and File"
        )),
    }
}

fn disk(value: Value) -> Result<Disk, String> {
    devices::disk(&Fields::new("disks", value, &[DAEMON])?)
}

fn pmem(value: Value) -> Result<Pmem, String> {
    devices::pmem(&Fields::of("pmem", value)?)
}

fn fs(value: Value) -> Result<Share, String> {
    devices::fs(&Fields::of("fs", value)?)
}

fn net(value: Value, queues: Vec<OwnedFd>) -> Result<Network, String> {
    let mut fields = Fields::new("net", value, &[DAEMON])?;
    // These numbers are the client's.
    if !fields.take_all("fds", Ok)?.is_empty() && queues.is_empty() {
        return Err(
            "`fds` means nothing here; pass the descriptors with a request for vm.add-net".into()
        );
    }
    devices::net_with(&fields, queues)
}

fn vsock(value: Value) -> Result<Vsock, String> {
    devices::vsock(&Fields::of("vsock", value)?)
}

fn passthrough(value: Value) -> Result<Passthrough, String> {
    devices::passthrough(&Fields::of("devices", value)?)
}

/// What a route adds.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Disk,
    Fs,
    Pmem,
    Net,
    Vsock,
    Passthrough,
}

fn value(text: &[u8]) -> Result<Value, String> {
    parse(text).map_err(|error| format!("this is not JSON: {error}"))
}

/// A network may come with the `queues` of a tap.
pub fn device(kind: Kind, text: &[u8], queues: Vec<OwnedFd>) -> Result<Device, String> {
    let value = value(text)?;
    match kind {
        Kind::Disk => disk(value).map(Into::into),
        Kind::Fs => fs(value).map(Into::into),
        Kind::Pmem => pmem(value).map(Into::into),
        Kind::Net => net(value, queues).map(Into::into),
        Kind::Vsock => vsock(value).map(Into::into),
        Kind::Passthrough => passthrough(value).map(Into::into),
    }
}

pub fn description(text: &[u8]) -> Result<Description, String> {
    const PARTS: [&str; 13] = [
        "payload", "cpus", "memory", "disks", "pmem", "fs", "net", "vsock", "devices", "balloon",
        "rng", "serial", "console",
    ];
    let mut fields = Fields::of("vm", value(text)?)?;
    let payload = fields.take("payload", |it| {
        Fields::of("payload", it)?.list(&["kernel", "initramfs", "cmdline"])
    })?;
    let payload = payload.unwrap_or(List(Vec::new()));
    let description = Description {
        kernel: payload.get("kernel", parsed)?,
        initramfs: payload.get("initramfs", parsed)?,
        cmdline: payload.get("cmdline", parsed)?,
        cpus: fields.take("cpus", cpus)?,
        memory: fields.take("memory", |it| Memory::parse(&Fields::of("memory", it)?))?,
        disk: fields.take_all("disks", disk)?,
        pmem: fields.take_all("pmem", pmem)?,
        fs: fields.take_all("fs", fs)?,
        net: fields.take_all("net", |it| net(it, Vec::new()))?,
        vsock: fields.take("vsock", vsock)?,
        device: fields.take_all("devices", passthrough)?,
        balloon: fields
            .take("balloon", |it| devices::balloon(&Fields::of("balloon", it)?, Balloon::new()))?,
        rng: fields.take("rng", |it| description::rng(&Fields::of("rng", it)?))?,
        serial: fields.take("serial", console)?,
        console: fields.take("console", console)?,
        ..Default::default()
    };
    fields.list(&PARTS).map(|_| description)
}
