//! The config of a shared directory.

use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use ringlet_devices::fs::{DEFAULT_WINDOW, IdRange, MAX_TAG_LEN, Pattern, QUEUE_SIZE};
use ringlet_sys::units;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::check::{check_queue_size, check_queues};
use super::formats::{Seconds, describe_format, parse_scalar};
use super::{Backend, Source};
use crate::error::{Error, Result, invalid};

/// Starts the tags of the shares that Ringlet's agent mounts.
pub(crate) const RESERVED_TAG_PREFIX: &str = "ringlet.";

/// How long a guest may cache what it has read from a [`Share`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
#[serde(rename = "Cache")]
#[non_exhaustive]
pub enum Cache {
    /// Not at all.
    #[serde(rename = "never")]
    Never,
    /// Names and attributes until a [timeout](Share::cache_timeout), and contents until the file is
    /// opened again. Changes by the host or other VMs may show late, or be overwritten.
    #[serde(rename = "auto")]
    Auto,
    /// Forever, which suits a directory that only this guest changes.
    #[serde(rename = "always")]
    Always,
    /// Until the host or another VM changes it. Only [Ringlet's kernel](crate::kernel) learns of
    /// such changes, so any other kernel caches nothing, which is as correct but slower.
    #[default]
    #[serde(rename = "shared")]
    Shared,
}

/// How the host stores the owners and privileges that a guest gives to the files of a [`Share`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
#[non_exhaustive]
pub enum Owners {
    /// The guest sees everything that it has set. On the host, no setuid bit, device node or
    /// capability takes effect, and the files belong to this process's user, unless that is root.
    #[default]
    #[serde(rename = "virtual")]
    Virtual,
    /// As they are, as far as this process may set them. The rest is refused.
    #[serde(rename = "real")]
    Real,
}

/// A host directory for the guest, over virtio-fs.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(extend("required" = ["tag"])))]
#[serde(rename = "Fs", default = "Share::defaults")]
#[must_use]
pub struct Share {
    /// The name by which the guest mounts the share, of 1 to 36 bytes.
    #[serde(rename = "tag")]
    pub(crate) tag: Option<String>,
    /// The directory, to serve it in process. Ringlet's own.
    #[serde(rename = "path")]
    pub(crate) path: Option<Source>,
    /// Instead of a path, a vhost-user daemon's socket. Then only tag, id and those of queues apply.
    #[serde(rename = "socket")]
    pub(crate) socket: Option<Source>,
    /// The number of request queues, from 1 to 64.
    #[serde(rename = "num_queues")]
    pub(crate) queues: u16,
    /// The size of each request queue: a power of two from 32 to 1024.
    #[serde(rename = "queue_size")]
    pub(crate) queue_size: u16,
    /// Refuse every change. Ringlet's own.
    #[serde(rename = "readonly")]
    pub(crate) read_only: bool,
    /// Names to keep from the guest, at any depth, with the wildcards * and ?. Ringlet's own.
    #[serde(rename = "hide", skip_serializing_if = "Vec::is_empty")]
    pub(crate) hidden: Vec<String>,
    /// Map files into the guest, through a DAX window of this many bytes; on is 1 GiB. Ringlet's own.
    #[serde(rename = "dax", with = "DaxWindow")]
    pub(crate) window: Option<u64>,
    /// What the guest may cache. The default, shared, is coherent with the host. Ringlet's own.
    #[serde(rename = "cache")]
    pub(crate) cache: Option<Cache>,
    /// How many seconds names and attributes are cached. Implies the mode auto. Ringlet's own.
    #[serde(rename = "timeout", with = "Seconds")]
    pub(crate) timeout: Option<Duration>,
    /// Let the guest gather writes in its page cache. Implies the mode auto. Ringlet's own.
    #[serde(rename = "writeback")]
    pub(crate) writeback: bool,
    /// Whether the guest's owners and setuid bits apply on the host. By default not. Ringlet's own.
    #[serde(rename = "owners")]
    pub(crate) owners: Option<Owners>,
    /// Ranges of user ids as GUEST:HOST:COUNT, joined by +. Ringlet's own.
    #[serde(rename = "uidmap", with = "IdRanges")]
    pub(crate) users: Vec<IdRange>,
    /// Ranges of group ids as GUEST:HOST:COUNT, joined by +. Ringlet's own.
    #[serde(rename = "gidmap", with = "IdRanges")]
    pub(crate) groups: Vec<IdRange>,
    /// The device's name in the API. Ringlet chooses one by default.
    #[serde(rename = "id")]
    pub(crate) id: String,
    /// Instead of a tag, where Ringlet's agent mounts the share.
    #[serde(rename = "_mount_point")]
    pub(crate) mount_point: Option<Source>,
    #[serde(rename = "_keep_ids")]
    #[cfg_attr(test, schemars(skip))]
    pub(crate) keeps_ids: bool,
    #[serde(rename = "_overlay")]
    #[cfg_attr(test, schemars(skip))]
    pub(crate) is_overlay: bool,
}

