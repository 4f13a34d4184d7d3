//! Containers inside a guest, and the rights of a command.

use std::ffi::OsStr;
use std::path::Path;

use ringlet_agent::confinement::{self, DeviceRule, Membership, Mount, Restrictions, Seccomp};

use super::Command;
use crate::Error;

/// A root directory of the guest, with namespaces and a cgroup of its own. It has the guest's network.
///
/// A container lasts as long as its [first command](Command::in_new_container).
#[derive(Clone, Debug)]
#[must_use]
pub struct Container(confinement::Container, Restrictions);

impl Container {
    /// A container with nothing mounted. Other commands [join](Command::in_container) it by its `name`.
    pub fn new(name: impl Into<String>, root: impl AsRef<Path>) -> Self {
        let (name, root) = (name.into(), root.as_ref().into());
        Self(confinement::Container { name, root, ..Default::default() }, Restrictions::default())
    }

    /// The name that its processes see for their host.
    pub fn hostname(mut self, name: impl Into<String>) -> Self {
        self.0.hostname = Some(name.into());
        self
    }

    /// Adds a mount, as in `mount -t FS_TYPE -o OPTIONS SOURCE TARGET`, and makes its target.
    ///
    /// The type `bind` takes a file or directory of the guest. A mount at `/dev` gets the usual
    /// devices, and a `tmpfs` with the option `tmpcopyup` gets the files that it covers.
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

    /// Writes to a file of its cgroup, such as `memory.max`, `cpu.max` or `pids.max`.
    pub fn limit(mut self, file: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.limits.push((file.into(), value.into()));
        self
    }

    /// Filters the system calls of all its commands, from their `execve` on. Each instruction has the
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
    /// The most that any program can gain.
    pub bounding: u64,
    /// Those in use.
    pub effective: u64,
    /// Those that can be put in use.
    pub permitted: u64,
    /// Those that a program can keep if its file asks for them.
    pub inheritable: u64,
    /// Those that any program keeps. They must be permitted and inheritable too.
    pub ambient: u64,
}

/// One of a guest's [processes](crate::Vm::processes), by the guest's own account.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Process {
    /// Its id outside any container.
    pub id: u32,
    /// Its user's id.
    pub user: u32,
    /// The beginning of its command line, without control characters.
    pub command: String,
}

impl Command {
    /// Makes the command process 1 of a new container, in which its program and working directory
    /// are then looked for. Without a `HOME`, it gets that of its user there.
    pub fn in_new_container(&mut self, container: Container) -> &mut Self {
        let Container(container, restrictions) = container;
        self.confinement.container = Some(match restrictions == Restrictions::default() {
            true => Membership::First(container),
            false => Membership::FirstRestricted(container, restrictions),
        });
        self
    }

    /// Likewise, runs the command in the container `name`, which must be running.
    pub fn in_container(&mut self, name: impl Into<String>) -> &mut Self {
        self.confinement.container = Some(Membership::Later(name.into()));
        self
    }

    /// The ids of the user and the group to run as.
    pub fn user(&mut self, uid: u32, gid: u32) -> &mut Self {
        self.confinement.user = (uid, gid);
        self
    }

    /// The supplementary groups.
    pub fn groups(&mut self, gids: impl IntoIterator<Item = u32>) -> &mut Self {
        self.confinement.groups = gids.into_iter().collect();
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

    /// An init hangs up on a request that it doesn't know, and a snapshot has its own init in it.
    pub(super) fn explain_hangup(&self, error: Error) -> Error {
        match (error, &self.confinement.container) {
            (Error::GuestSilent { .. }, Some(Membership::FirstRestricted(..))) => Error::Guest(
                "an init from an older Ringlet's snapshot has no seccomp filters or device rules; \
                boot a new VM"
                    .into(),
            ),
            (error, _) => error,
        }
    }
}
