//! Builds the staging directory, in the order of the mounts in `config.json`.
//!
//! The guest's kernel is untrusted and could look beneath its own mounts. So masks and read-only paths
//! are applied three times: in the guest, to the shares on the host, and in the view.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, FileType, Gid, Mode, Uid, mknodat};
use rustix::mount::{self, MountFlags, UnmountFlags};

use super::fd::{self, Create, Resolved};
use super::layout::{EMPTY, READ_ONLY, VIEW, WRITABLE, share_name, staged_root};
use super::options::MountOptions;
use super::plan::{PlannedMount, Source};
use super::view::{self, Placeholder};
use super::volumes::{self, Volume};
use crate::containers::spec::{IdMapping, Spec};
use crate::containers::sys;

/// What the agent mounts.
pub struct GuestMount {
    pub target: PathBuf,
    pub source: GuestSource,
    pub options: Vec<String>,
}

pub enum GuestSource {
    /// A new file system, or a bind mount of the guest's own file.
    Own {
        fs_type: String,
        name: PathBuf,
    },
    SharedTmpfs(PathBuf),
    /// A path of the staging directory, and the volume that may take its place.
    Staged(PathBuf, Option<Volume>),
}

/// The container's root, one of its mounts, or a mask.
#[derive(Default)]
struct StagedMount {
    /// The path in the container, without symlinks.
    target: PathBuf,
    /// If the host provides the files, their path in the staging directory, such as `/rw/3`.
    shared_path: Option<PathBuf>,
    /// `None` for the root and for masks.
    guest_mount: Option<GuestMount>,
    placeholder: Option<Placeholder>,
    /// Whether the host hides or protects something in the mount, for this container alone.
    is_restricted: Cell<bool>,
    /// An emptyDir has only what the pod has written, so the host keeps nothing in it from the VM.
    is_empty_dir: bool,
}

struct Staging<'a> {
    path: &'a Path,
    view: PathBuf,
    /// The host's IDs for the container's root user, if they are mapped. New mount points get them.
    root_uid: Option<Uid>,
    root_gid: Option<Gid>,
    /// The root first, and then each mount that no later mount hides.
    mounts: Vec<StagedMount>,
    last_number: usize,
}

/// Builds the staging directory at `path`, and returns the guest's mounts. The caller must
/// have its own mount namespace. `map_ids` says whether the shares apply the ID mappings of `spec`.
pub fn stage(
    path: &Path,
    spec: &Spec,
    mounts: Vec<PlannedMount>,
    map_ids: bool,
) -> Result<Vec<GuestMount>> {
    let host_id_of_root = |mappings: &[IdMapping]| {
        let mapping = mappings.iter().find(|mapping| mapping.container_id == 0)?;
        (map_ids && mapping.host_id != u32::MAX).then_some(mapping.host_id)
    };
    let mut staging = Staging {
        path,
        view: path.join(VIEW),
        root_uid: host_id_of_root(&spec.linux.uid_mappings).map(Uid::from_raw),
        root_gid: host_id_of_root(&spec.linux.gid_mappings).map(Gid::from_raw),
        mounts: Vec::new(),
        last_number: 0,
    };
    let umask = rustix::process::umask(Mode::empty());
    let built = staging.build(spec, &mounts);
    rustix::process::umask(umask);
    built?;

    let mut guest_mounts = Vec::new();
    for StagedMount { guest_mount, is_restricted, is_empty_dir, .. } in staging.mounts {
        let Some(mut mount) = guest_mount else { continue };
        if let GuestSource::Staged(_, volume) = &mut mount.source {
            volume.take_if(|_| is_restricted.get() && !is_empty_dir);
        }
        guest_mounts.push(mount);
    }
    Ok(guest_mounts)
}

/// Returns a detached bind mount of a path on the host.
fn bind_source(path: &Path, is_recursive: bool, is_private: bool) -> Result<OwnedFd> {
    let bind = || {
        let mount = fd::bind_path(path, is_recursive)?;
        sys::mount_setattr(&mount, true, 0, if is_private { libc::MS_PRIVATE } else { 0 })?;
        io::Result::Ok(mount)
    };
    bind().with_context(|| format!("can't mount {}", path.display()))
}

/// Returns `None` for a file.
fn find_volume(path: &Path, is_recursive: bool, options: &MountOptions) -> Result<Option<Volume>> {
    let metadata = path.metadata()?;
    if !metadata.is_dir() {
        return Ok(None);
    }
    let mut volume = Volume::new(&metadata, is_recursive, options.is_private);
    if !options.is_read_only() || volumes::is_empty_dir(path) {
        volume.writable_mount = Some(bind_source(path, is_recursive, options.is_private)?);
    }
    Ok(Some(volume))
}