/// How the guest finds a share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Target<'a> {
    MountPoint(&'a Path),
    Tag(&'a str),
}

impl Share {
    fn defaults() -> Self {
        Self {
            tag: None,
            path: None,
            socket: None,
            queues: 1,
            queue_size: QUEUE_SIZE,
            read_only: false,
            hidden: Vec::new(),
            window: None,
            cache: None,
            timeout: None,
            writeback: false,
            owners: None,
            users: Vec::new(),
            groups: Vec::new(),
            id: String::new(),
            mount_point: None,
            keeps_ids: false,
            is_overlay: false,
        }
    }

    /// Mounts `directory` at the guest's absolute path `mount_point`. It may also be a single file,
    /// or a Unix stream socket that a program of the host listens on.
    pub fn new(directory: impl Into<PathBuf>, mount_point: impl Into<PathBuf>) -> Self {
        Self {
            path: Some(Source::from_path(directory)),
            mount_point: Some(Source::from_path(mount_point)),
            ..Self::defaults()
        }
    }

    /// Like [`new`](Self::new), for an open directory.
    pub fn from_fd(directory: impl Into<OwnedFd>, mount_point: impl Into<PathBuf>) -> Self {
        Self { path: Some(Source::from_fd(directory)), ..Self::new("", mount_point) }
    }

    /// Offers `directory` under a `tag` of 1 to 36 bytes, for the guest to mount by itself.
    pub fn tagged(directory: impl Into<PathBuf>, tag: impl Into<String>) -> Self {
        Self { path: Some(Source::from_path(directory)), tag: Some(tag.into()), ..Self::defaults() }
    }

    /// Like [`tagged`](Self::tagged), for an open directory.
    pub fn tagged_fd(directory: impl Into<OwnedFd>, tag: impl Into<String>) -> Self {
        Self { path: Some(Source::from_fd(directory)), ..Self::tagged("", tag) }
    }

    /// Like [`tagged`](Self::tagged), for the directory of the vhost-user daemon at `socket`. The
    /// daemon decides everything but the number of [`queues`](Self::queues).
    pub fn vhost_user(socket: impl Into<PathBuf>, tag: impl Into<String>) -> Self {
        Self { socket: Some(Source::from_path(socket)), tag: Some(tag.into()), ..Self::defaults() }
    }

    /// The number of request queues, from 1 to 64.
    pub fn queues(self, queues: u16) -> Self {
        Self { queues, ..self }
    }

    /// The host refuses every change to a read-only share, whatever the guest does.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// Lets the guest change the directory, while the host's stays as it is. The changes go where those
    /// to the root go. A [machine](crate::machines::Machine::changes) can hand them over.
    pub fn overlay(self, is_overlay: bool) -> Self {
        Self { is_overlay, ..self }
    }

    /// Keeps from the guest each file and directory whose name matches `pattern`, at any depth and
    /// in any letter case. `*` stands for any characters, and `?` for one. The guest can't create
    /// such a name either.
    pub fn hide(mut self, pattern: impl Into<String>) -> Self {
        self.hidden.push(pattern.into());
        self
    }

    /// What the guest may cache.
    pub fn cache(self, cache: Cache) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// How long [`Cache::Auto`] caches names and attributes, by default a second. This implies
    /// `Cache::Auto`, unless another mode is set.
    pub fn cache_timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Lets the guest gather writes in its page cache. Nobody else should change the files then.
    /// This implies [`Cache::Auto`], unless another mode is set.
    pub fn writeback(self, writeback: bool) -> Self {
        Self { writeback, ..self }
    }

    /// How the host stores the guest's owners and privileges.
    pub fn owners(self, owners: Owners) -> Self {
        Self { owners: Some(owners), ..self }
    }

    /// Maps files from the host's page cache into the guest, through a DAX window of 1 GiB. A guest
    /// that mounts the share itself needs `-o dax`.
    pub fn dax(self, dax: bool) -> Self {
        Self { window: dax.then_some(self.window.unwrap_or(DEFAULT_WINDOW)), ..self }
    }

    /// Turns on [`dax`](Self::dax) with a window of this size, a power of two from 16 MiB to 16 GiB.
    pub fn dax_window(self, bytes: u64) -> Self {
        Self { window: Some(bytes), ..self }
    }

    /// Shows your files with your ids, as Docker does. Otherwise, in a share that has a mount point
    /// and virtual owners, they are root's, which suits only commands that run as root.
    pub fn keep_ids(self, keep: bool) -> Self {
        Self { keeps_ids: keep, ..self }
    }

    /// Maps `count` user ids, from `guest` up in the guest and from `host` up on the host. Once a
    /// share has such a range, the guest can use no id outside the ranges.
    pub fn map_users(mut self, guest: u32, host: u32, count: u32) -> Self {
        self.users.push(IdRange { guest, host, count });
        self
    }

    /// Like [`map_users`](Self::map_users), for group ids.
    pub fn map_groups(mut self, guest: u32, host: u32, count: u32) -> Self {
        self.groups.push(IdRange { guest, host, count });
        self
    }

    /// Fails unless the keys name exactly one backend.
    pub(crate) fn backend(&self) -> Result<Backend<'_>> {
        Backend::either(&self.path, &self.socket)
    }

    pub(crate) fn target(&self) -> Result<Target<'_>> {
        match (&self.mount_point, &self.tag) {
            (Some(path), _) => Ok(Target::MountPoint(path)),
            (None, Some(tag)) => Ok(Target::Tag(tag)),
            (None, None) => invalid!("`tag=` is missing"),
        }
    }

    pub(crate) fn patterns(&self) -> Result<Vec<Pattern>> {
        self.hidden.iter().map(|text| text.parse().map_err(Error::Config)).collect()
    }

    /// Whether the host refuses every change.
    pub(crate) fn is_served_read_only(&self) -> bool {
        self.read_only || self.is_overlay
    }

    pub(crate) fn cache_mode(&self) -> Cache {
        let implies_auto = self.writeback || self.timeout.is_some();
        self.cache.unwrap_or(if implies_auto { Cache::Auto } else { Cache::default() })
    }

    /// `earlier` are the VM's shares before this one.
    pub(super) fn check(&self, earlier: &[Self], has_agent: bool) -> Result<()> {
        check_queue_size(self.queue_size)?;
        check_queues("a share", self.queues.into())?;
        if let Backend::VhostUser(_) = self.backend()? {
            self.check_no_server_options()?;
        }
        if self.timeout.is_some() && self.cache_mode() != Cache::Auto {
            invalid!("only the cache mode auto has a timeout; leave out one or the other");
        }
        self.patterns()?;
        if self.is_overlay {
            self.check_overlay()?;
        }
        let target = self.target()?;
        let is_repeated = earlier.iter().any(|other| other.target().ok() == Some(target));
        match target {
            Target::Tag(tag) if is_repeated => invalid!("two shares have the tag {tag:?}"),
            Target::Tag(tag) => check_tag(tag),
            Target::MountPoint(path) if is_repeated => {
                invalid!("two shares are mounted at {path:?}")
            }
            Target::MountPoint(path) => check_mount_point(path, has_agent),
        }
    }

    fn check_overlay(&self) -> Result<()> {
        if self.mount_point.is_none() {
            invalid!("Ringlet mounts an overlay itself; give the share a mount point, and no tag");
        }
        let has_cache = self.cache.is_some() || self.timeout.is_some() || self.writeback;
        if self.read_only || has_cache || self.window.is_some() {
            invalid!("`overlay` excludes ro, dax, cache, timeout and writeback");
        }
        Ok(())
    }

    fn check_no_server_options(&self) -> Result<()> {
        for (is_set, task, flag) in [
            (self.read_only, "make a share read-only", "--readonly"),
            (!self.hidden.is_empty(), "hide files", "--hide"),
            (self.cache.is_some(), "choose a share's cache mode", "--cache"),
            (self.timeout.is_some(), "choose a share's timeout", "--timeout"),
            (self.writeback, "allow writeback", "--writeback"),
            (self.owners.is_some(), "choose the kind of owners", "--owners"),
            (self.window.is_some(), "give a share a DAX window", "--dax"),
            (self.users.len() + self.groups.len() > 0, "map ids", "--uid-map and --gid-map"),
        ] {
            if is_set {
                invalid!("only its daemon can {task}; give it {flag}");
            }
        }
        Ok(())
    }
}

