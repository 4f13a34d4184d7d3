//! A pod's volumes, laid out as the kubelet does.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use rustix::mount::{self, MountFlags, UnmountFlags};

use crate::messages::{Device, Mount};

/// The kubelet's directory for one pod. Each method makes a volume, and returns its path on the host.
pub struct Volumes {
    directory: String,
}

impl Volumes {
    pub(crate) fn new(uid: &str) -> Self {
        Self { directory: format!("/var/lib/kubelet/pods/{uid}") }
    }

    /// An emptyDir on the node's disk.
    pub fn empty_dir(&self, name: &str) -> String {
        self.make_directory(&format!("volumes/kubernetes.io~empty-dir/{name}"))
    }

    /// An emptyDir with `medium: Memory`.
    pub fn memory_dir(&self, name: &str) -> String {
        with_tmpfs(self.empty_dir(name))
    }

    /// A configMap with one key.
    pub fn config_map(&self, name: &str, key: &str, value: &str) -> String {
        let volume = self.make_directory(&format!("volumes/kubernetes.io~configmap/{name}"));
        publish(&volume, key, value);
        volume
    }

    /// A projected volume with one key. Like a secret, it is on a tmpfs.
    pub fn projected(&self, name: &str, key: &str, value: &str) -> String {
        let volume =
            with_tmpfs(self.make_directory(&format!("volumes/kubernetes.io~projected/{name}")));
        publish(&volume, key, value);
        volume
    }

    /// A `subPath` of a volume, for one container. It is a new directory if it doesn't exist.
    pub fn sub_path(&self, volume: &str, path: &str, container: &str) -> String {
        let source = Path::new(volume).join(path);
        let name = volume.rsplit('/').next().unwrap();
        let target = format!("volume-subpaths/{name}/{container}/0");
        let target =
            if source.is_file() { self.file(&target, "") } else { self.make_directory(&target) };
        if !source.exists() {
            fs::create_dir(&source).unwrap();
        }
        mount::mount_bind(source, &target).unwrap();
        target
    }

    /// A volume with `volumeMode: Block`, which a container gets at `container_path`.
    pub fn block(&self, name: &str, device: &str, container_path: &str) -> Device {
        let directory = self.make_directory("volumeDevices/kubernetes.io~local-volume");
        let host_path = format!("{directory}/{name}");
        symlink(device, &host_path).unwrap();
        Device { container_path: container_path.into(), host_path, permissions: "mrw".into() }
    }

    pub(crate) fn file(&self, path: &str, text: &str) -> String {
        let file = format!("{}/{path}", self.directory);
        fs::create_dir_all(Path::new(&file).parent().unwrap()).unwrap();
        fs::write(&file, text).unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o666)).unwrap();
        file
    }

    fn make_directory(&self, path: &str) -> String {
        let directory = format!("{}/{path}", self.directory);
        fs::create_dir_all(&directory).unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o777)).unwrap();
        directory
    }

    /// The kubelet's unmounts aren't lazy, so this fails if the runtime still holds a volume.
    pub(crate) fn remove(self) {
        let mounts = fs::read_to_string("/proc/mounts").unwrap();
        let targets = mounts.lines().rev().filter_map(|line| line.split(' ').nth(1));
        for target in targets.filter(|target| target.starts_with(&self.directory)) {
            // The kubelet tries again too.
            crate::wait_for(|| {
                mount::unmount(target, UnmountFlags::empty())
                    .map_err(|error| format!("can't unmount {target}: {error}"))
            });
        }
        fs::remove_dir_all(&self.directory).unwrap();
    }
}

fn with_tmpfs(directory: String) -> String {
    mount::mount("tmpfs", &directory, "tmpfs", MountFlags::empty(), c"size=64m").unwrap();
    directory
}

/// Sets the one key of a configMap or a projected volume. The key is a symbolic link that leads through
/// `..data` to the current version's directory, and a rename replaces `..data` in one step.
pub fn publish(volume: &str, key: &str, value: &str) {
    let volume = Path::new(volume);
    let previous = fs::read_link(volume.join("..data")).ok();
    let version = format!("..{}", std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos());
    fs::create_dir(volume.join(&version)).unwrap();
    fs::write(volume.join(&version).join(key), value).unwrap();
    symlink(version, volume.join("..data_tmp")).unwrap();
    fs::rename(volume.join("..data_tmp"), volume.join("..data")).unwrap();
    match previous {
        Some(previous) => fs::remove_dir_all(volume.join(previous)).unwrap(),
        None => symlink(format!("..data/{key}"), volume.join(key)).unwrap(),
    }
}

/// Mounts a volume, or any path of the host, in a container.
pub fn writable(host_path: &str, container_path: &str) -> Mount {
    Mount { container_path: container_path.into(), host_path: host_path.into(), readonly: false }
}

/// Like [`writable`], with `readOnly: true`.
pub fn read_only(host_path: &str, container_path: &str) -> Mount {
    Mount { readonly: true, ..writable(host_path, container_path) }
}