/// Binds a path onto itself, read-only. The root of a tree is a mount already, and is changed in place.
fn bind_read_only(target: &Resolved, is_recursive: bool) -> io::Result<()> {
    if target.path == Path::new("/") {
        return fd::make_read_only(&target.fd, is_recursive);
    }
    let mount = fd::bind_fd(&target.fd, true)?;
    fd::make_read_only(&mount, is_recursive)?;
    fd::attach(mount, target)
}

impl Staging<'_> {
    fn build(&mut self, spec: &Spec, mounts: &[PlannedMount]) -> Result<()> {
        // Bind the sources first. Otherwise a source such as /run would include the staging directory.
        let is_private = spec.linux.rootfs_propagation.ends_with("private");
        let root = bind_source(&spec.root.path, true, is_private)?;
        let mut sources = Vec::new();
        for mount in mounts {
            sources.push(match &mount.source {
                Source::Host { path, is_recursive } => {
                    let bound = bind_source(path, *is_recursive, mount.options.is_private)?;
                    Some((bound, find_volume(path, *is_recursive, &mount.options)?))
                }
                _ => None,
            });
        }

        mount::mount("stage", self.path, "tmpfs", MountFlags::empty(), c"mode=755")
            .context("can't mount a tmpfs")?;
        for name in [EMPTY, VIEW, WRITABLE, READ_ONLY] {
            self.create(name.as_ref(), true)?;
        }
        self.add_root(&root, staged_root(spec))?;
        for (mount, source) in mounts.iter().zip(sources) {
            self.add_mount(mount, source)
                .with_context(|| format!("can't mount anything at {}", mount.target.display()))?;
        }
        // If the working directory can't be created, the agent tries again and reports the error.
        let _ = self.create_in_view(&spec.process.cwd, true);
        for path in &spec.linux.masked_paths {
            self.mask(path).with_context(|| format!("can't mask {}", path.display()))?;
        }
        for placeholder in self.mounts.iter().filter_map(|mount| mount.placeholder.as_ref()) {
            placeholder.seal().context("can't mark a guest-only file system")?;
        }
        for path in spec.read_only_paths() {
            self.make_read_only(path)
                .with_context(|| format!("can't make {} read-only", path.display()))?;
        }
        // Otherwise the guest could fill the host's memory with files on this tmpfs.
        Ok(mount::mount_remount(self.path, MountFlags::BIND | MountFlags::RDONLY, "")?)
    }

    /// Creates an empty file or directory in the staging directory.
    fn create(&self, path: &Path, is_directory: bool) -> io::Result<Resolved> {
        fd::resolve(self.path, path, Some(Create { is_directory, ..Create::default() }))
    }

    /// Resolves a path of the container, and creates it if it is missing.
    fn create_in_view(&self, path: &Path, is_directory: bool) -> io::Result<Resolved> {
        let create = Create { is_directory, uid: self.root_uid, gid: self.root_gid };
        fd::resolve(&self.view, path, Some(create))
    }

    /// Resolves a path of the container. Returns `None` if the path is missing, or only in the guest.
    fn find_in_view(&self, path: &Path) -> io::Result<Option<Resolved>> {
        match fd::resolve(&self.view, path, None) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(None)
            }
            resolved => resolved.map(Some),
        }
    }

    /// Finds the shared file behind a path of the container, in order to restrict it. Returns `None` if the
    /// guest provides the path.
    fn find_in_shares(&self, path: &Path) -> io::Result<Option<Resolved>> {
        for mount in self.mounts.iter().rev() {
            if let Ok(rest) = path.strip_prefix(&mount.target) {
                let Some(shared_path) = &mount.shared_path else { break };
                mount.is_restricted.set(true);
                return fd::resolve(&self.host_path(shared_path), rest, None).map(Some);
            }
        }
        Ok(None)
    }

    fn unused_path(&mut self, directory: &str) -> PathBuf {
        self.last_number += 1;
        format!("/{directory}/{}", self.last_number).into()
    }

    fn host_path(&self, shared_path: &Path) -> PathBuf {
        self.path.join(shared_path.strip_prefix("/").unwrap_or(shared_path))
    }

    /// Mounts an empty, read-only file or directory over `target`.
    fn overmount(&mut self, target: &Resolved) -> io::Result<()> {
        let path = self.unused_path("masks");
        let mount = fd::bind_fd(self.create(&path, target.is_directory())?.fd, false)?;
        fd::make_read_only(&mount, false)?;
        fd::attach(mount, target)
    }

    /// Keeps the guest from reading the shared file behind a path of the container.
    fn hide_in_shares(&mut self, path: &Path) -> io::Result<()> {
        match self.find_in_shares(path)? {
            Some(shared) => self.overmount(&shared),
            None => Ok(()),
        }
    }

    /// Unshares the earlier mounts at or below `target`, which a new mount is about to hide.
    fn remove_mounts_below(&mut self, target: &Path) -> Result<()> {
        ensure!(target != Path::new("/"), "that is the container's root; use root.path");
        let hidden = self.mounts.extract_if(.., |mount| mount.target.starts_with(target));
        for shared_path in Vec::from_iter(hidden.filter_map(|mount| mount.shared_path)) {
            mount::unmount(self.host_path(&shared_path), UnmountFlags::DETACH)?;
        }
        Ok(())
    }

    fn add_root(&mut self, root: &OwnedFd, shared_path: PathBuf) -> Result<()> {
        fd::attach(root, &self.create(&shared_path, true)?).context("can't mount the root")?;
        view::bind(root, &fd::resolve(self.path, VIEW.as_ref(), None)?)?;
        let shared_path = Some(shared_path);
        self.mounts.push(StagedMount { target: "/".into(), shared_path, ..Default::default() });
        Ok(())
    }

    /// Whether the files beneath a new mount must be hidden on the host too. They must if the mount is
    /// there to hide or protect them, which an ordinary mount on the root file system is not.
    fn must_hide_beneath(&self, mount: &PlannedMount, target: &Path) -> bool {
        let is_in_volume = self.mounts[1..].iter().any(|outer| target.starts_with(&outer.target));
        let is_restriction = match mount.source {
            Source::Host { .. } => mount.options.is_read_only(),
            Source::Guest { .. } | Source::SharedTmpfs(_) => false,
            Source::GuestDevice(_) | Source::Unsupported => true,
        };
        (is_in_volume || is_restriction) && !mount.options.has("tmpcopyup")
    }

    /// `host_mount` is the detached bind mount of a [`Source::Host`], with its volume.
    fn add_mount(
        &mut self,
        mount: &PlannedMount,
        host_mount: Option<(OwnedFd, Option<Volume>)>,
    ) -> Result<()> {
        let is_directory = match &mount.source {
            Source::Host { path, .. } => path.is_dir(),
            Source::Guest { .. } | Source::SharedTmpfs(_) => true,
            Source::GuestDevice(_) | Source::Unsupported => false,
        };
        let target = self.create_in_view(&mount.target, is_directory)?;
        self.remove_mounts_below(&target.path)?;
        if self.must_hide_beneath(mount, &target.path) {
            self.hide_in_shares(&target.path)?;
        }

        let mut staged = StagedMount { target: target.path.clone(), ..Default::default() };
        let mut options = mount.options.for_guest.clone();
        let source = match (&mount.source, host_mount) {
            (Source::Host { path, .. }, Some((host_mount, volume))) => {
                let is_read_only = mount.options.is_read_only();
                if is_read_only {
                    fd::make_read_only(&host_mount, true)?;
                }
                let shared_path = self.unused_path(share_name(is_read_only));
                fd::attach(&host_mount, &self.create(&shared_path, is_directory)?)?;
                view::bind(&host_mount, &target)?;
                staged.shared_path = Some(shared_path.clone());
                staged.is_empty_dir = volumes::is_empty_dir(path);
                GuestSource::Staged(shared_path, volume)
            }
            (Source::Guest { fs_type, name }, _) => {
                // As in runc, a tmpfs has the mode of the directory beneath it.
                if fs_type == "tmpfs" && !target.was_created {
                    options.insert(0, format!("mode={:o}", target.mode & 0o7777));
                }
                staged.placeholder = Some(Placeholder::mount(fs_type, &target)?);
                GuestSource::Own { fs_type: fs_type.clone(), name: name.clone() }
            }
            (Source::SharedTmpfs(name), _) => {
                staged.placeholder = Some(Placeholder::mount("tmpfs", &target)?);
                GuestSource::SharedTmpfs(name.clone())
            }
            (Source::GuestDevice(path), _) => {
                self.overmount(&target)?;
                GuestSource::Own { fs_type: "bind".into(), name: path.into() }
            }
            _ => {
                let socket = self.unused_path(READ_ONLY);
                let mode = Mode::from_raw_mode(0o666);
                mknodat(CWD, self.host_path(&socket), FileType::Socket, mode, 0)?;
                self.overmount(&target)?;
                GuestSource::Staged(socket, None)
            }
        };
        staged.guest_mount = Some(GuestMount { target: target.path, source, options });
        self.mounts.push(staged);
        Ok(())
    }

    fn mask(&mut self, path: &Path) -> Result<()> {
        let Some(target) = self.find_in_view(path)? else { return Ok(()) };
        self.remove_mounts_below(&target.path)?;
        self.hide_in_shares(&target.path)?;
        self.overmount(&target)?;
        self.mounts.push(StagedMount { target: target.path, ..Default::default() });
        Ok(())
    }

    fn make_read_only(&self, path: &Path) -> io::Result<()> {
        let Some(target) = self.find_in_view(path)? else { return Ok(()) };
        let Some(shared) = self.find_in_shares(&target.path)? else { return Ok(()) };
        bind_read_only(&shared, true)?;
        // Not recursive, since the container's mounts below the path stay writable. Only the view has them.
        bind_read_only(&target, false)
    }
}
