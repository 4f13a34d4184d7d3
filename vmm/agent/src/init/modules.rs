//! Loads kernel modules: those in the initramfs at boot, and others from the host on demand.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use ringlet_agent::protocol::{self, DeviceNode, MODULES_PATH, ModuleReply, ModuleRequest, PORT};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use crate::error::Context;
use crate::sys;

/// The devices that distributions let every user open.
const PUBLIC_DEVICES: [&str; 2] = ["fuse", "net/tun"];

pub fn load_from_initramfs() -> io::Result<()> {
    let mut modules: Vec<_> =
        fs::read_dir(MODULES_PATH)?.flatten().map(|entry| entry.path()).collect();
    modules.sort();
    for module in modules {
        match rustix::system::finit_module(File::open(&module)?, c"", 0) {
            // ENODEV means that the driver has found no device to drive.
            Ok(()) | Err(Errno::NODEV) => {}
            error => error.context(format_args!("load {}", module.display()))?,
        }
        // Nothing else would free the file's memory in the initramfs.
        fs::remove_file(module)?;
    }
    Ok(())
}

/// Makes this program the kernel's `modprobe`, and creates the nodes whose use loads a module.
pub fn enable_on_demand(nodes: &[DeviceNode]) -> io::Result<()> {
    for node in nodes {
        let path = Path::new("/dev").join(&node.path);
        let kind = if node.is_block { FileType::BlockDevice } else { FileType::CharacterDevice };
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        match mknodat(CWD, &path, kind, Mode::empty(), makedev(node.major, node.minor)) {
            // The module may be loaded already.
            Ok(()) | Err(Errno::EXIST) => {}
            error => error.context(format_args!("create {}", path.display()))?,
        }
        let mode = if PUBLIC_DEVICES.contains(&&*node.path) { 0o666 } else { 0o600 };
        fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
    }
    fs::write("/proc/sys/kernel/modprobe", "/proc/1/exe")
}

/// Does what `modprobe NAME` would.
pub fn load_from_host(name: &str) -> io::Result<()> {
    let listed = fs::read_to_string("/proc/modules")?;
    // A module that is still initializing is asked for too. Loading it again waits for that to end.
    let live = listed.lines().filter(|line| line.contains(" Live "));
    let loaded = live.filter_map(|line| line.split(' ').next()).map(String::from).collect();
    let connection = File::from(sys::connect_to_host(PORT)?);
    protocol::send(&connection, &ModuleRequest { name: name.into(), loaded })?;
    shutdown(&connection, Shutdown::Write)?;

    // Receive all before loading any. A module may ask for another, and the host serves one request at a time.
    let mut modules = Vec::new();
    while let ModuleReply::Module(module) = protocol::receive(&connection)? {
        modules.push(module);
    }
    for module in modules {
        match rustix::system::init_module(&module, c"") {
            // An alias may have several modules, of which only some suit this CPU.
            Ok(()) | Err(Errno::EXIST | Errno::NODEV) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
