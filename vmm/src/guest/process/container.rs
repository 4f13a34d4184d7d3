//! Containers inside a guest, and the credentials and limits of a command.

use std::ffi::OsStr;
use std::path::Path;

use ringlet_agent::confinement::{
    self, Additions, DeviceRule, Membership, Mount, Namespace, Node, NodeDevice, Restrictions,
    SHARED_SOURCE, Seccomp,
};
use ringlet_agent::protocol;
use serde::{Deserialize, Serialize};

use super::Command;
use crate::outcome::printable;

/// A root directory of the guest, with namespaces and a cgroup of its own. It has the guest's network.
///
/// A container lasts as long as its [first command](Command::in_new_container). Its serialized form is for
/// another process of the same program, and may change with any release.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[must_use]
pub struct Container(confinement::Container, Restrictions, Additions);

impl Container {
    /// A container with nothing mounted. Other commands [join](Command::in_container) it by its `name`.
    pub fn new(name: impl Into<String>, root: impl AsRef<Path>) -> Self {
        let name = name.into();
        let root = root.as_ref().into();
        let container = confinement::Container { name, root, ..Default::default() };
        Self(container, Restrictions::default(), Additions::default())
    }

    /// The container's host name.
    pub fn hostname(mut self, name: impl Into<String>) -> Self {
        self.0.hostname = Some(name.into());
        self
    }

    /// Adds a mount, as in `mount -t FS_TYPE -o OPTIONS SOURCE TARGET`, and creates the target.
    ///
    /// The type `bind` takes a file or directory of the guest. A mount at `/dev` gets the usual
    /// devices, and a `tmpfs` with the option `tmpcopyup` gets the files that it covers.
    /// The type `none` with the option `shared` or `unbindable` changes the propagation of the target.
    pub fn mount(
        mut self,
        fs_type: impl Into<String>,
        source: impl AsRef<OsStr>,
        target: impl AsRef<Path>,
        options: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let (fs_type, source, target) =
            (fs_type.into(), source.as_ref().into(), target.as_ref().into());
        let options = options.into_iter().map(Into::into).collect();
        self.0.mounts.push(Mount { fs_type, source, target, options });
        self
    }

    /// Like [`mount`](Self::mount), but all containers that name this `source` get the same file system,
    /// with the same sockets and FIFOs. It lasts as long as the VM.
    ///
    /// A `tmpfs` is made at its first use. Its source is any name, which a path within it may follow.
    pub fn shared_mount(
        self,
        fs_type: impl Into<String>,
        source: impl AsRef<OsStr>,
        target: impl AsRef<Path>,
        options: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let options = options.into_iter().map(Into::into).chain([SHARED_SOURCE.to_owned()]);
        self.mount(fs_type, source, target, options)
    }

    /// Takes a namespace from the running container `other`, instead of a new one.
    pub fn share_namespace(mut self, kind: Namespace, other: impl Into<String>) -> Self {
        self.2.shared_namespaces.push((kind, other.into()));
        self
    }

    /// Makes a node for the guest's character device with these major and minor numbers. The `owner` is
    /// a user and a group. The [rules](Self::device_rule) decide whether the node can be opened.
    pub fn character_device(
        self,
        path: impl AsRef<Path>,
        (major, minor): (u32, u32),
        mode: u32,
        owner: (u32, u32),
    ) -> Self {
        self.node(path.as_ref(), NodeDevice::Character(major, minor), mode, owner)
    }

    /// Makes a node for the disk with this [serial](crate::Disk::serial), and allows its use. The first
    /// command waits up to a minute for a disk that has just been added.
    pub fn disk(
        self,
        path: impl AsRef<Path>,
        serial: impl Into<String>,
        is_writable: bool,
        mode: u32,
        owner: (u32, u32),
    ) -> Self {
        self.node(path.as_ref(), NodeDevice::Disk(serial.into(), is_writable), mode, owner)
    }

    fn node(mut self, path: &Path, device: NodeDevice, mode: u32, owner: (u32, u32)) -> Self {
        self.2.nodes.push(Node { path: path.into(), device, mode, owner });
        self
    }

    /// Makes a path read-only if it exists, but not the mounts below it. It may be `/`.
    pub fn read_only(mut self, path: impl AsRef<Path>) -> Self {
        self.0.read_only_paths.push(path.as_ref().into());
        self
    }

    /// Makes a path look empty, if it exists.
    pub fn mask(mut self, path: impl AsRef<Path>) -> Self {
        self.0.masked_paths.push(path.as_ref().into());
        self
    }

    /// Sets a parameter of the guest's kernel, such as `net.core.somaxconn`.
    pub fn sysctl(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.sysctls.push((name.into(), value.into()));
        self
    }

    /// Writes to a file of the container's cgroup, such as `memory.max`, `cpu.max` or `pids.max`.
    pub fn limit(mut self, file: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.limits.push((file.into(), value.into()));
        self
    }

