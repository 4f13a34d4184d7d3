//! Builds the stage, one mount after another.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use libc::{MOUNT_ATTR_RDONLY, MS_PRIVATE};
use ringlet::Container;
use rustix::fs::{CWD, FileType, Gid, Mode, Uid, mknodat};
use rustix::mount::{self, MountFlags, UnmountFlags};

use super::tree::{self, Found, Missing};
use super::{EMPTY, Planned, READ_ONLY, Source, VIEW, WRITABLE, root, share_for, view};
use crate::spec::{IdRange, Spec};
use crate::sys;

/// A mount in the container.
struct Layer {
    /// Without links.
    target: PathBuf,
    /// Where its source is, from the stage and from the guest's root, if the host has the files.
    place: Option<PathBuf>,
    /// The type, source and options of the guest's mount. The root and masks have none.
    in_guest: Option<(String, PathBuf, Vec<String>)>,
    /// The empty tmpfs that the view has for a file system of the guest.
    placeholder: Option<OwnedFd>,
}

struct Stage<'a> {
    path: &'a Path,
    view: PathBuf,
    /// The host's ids of the container's root user, if they are mapped.
    owner: (Option<Uid>, Option<Gid>),
    /// The root, and each mount that no later one hides.
    layers: Vec<Layer>,
    names_used: usize,
}

/// Builds the stage at `path`, and gives the `container` its mounts. This process must have a mount
/// namespace of its own. `maps_ids` is as for [`share`](super::share).
pub fn gather(
    path: &Path,
    spec: &Spec,
    mounts: &[Planned],
    maps_ids: bool,
    mut container: Container,
) -> Result<Container> {
    let host_id = |ranges: &[IdRange]| {
        let first = ranges.iter().find(|range| range.container == 0 && maps_ids);
        first.map(|range| range.host).filter(|&id| id != u32::MAX)
    };
    let uid = host_id(&spec.linux.uid_mappings).map(Uid::from_raw);
    let gid = host_id(&spec.linux.gid_mappings).map(Gid::from_raw);
    let view = path.join(VIEW);
    let mut stage = Stage { path, view, owner: (uid, gid), layers: Vec::new(), names_used: 0 };

    let umask = rustix::process::umask(Mode::empty());
    let built = stage.build(spec, mounts);
    rustix::process::umask(umask);
    built?;
    for Layer { target, in_guest, .. } in stage.layers {
        if let Some((fs_type, source, options)) = in_guest {
            container = container.mount(fs_type, source, target, options);
        }
    }
    Ok(container)
}

fn copy_source(path: &Path, is_recursive: bool, is_private: bool) -> Result<OwnedFd> {
    let copy = || {
        let copy = tree::copy(CWD, path, is_recursive)?;
        sys::mount_setattr(&copy, true, 0, if is_private { MS_PRIVATE } else { 0 })?;
        io::Result::Ok(copy)
    };
    copy().with_context(|| format!("can't mount {}", path.display()))
}

fn make_read_only(mount: impl AsFd, is_recursive: bool) -> io::Result<()> {
    sys::mount_setattr(mount, is_recursive, MOUNT_ATTR_RDONLY, 0)
}

/// Makes a path read-only, by a mount of its own unless it is the tree's root.
fn protect(found: &Found, is_recursive: bool) -> io::Result<()> {
    if found.path == Path::new("/") {
        return make_read_only(&found.file, is_recursive);
    }
    let copy = tree::copy(&found.file, "".as_ref(), true)?;
    make_read_only(&copy, is_recursive).and_then(|()| tree::attach(copy, found))
}

