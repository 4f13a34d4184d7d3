//! What is kept of each container between two verbs: a directory, with a record and a socket.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::{env, fmt};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::features::OCI_VERSION;
use crate::hooks::Hooks;
use crate::link::{Link, Request};
use crate::process::Process;
use crate::signals::Target;

const RECORD: &str = "state.json";
const SOCKET: &str = "socket";
const STAGE: &str = "stage";

pub fn check_id(id: &str) -> Result<String, &'static str> {
    let is_plain = id.chars().all(|it| it.is_ascii_alphanumeric() || "_+-.".contains(it));
    (is_plain && (1..=255).contains(&id.len()) && !matches!(id, "." | ".."))
        .then(|| id.into())
        .ok_or("an id has 1 to 255 letters, digits and marks out of _+-.")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Creating,
    Created,
    Running,
    Paused,
    Stopped,
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Record {
    /// For as long as the monitor lives.
    pub status: Status,
    /// The id of the first command's proxy, which engines take for the container's.
    pub pid: i32,
    pub monitor_pid: i32,
    pub bundle: String,
    pub annotations: BTreeMap<String, String>,
    pub process: Process,
    pub hooks: Hooks,
    pub cgroups: Vec<PathBuf>,
    pub network_namespace: Option<PathBuf>,
    /// The interfaces there whose traffic goes to the VM.
    pub diverted: Vec<String>,
}

pub struct Store(PathBuf);

pub struct Container {
    pub id: String,
    pub record: Record,
    path: PathBuf,
    directory: File,
}

impl Store {
    pub fn new(root: Option<PathBuf>) -> Result<Self> {
        let own = env::var_os("XDG_RUNTIME_DIR")
            .filter(|it| !it.is_empty() && !crate::namespaces::is_real_root());
        let usual = || own.map_or("/run".into(), PathBuf::from).join("ringlet-oci");
        Ok(Self(std::path::absolute(root.unwrap_or_else(usual))?))
    }

    pub fn has(&self, id: &str) -> bool {
        self.0.join(id).exists()
    }

    /// The container counts as alive for as long as some process has the listener.
    pub fn add(&self, id: &str, record: Record) -> Result<(Container, UnixListener)> {
        let (path, mut private) = (self.0.join(id), DirBuilder::new());
        let made = private.mode(0o700).recursive(true).create(&self.0);
        match made.and_then(|()| private.recursive(false).create(&path)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && self.has(id) => {
                bail!("container {id} exists already; delete it, or choose another id")
            }
            made => made.with_context(|| {
                format!("can't keep state in {}; choose another --root", self.0.display())
            })?,
        }
        let container = Container { id: id.into(), record, directory: File::open(&path)?, path };
        let listener = UnixListener::bind(container.socket())?;
        fs::create_dir(container.stage())?;
        container.save().map(|()| (container, listener))
    }

    pub fn open(&self, id: &str) -> Result<Container> {
        ensure!(self.has(id), "container {id} does not exist");
        let path = self.0.join(id);
        let record = match fs::read(path.join(RECORD)) {
            // Its creation was cut short, or has only begun.
            Err(error) if error.kind() == ErrorKind::NotFound => Record::default(),
            text => serde_json::from_slice(&text?)
                .with_context(|| format!("the state in {} is damaged", path.display()))?,
        };
        Ok(Container { id: id.into(), record, directory: File::open(&path)?, path })
    }
}

/// Readers see all of the `text`, or none.
pub fn replace_file(path: &Path, text: &str) -> Result<()> {
    let draft = path.with_added_extension("new");
    (fs::write(&draft, text).and_then(|()| fs::rename(&draft, path)))
        .with_context(|| format!("can't write {}", path.display()))
}

impl Container {
    /// This is short enough for a socket's address, whatever the id.
    fn socket(&self) -> PathBuf {
        format!("/proc/self/fd/{}/{SOCKET}", self.directory.as_raw_fd()).into()
    }

    /// An empty directory, on which the monitor mounts what it shares.
    pub fn stage(&self) -> PathBuf {
        self.path.join(STAGE)
    }

    pub fn save(&self) -> Result<()> {
        replace_file(&self.path.join(RECORD), &serde_json::to_string(&self.record)?)
    }

    /// The process `pid` of the record, unless the monitor has ended and the id may be another's.
    pub fn find(&self, pid: i32) -> Option<Target> {
        Target::open(pid).ok().filter(|_| UnixStream::connect(self.socket()).is_ok())
    }

    pub fn status(&self) -> Status {
        let is_alive = match self.record.pid {
            0 => UnixStream::connect(self.socket()).is_ok(),
            // The monitor outlives a proxy that is killed, by a moment.
            pid => self.find(pid).is_some_and(|proxy| matches!(proxy.has_exited(), Ok(false))),
        };
        if is_alive { self.record.status } else { Status::Stopped }
    }

    /// The proxy's, while it lives.
    pub fn pid(&self) -> Option<i32> {
        (self.status() != Status::Stopped && self.record.pid > 0).then_some(self.record.pid)
    }

    /// As the specification has it, for `state` and for hooks.
    pub fn state(&self) -> Value {
        let (Record { bundle, annotations, pid, .. }, status) = (&self.record, self.status());
        json!({
            "ociVersion": OCI_VERSION, "id": self.id, "status": status, "bundle": bundle,
            "pid": if status == Status::Stopped { 0 } else { *pid }, "annotations": annotations,
        })
    }

    /// Engines know the words of this error.
    pub fn connect(&self, expected: Status) -> Result<Link> {
        let (id, link) = (&self.id, UnixStream::connect(self.socket()));
        match (link, self.record.status) {
            (Ok(link), status) if status == expected => Ok(Link::new(link)),
            (Ok(_), status) => {
                bail!("container {id} is {status}, and this is for one that is {expected}")
            }
            (Err(_), _) => bail!("container not running: {id} has stopped"),
        }
    }

    pub fn ask<T: DeserializeOwned>(&self, expected: Status, request: &Request) -> Result<T> {
        let mut link = self.connect(expected)?;
        // If the monitor has just gone, the missing reply says so.
        drop(link.send(request));
        link.await_reply()
    }

    pub fn change(&mut self, from: Status, request: &Request, to: Status) -> Result<()> {
        self.ask::<()>(from, request)?;
        self.record.status = to;
        self.save()
    }

    /// This never descends, since the stage may be in use after all.
    pub fn remove(self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            if path == self.stage() { fs::remove_dir(path) } else { fs::remove_file(path) }?;
        }
        fs::remove_dir(self.path)
    }
}
