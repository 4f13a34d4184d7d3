//! The guest's boot: switches from the initramfs to the root file system, and sets that up.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chroot, symlink};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ringlet_agent::protocol::{MountSource, Setup, port_path};
use rustix::mount::{UnmountFlags, mount_move, unmount};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::system::uname;

use crate::error::Context;
use crate::mounts::{mount, mount_new};
use crate::{host_files, modules, mounts, network, overlays, sockets, terminals, transport};

const KERNEL_FILE_SYSTEMS: [(&str, &str); 3] =
    [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")];
/// Directories that programs expect in a root file system, with their modes.
const STANDARD_DIRECTORIES: [(&str, u32); 6] = [
    ("/etc", 0o755),
    ("/root", 0o700),
    ("/run", 0o755),
    ("/tmp", 0o1777),
    ("/var", 0o755),
    ("/var/tmp", 0o1777),
];
/// Where shared files, sockets and lower layers are, before they are bound into place.
const STAGING: &str = "/dev/.ringlet";
const DEVICE_TIMEOUT: Duration = Duration::from_secs(20);

fn mount_source(source: &MountSource, target: &Path) -> io::Result<()> {
    let bind_file = |file: &Path| {
        (mounts::make_mount_point(target, false).and_then(|()| mounts::bind(file, target)))
            .context(format_args!("mount a file at {}", target.display()))
    };
    match source {
        MountSource::FileSystem(spec) => mount(spec, target),
        MountSource::File(spec, name) => {
            mount(spec, STAGING)?;
            bind_file(&Path::new(STAGING).join(name))?;
            unmount(STAGING, UnmountFlags::empty())?;
            fs::remove_dir(STAGING)
        }
        MountSource::Overlay(spec, id) => {
            mount(spec, STAGING)?;
            overlays::mount_share(id, STAGING.as_ref(), target)?;
            unmount(STAGING, UnmountFlags::empty())?;
            fs::remove_dir(STAGING)
        }
        MountSource::Socket(port) => {
            // Docker makes no socket in the target's directory either, which may be a share.
            let socket = Path::new(STAGING).with_extension(port.to_string());
            sockets::forward_socket(&socket, *port)?;
            bind_file(&socket)
        }
    }
}

pub fn mount_kernel_file_systems() -> io::Result<()> {
    KERNEL_FILE_SYSTEMS.iter().try_for_each(|(fs_type, target)| mount_new(fs_type, "", target))
}

/// Linux registers pmem devices in the background, even after their driver has loaded.
fn wait_for_device(path: &str) -> io::Result<()> {
    let start = Instant::now();
    while !Path::new(path).exists() {
        if start.elapsed() > DEVICE_TIMEOUT {
            return Err(io::Error::other(format!(
                "there is no {path}; the kernel lacks its driver"
            )));
        }
        sleep(Duration::from_millis(1));
    }
    Ok(())
}

pub fn enter_root(setup: &Setup) -> io::Result<()> {
    if setup.root.source.starts_with("/dev/") {
        wait_for_device(&setup.root.source)?;
    }
    if setup.root.read_only {
        mount(&setup.root, "/image")?;
        if let Some(disk) = &setup.scratch {
            wait_for_device(&disk.source)
                .context("use the scratch disk (a disk size of 0 does without)")?;
        }
        overlays::mount_root(setup.scratch.as_ref(), "/image", "/next")?;
    } else {
        mount(&setup.root, "/next")?;
    }
    // Switch roots before the other mounts, so that symlinks in their targets resolve in the new root.
    std::env::set_current_dir("/next")?;
    mount_move(".", "/")?;
    chroot(".")?;

    mount_kernel_file_systems()?;
    mount_new("devpts", terminals::DEVPTS_OPTIONS, "/dev/pts")?;
    mount_new("tmpfs", "size=90%", "/dev/shm")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (fd, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{fd}"), format!("/dev/{name}"))?;
    }
    if setup.root.read_only {
        if setup.is_scratch_kept {
            overlays::set_up_once(|| populate_root(setup))?;
        } else {
            populate_root(setup)?;
        }
        if let Some(text) = &setup.resolv_conf {
            replace_file("/etc/resolv.conf", text.as_bytes())?;
        }
        overlays::mount_engine_stores()?;
        // A user's own kernel may lack these two, and most commands run without them. With nsdelegate,
        // a container that mounts its cgroup can't lift its own limits.
        let _ = mount_new("cgroup2", "nsdelegate", "/sys/fs/cgroup");
        let _ = mount_new("mqueue", "", "/dev/mqueue");
    }
    if let Some(nodes) = &setup.modules_on_demand {
        modules::enable_on_demand(nodes)?;
    } else if setup.root.read_only {
        // Only Ringlet's kernel has this file system, with its modules for `modprobe`.
        let directory = format!("/lib/modules/{}", uname().release().to_string_lossy());
        let _ = mount_new("modulefs", "", directory);
    }
    if !setup.served.is_empty() {
        host_files::mount_over(&setup.served)?;
    }
    for (source, target) in &setup.mounts {
        mount_source(source, target.as_ref())?;
    }

    rustix::system::sethostname(setup.hostname.as_bytes())?;
    setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(1 << 19) })?;
    // This fails in a kernel without networking, which needs no loopback interface.
    let _ = network::bring_up_loopback();
    for name in &setup.linked_ports {
        symlink(transport::find_serial_port(name)?, port_path(name))?;
    }
    for &(port, address) in &setup.forwarded_ports {
        sockets::forward_port(port, address).context(format_args!("listen at port {port}"))?;
    }
    setup.interfaces.iter().try_for_each(network::configure).context("set up the network")
}

/// Adds the usual directories and the host's files to the overlay on a read-only root.
fn populate_root(setup: &Setup) -> io::Result<()> {
    for (directory, mode) in STANDARD_DIRECTORIES {
        if fs::create_dir(directory).is_ok() {
            fs::set_permissions(directory, Permissions::from_mode(mode))?;
        }
    }
    // The root's own entries come first, and so take priority.
    let mut hosts = fs::read("/etc/hosts").unwrap_or_default();
    if !hosts.is_empty() && !hosts.ends_with(b"\n") {
        hosts.push(b'\n');
    }
    let hostname = &setup.hostname;
    hosts.extend(format!("127.0.0.1 localhost {hostname}\n::1 localhost\n").bytes());
    hosts.extend(setup.hosts.bytes());
    replace_file("/etc/hosts", &hosts)?;
    replace_file("/etc/hostname", format!("{hostname}\n").as_bytes())?;
    setup.files.iter().try_for_each(|(path, text)| replace_file(path, text.as_bytes()))
}

fn replace_file(path: &str, contents: &[u8]) -> io::Result<()> {
    // The path may be a dangling symlink, such as /etc/resolv.conf to a file of systemd's.
    let _ = fs::remove_file(path);
    let directory = Path::new(path).parent().unwrap_or(path.as_ref());
    let write = || fs::write(path, contents);
    write()
        .or_else(|_| fs::create_dir_all(directory).and_then(|()| write()))
        .context(format_args!("write {path}"))
}