impl Stage<'_> {
    fn build(&mut self, spec: &Spec, mounts: &[Planned]) -> Result<()> {
        // These come first, or a source such as /run would bring the stage along.
        let is_private = spec.linux.rootfs_propagation.ends_with("private");
        let root_files = copy_source(&spec.root.path, true, is_private)?;
        let copy = |mount: &Planned| match &mount.source {
            Source::Host { path, is_recursive } => {
                copy_source(path, *is_recursive, mount.options.is_private).map(Some)
            }
            _ => Ok(None),
        };
        let sources = mounts.iter().map(copy).collect::<Result<Vec<_>>>()?;

        mount::mount("stage", self.path, "tmpfs", MountFlags::empty(), c"mode=755")
            .context("can't mount a tmpfs")?;
        for name in [EMPTY, VIEW, WRITABLE, READ_ONLY] {
            self.make(name.as_ref(), true)?;
        }
        let place = root(spec);
        tree::attach(&root_files, &self.make(&place, true)?).context("can't mount the root")?;
        view::add(&root_files, &tree::find(self.path, VIEW.as_ref(), None)?)?;
        let place = Some(place);
        self.layers.push(Layer { target: "/".into(), place, in_guest: None, placeholder: None });

        for (mount, files) in mounts.iter().zip(sources) {
            self.add(mount, files)
                .with_context(|| format!("can't mount anything at {}", mount.target.display()))?;
        }
        // If this fails, the guest tries again and reports it.
        let directory = Missing { is_directory: true, owner: self.owner };
        drop(tree::find(&self.view, &spec.process.cwd, Some(directory)));
        for path in &spec.linux.masked_paths {
            self.mask(path).with_context(|| format!("can't mask {}", path.display()))?;
        }
        for placeholder in self.layers.iter().filter_map(|layer| layer.placeholder.as_ref()) {
            view::seal_placeholder(placeholder).context("can't mark a guest-only file system")?;
        }
        let root = spec.root.readonly.then(|| "/".into());
        for path in spec.linux.readonly_paths.iter().chain(&root) {
            (self.protect(path))
                .with_context(|| format!("can't make {} read-only", path.display()))?;
        }
        // Or a guest could fill the host's memory with files here.
        Ok(mount::mount_remount(self.path, MountFlags::BIND | MountFlags::RDONLY, "")?)
    }

    /// Makes an empty file or directory in the stage.
    fn make(&self, path: &Path, is_directory: bool) -> io::Result<Found> {
        tree::find(self.path, path, Some(Missing { is_directory, owner: (None, None) }))
    }

    fn new_name(&mut self, directory: &str) -> PathBuf {
        self.names_used += 1;
        format!("/{directory}/{}", self.names_used).into()
    }

    fn on_host(&self, place: &Path) -> PathBuf {
        self.path.join(place.strip_prefix("/").unwrap_or(place))
    }

    /// Hides `target` under an empty file or directory that is read-only.
    fn cover(&mut self, target: &Found) -> io::Result<()> {
        let name = self.new_name("covers");
        let cover = tree::copy(self.make(&name, target.is_directory())?.file, "".as_ref(), false)?;
        make_read_only(&cover, false).and_then(|()| tree::attach(cover, target))
    }

    /// Where the guest gets the container's `path` from, if from the host.
    fn find_shared(&self, path: &Path) -> io::Result<Option<Found>> {
        let within =
            |layer: &Layer| Some((layer.place.clone(), path.strip_prefix(&layer.target).ok()?));
        match self.layers.iter().rev().find_map(within) {
            Some((Some(place), rest)) => tree::find(&self.on_host(&place), rest, None).map(Some),
            _ => Ok(None),
        }
    }

    /// Takes away the mounts that a new one at `target` hides.
    fn clear(&mut self, target: &Path) -> Result<()> {
        ensure!(target != Path::new("/"), "that is the container's root; use root.path");
        let hidden = self.layers.extract_if(.., |layer| layer.target.starts_with(target));
        for place in Vec::from_iter(hidden.filter_map(|layer| layer.place)) {
            mount::unmount(self.on_host(&place), UnmountFlags::DETACH)?;
        }
        Ok(())
    }

    fn add(&mut self, mount: &Planned, files: Option<OwnedFd>) -> Result<()> {
        let Planned { source, target, options } = mount;
        let is_directory = match source {
            Source::Host { path, .. } => path.is_dir(),
            other => matches!(other, Source::Guest { .. }),
        };
        let missing = Missing { is_directory, owner: self.owner };
        let target = tree::find(&self.view, target, Some(missing))?;
        self.clear(&target.path)?;

        // A guest's kernel could look under its own mounts, so the host hides what they are there to
        // hide or protect. That leaves out an ordinary mount on the root.
        let is_in_volume =
            self.layers[1..].iter().any(|layer| target.path.starts_with(&layer.target));
        let restricts = match source {
            Source::Host { .. } => options.is_read_only(),
            Source::Guest { .. } => false,
            Source::Device(_) | Source::Unreachable => true,
        };
        if (is_in_volume || restricts)
            && !options.has("tmpcopyup")
            && let Some(beneath) = self.find_shared(&target.path)?
        {
            self.cover(&beneath)?;
        }

        let (mut place, mut placeholder, mut for_guest) = (None, None, options.for_guest.clone());
        let (fs_type, name) = match (source, files) {
            (_, Some(files)) => {
                let name = self.new_name(share_for(options.is_read_only()));
                if options.is_read_only() {
                    make_read_only(&files, true)?;
                }
                tree::attach(&files, &self.make(&name, is_directory)?)?;
                view::add(&files, &target)?;
                place = Some(name.clone());
                ("bind", name)
            }
            (Source::Guest { fs_type, name }, _) => {
                if fs_type == "tmpfs" && !target.is_new {
                    for_guest.insert(0, format!("mode={:o}", target.mode & 0o7777));
                }
                placeholder = Some(view::add_placeholder(&target)?);
                (&**fs_type, name.clone())
            }
            (Source::Device(path), _) => {
                self.cover(&target)?;
                ("bind", path.into())
            }
            _ => {
                let name = self.new_name(READ_ONLY);
                mknodat(CWD, self.on_host(&name), FileType::Socket, Mode::from_raw_mode(0o666), 0)?;
                self.cover(&target)?;
                ("bind", name)
            }
        };
        let in_guest = Some((fs_type.into(), name, for_guest));
        self.layers.push(Layer { target: target.path, place, in_guest, placeholder });
        Ok(())
    }

    /// `None` if nothing is at the container's `path`, or only in the guest.
    fn find_in_view(&self, path: &Path) -> io::Result<Option<Found>> {
        match tree::find(&self.view, path, None) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Ok(None)
            }
            found => found.map(Some),
        }
    }

    fn mask(&mut self, path: &Path) -> Result<()> {
        let Some(target) = self.find_in_view(path)? else { return Ok(()) };
        self.clear(&target.path)?;
        if let Some(beneath) = self.find_shared(&target.path)? {
            self.cover(&beneath)?;
        }
        self.cover(&target)?;
        let mask = Layer { target: target.path, place: None, in_guest: None, placeholder: None };
        self.layers.push(mask);
        Ok(())
    }

    fn protect(&self, path: &Path) -> io::Result<()> {
        let Some(target) = self.find_in_view(path)? else { return Ok(()) };
        let Some(shared) = self.find_shared(&target.path)? else { return Ok(()) };
        // The container's mounts below the path stay as they are. Only the view has those.
        protect(&shared, true).and_then(|()| protect(&target, false))
    }
}
