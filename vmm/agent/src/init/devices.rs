//! A container's devices: the default nodes in /dev, and the device cgroup's filter.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use ringlet_agent::confinement::{DeviceRule, Node, NodeDevice};
use rustix::fs::{CWD, FileType, Mode, major, makedev, minor, mknodat};

use crate::sys;

/// How long a hotplugged disk may take to appear.
const DISK_TIMEOUT: Duration = Duration::from_secs(60);
/// The OCI specification's default devices, with their major and minor numbers.
const DEFAULT_DEVICES: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];
/// The numbers of /dev/ptmx, and of the terminals in /dev/pts.
const TERMINALS: [(u32, Option<u32>); 2] = [(5, Some(2)), (136, None)];
const SYMLINKS: [(&str, &str); 5] = [
    ("ptmx", "pts/ptmx"),
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
];

/// Fills an empty /dev, and returns the nodes' paths.
pub fn create_defaults() -> io::Result<[PathBuf; 6]> {
    let directory = Path::new("/dev");
    for (name, major, minor) in DEFAULT_DEVICES {
        let path = directory.join(name);
        mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor))?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
    }
    for (name, target) in SYMLINKS {
        symlink(target, directory.join(name))?;
    }
    Ok(DEFAULT_DEVICES.map(|(name, ..)| directory.join(name)))
}

fn find_disk(serial: &str) -> Option<u64> {
    let has_serial =
        |disk: &PathBuf| fs::read(disk.join("serial")).is_ok_and(|text| text == serial.as_bytes());
    let disk =
        fs::read_dir("/sys/block").ok()?.flatten().map(|disk| disk.path()).find(has_serial)?;
    let numbers = fs::read_to_string(disk.join("dev")).ok()?;
    let (major, minor) = numbers.trim().split_once(':')?;
    Some(makedev(major.parse().ok()?, minor.parse().ok()?))
}

pub fn number_of(device: &NodeDevice) -> io::Result<u64> {
    let serial = match device {
        NodeDevice::Character(major, minor) => return Ok(makedev(*major, *minor)),
        NodeDevice::Disk(serial, _) => serial,
    };
    let start = Instant::now();
    while start.elapsed() < DISK_TIMEOUT {
        if let Some(number) = find_disk(serial) {
            return Ok(number);
        }
        sleep(Duration::from_millis(2));
    }
    Err(io::Error::other(format!("there is no disk with the serial {serial}")))
}

pub fn create(Node { path, device, mode, owner }: &Node, number: u64) -> io::Result<()> {
    let path = Path::new(path);
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let kind = match device {
        NodeDevice::Character(..) => FileType::CharacterDevice,
        NodeDevice::Disk(..) => FileType::BlockDevice,
    };
    let _ = fs::remove_file(path);
    mknodat(CWD, path, kind, Mode::empty(), number)?;
    chown(path, Some(owner.0), Some(owner.1))?;
    fs::set_permissions(path, Permissions::from_mode(*mode))
}

/// Limits the `cgroup` to what the `rules` allow, plus the default devices and the disks among the `nodes`.
/// Needs `CONFIG_CGROUP_BPF`.
pub fn restrict(cgroup: &Path, rules: &[DeviceRule], nodes: &[(Node, u64)]) -> io::Result<()> {
    let disks = nodes.iter().filter_map(|(node, number)| {
        let NodeDevice::Disk(_, is_writable) = node.device else { return None };
        let write = if is_writable { DeviceRule::WRITE } else { 0 };
        Some(DeviceRule {
            allow: true,
            is_block: Some(true),
            major: Some(major(*number)),
            minor: Some(minor(*number)),
            access: DeviceRule::MKNOD | DeviceRule::READ | write,
        })
    });
    let defaults =
        DEFAULT_DEVICES.map(|(_, major, minor)| (major, Some(minor))).into_iter().chain(TERMINALS);
    let defaults = defaults.map(|(major, minor)| DeviceRule {
        allow: true,
        is_block: Some(false),
        major: Some(major),
        minor,
        access: DeviceRule::MKNOD | DeviceRule::READ | DeviceRule::WRITE,
    });
    sys::filter_devices(
        File::open(cgroup)?.as_fd(),
        &compile(rules.iter().copied().chain(defaults).chain(disks)),
    )
}

/// Builds an eBPF program. It starts with all access denied, lets each matching rule update that mask,
/// and allows a request that has no denied bit.
fn compile(rules: impl Iterator<Item = DeviceRule>) -> Vec<[u8; 8]> {
    const LOAD_U16: u8 = 0x69;
    const LOAD_U32: u8 = 0x61;
    const SET: u8 = 0xb4;
    const OR: u8 = 0x44;
    const AND: u8 = 0x54;
    const AND_REGISTER: u8 = 0x5c;
    const SHIFT_RIGHT: u8 = 0x74;
    const SKIP_UNLESS_EQUAL: u8 = 0x56;
    const EXIT: u8 = 0x95;
    // The registers. The context is a `struct bpf_cgroup_dev_ctx`.
    let [verdict, context, kind, major, minor, request, denied] = [0, 1, 2, 3, 4, 5, 6];
    let encode = |code: u8, target: u8, source: u8, offset: u8, operand: u32| {
        let [a, b, c, d] = operand.to_le_bytes();
        [code, target | source << 4, offset, 0, a, b, c, d]
    };

    let mut program = vec![
        encode(LOAD_U16, kind, context, 0, 0),
        encode(LOAD_U32, request, context, 0, 0),
        encode(SHIFT_RIGHT, request, 0, 0, 16),
        encode(LOAD_U32, major, context, 4, 0),
        encode(LOAD_U32, minor, context, 8, 0),
        encode(SET, denied, 0, 0, !0),
    ];
    for rule in rules {
        let wanted_kind = rule.is_block.map(|is_block| if is_block { 1 } else { 2 });
        let tests = [(kind, wanted_kind), (major, rule.major), (minor, rule.minor)];
        let mut to_skip = tests.iter().filter(|(_, value)| value.is_some()).count() as u8;
        for (register, value) in tests {
            if let Some(value) = value {
                program.push(encode(SKIP_UNLESS_EQUAL, register, 0, to_skip, value));
                to_skip -= 1;
            }
        }
        let access = u32::from(rule.access);
        if rule.allow {
            program.push(encode(AND, denied, 0, 0, !access));
        } else {
            program.push(encode(OR, denied, 0, 0, access));
        }
    }
    program.extend([
        encode(AND_REGISTER, request, denied, 0, 0),
        encode(SET, verdict, 0, 0, 0),
        encode(SKIP_UNLESS_EQUAL, request, 0, 1, 0),
        encode(SET, verdict, 0, 0, 1),
        encode(EXIT, 0, 0, 0, 0),
    ]);
    program
}