fn check_tag(tag: &str) -> Result<()> {
    if !(1..=MAX_TAG_LEN).contains(&tag.len()) || tag.contains('\0') {
        invalid!("a tag has 1 to {MAX_TAG_LEN} bytes and no NUL, unlike {tag:?}");
    }
    if tag.starts_with(RESERVED_TAG_PREFIX) {
        invalid!("tags that begin with {RESERVED_TAG_PREFIX:?} are Ringlet's own; rename {tag:?}");
    }
    Ok(())
}

pub(super) fn check_mount_point(path: &Path, has_agent: bool) -> Result<()> {
    if !has_agent {
        invalid!("a guest with its own init mounts shares itself; give {path:?} a tag");
    }
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        invalid!("the mount point {path:?} must be an absolute path without `..`");
    }
    if path.parent().is_none() {
        invalid!("a share or a tmpfs can't be mounted at /, where the root is");
    }
    Ok(())
}

/// The size of an optional DAX window, or `on` for the default size.
struct DaxWindow;
describe_format!(DaxWindow, "on|off|SIZE", { "type": "integer" });

impl DaxWindow {
    fn serialize<S: Serializer>(window: &Option<u64>, out: S) -> Result<S::Ok, S::Error> {
        window.serialize(out)
    }

    fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
        parse_scalar(input, |text| match text.to_ascii_lowercase().as_str() {
            "on" | "true" => Ok(Some(DEFAULT_WINDOW)),
            "off" | "false" => Ok(None),
            _ => match units::size(text) {
                Ok(bytes) => Ok(Some(bytes)),
                Err(_) => Err(format!("`{text}` is neither on, off nor a size like 4G")),
            },
        })
    }
}

/// Ranges of ids as `GUEST:HOST:COUNT`, joined by `+`.
struct IdRanges;
describe_format!(IdRanges, "RANGES", { "type": "string" });

impl IdRanges {
    fn serialize<S: Serializer>(ranges: &[IdRange], out: S) -> Result<S::Ok, S::Error> {
        let texts: Vec<_> = (ranges.iter())
            .map(|IdRange { guest, host, count }| format!("{guest}:{host}:{count}"))
            .collect();
        (!texts.is_empty()).then(|| texts.join("+")).serialize(out)
    }

    fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<IdRange>, D::Error> {
        parse_scalar(input, |text| Ok(text.split('+').map(str::parse).collect::<Result<_, _>>()?))
    }
}