    /// Filters the system calls of all the container's commands, from their `execve` on. Each instruction has the
    /// bytes of a `struct sock_filter`, and the `flags` are those of `seccomp(2)`.
    pub fn seccomp(mut self, program: impl IntoIterator<Item = [u8; 8]>, flags: u32) -> Self {
        self.1.seccomp = Some(Seccomp { program: program.into_iter().collect(), flags });
        self
    }

    /// Allows or denies `access`, any of the letters `rwm`, to block devices, character devices or
    /// both, with these numbers or with any.
    ///
    /// Once there is a rule, the last one that matches decides, and the default is to deny. The usual
    /// devices of `/dev` are always allowed. A kernel without `CONFIG_CGROUP_BPF` allows only those.
    pub fn device_rule(
        mut self,
        allow: bool,
        is_block: Option<bool>,
        (major, minor): (Option<u32>, Option<u32>),
        access: &str,
    ) -> Self {
        let bits = [('r', DeviceRule::READ), ('w', DeviceRule::WRITE), ('m', DeviceRule::MKNOD)];
        let named = bits.into_iter().filter(|&(letter, _)| access.contains(letter));
        let access = named.map(|(_, bit)| bit).sum();
        self.1.devices.push(DeviceRule { allow, is_block, major, minor, access });
        self
    }
}

/// The capability sets of `capabilities(7)`, in which bit `n` is the capability `n`. All are empty
/// by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The bounding set: the most that any program can gain.
    pub bounding: u64,
    /// The effective set: the capabilities in use.
    pub effective: u64,
    /// The permitted set: the capabilities that can be made effective.
    pub permitted: u64,
    /// The inheritable set, which a program keeps if its file asks for that.
    pub inheritable: u64,
    /// The ambient set, which any program keeps. It must be permitted and inheritable too.
    pub ambient: u64,
}

/// One of a guest's [processes](crate::Vm::processes), as the guest reports it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Process {
    /// The PID outside any container.
    pub id: u32,
    /// The user id.
    pub user: u32,
    /// The beginning of the command line, without control characters.
    pub command: String,
}

impl Process {
    pub(crate) fn new(protocol::Process { id, user, command }: protocol::Process) -> Self {
        let command = String::from_utf8_lossy(&command).replace(['\0', '\n'], " ");
        Self { id, user, command: printable(command.trim_end()) }
    }
}

impl Command {
    /// Makes the command process 1 of a new container, in which its program and working directory
    /// are then looked for. Without a `HOME`, it gets that of its user there.
    pub fn in_new_container(&mut self, container: Container) -> &mut Self {
        let Container(container, restrictions, additions) = container;
        self.additions = Additions { oom_score_adj: self.additions.oom_score_adj, ..additions };
        self.confinement.container = Some(if restrictions == Restrictions::default() {
            Membership::First(container)
        } else {
            Membership::FirstRestricted(container, restrictions)
        });
        self
    }

    /// Runs the command in the running container `name`, where its program and working directory are
    /// then looked for.
    pub fn in_container(&mut self, name: impl Into<String>) -> &mut Self {
        self.confinement.container = Some(Membership::Later(name.into()));
        self
    }

    /// The ids of the user and the group to run as.
    pub fn user(&mut self, uid: u32, gid: u32) -> &mut Self {
        self.user_name = None;
        self.confinement.user = (uid, gid);
        self
    }

    /// The supplementary groups.
    pub fn groups(&mut self, gids: impl IntoIterator<Item = u32>) -> &mut Self {
        self.confinement.groups = gids.into_iter().collect();
        self
    }

    /// How readily the guest's OOM killer chooses the command, from -1000 to 1000.
    pub fn oom_score_adj(&mut self, score: i32) -> &mut Self {
        self.additions.oom_score_adj = Some(score);
        self
    }

    /// The mask for the modes of new files.
    pub fn umask(&mut self, mask: u32) -> &mut Self {
        self.confinement.umask = Some(mask);
        self
    }

    /// Limits a `resource` such as `libc::RLIMIT_NOFILE`. `u64::MAX` is no limit.
    pub fn rlimit(&mut self, resource: u32, soft: u64, hard: u64) -> &mut Self {
        self.confinement.limits.push((resource, soft, hard));
        self
    }

    /// The capabilities with which the program is executed. By default root has all, and other
    /// users have none.
    pub fn capabilities(&mut self, sets: Capabilities) -> &mut Self {
        let Capabilities { bounding, effective, permitted, inheritable, ambient } = sets;
        self.confinement.capabilities =
            Some([bounding, effective, permitted, inheritable, ambient]);
        self
    }

    /// Keeps setuid programs and the like from giving the command more than it has.
    pub fn no_new_privileges(&mut self, forbidden: bool) -> &mut Self {
        self.confinement.no_new_privileges = forbidden;
        self
    }
}
