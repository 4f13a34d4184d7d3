//! The options of a mount in `config.json`.

use anyhow::{Result, bail};

/// Per-mount flags. Each has a recursive form too, with an `r` in front.
const MOUNT_FLAGS: &str = "ro rw nosuid suid nodev dev noexec exec noatime atime nodiratime diratime \
    relatime norelatime strictatime nostrictatime nosymfollow symfollow";
/// The other options that the agent understands.
const OTHER_FLAGS: &str = "sync async dirsync lazytime nolazytime tmpcopyup";
/// Options that make no difference to a mount in the guest.
const NO_OPS: &str = "bind rbind defaults iversion noiversion loud silent mand nomand";
const PROPAGATION_TYPES: &str = "private rprivate slave rslave unbindable runbindable";
const SELINUX_LABELS: &str = "z Z context fscontext defcontext rootcontext";
const REFUSED: &str = "idmap ridmap remount";

pub const NO_PROPAGATION_TO_HOST: &str = "a VM's mounts can't reach the host";

fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|item| item == word)
}

/// The options that are honoured, apart from those of a particular file system.
pub fn supported_options() -> Vec<String> {
    let plain = [MOUNT_FLAGS, OTHER_FLAGS, NO_OPS, PROPAGATION_TYPES].join(" ");
    let recursive = MOUNT_FLAGS.split(' ').map(|flag| format!("r{flag}"));
    let mut options = Vec::from_iter(plain.split(' ').map(String::from).chain(recursive));
    options.sort();
    options
}

#[derive(Debug, Default)]
pub struct MountOptions {
    /// The options of the mount in the guest. If two conflict, the later one wins.
    pub for_guest: Vec<String>,
    /// Whether the host's later mounts below the source stay out of the container.
    pub is_private: bool,
    /// Options that have no effect, each with the reason. Only SELinux labels among them are restrictions.
    pub ignored: Vec<(String, &'static str)>,
}

impl MountOptions {
    pub fn parse(options: &[String], is_bind: bool) -> Result<Self> {
        let mut parsed = Self::default();
        let mut recursive_flags = Vec::new();
        for option in options {
            let name = option.split_once('=').map_or(&**option, |(name, _)| name);
            match &**option {
                "private" | "rprivate" => parsed.is_private = true,
                "slave" | "rslave" => parsed.is_private = false,
                "shared" | "rshared" => {
                    parsed.is_private = false;
                    parsed.ignored.push((option.clone(), NO_PROPAGATION_TO_HOST));
                }
                "unbindable" | "runbindable" => {
                    parsed.is_private = true;
                    parsed.for_guest.push("unbindable".into());
                }
                _ if is_in(REFUSED, name) => {
                    bail!("ringlet-oci can't honour the option {option}; leave it out")
                }
                _ if is_in(SELINUX_LABELS, name) => {
                    parsed.ignored.push((option.clone(), "the guest has no SELinux"))
                }
                word if is_in(NO_OPS, word) => {}
                word if is_in(MOUNT_FLAGS, word) || is_in(OTHER_FLAGS, word) => {
                    parsed.for_guest.push(word.into())
                }
                word => match word.strip_prefix('r').filter(|flag| is_in(MOUNT_FLAGS, flag)) {
                    Some(flag) => recursive_flags.push(flag.into()),
                    None if is_bind && name != word => parsed
                        .ignored
                        .push((option.clone(), "a bind mount makes no new file system")),
                    None if is_bind => bail!(
                        "a bind mount has no option {option:?}; `ringlet-oci features` lists them"
                    ),
                    None => parsed.for_guest.push(word.into()),
                },
            }
        }
        // In the guest every flag is recursive: the host's submounts inherit the flags of the bind mount.
        parsed.for_guest.append(&mut recursive_flags);
        Ok(parsed)
    }

    pub fn has(&self, wanted: &str) -> bool {
        self.for_guest.iter().any(|option| option == wanted)
    }

    pub fn has_mount_flags(&self) -> bool {
        self.for_guest.iter().any(|option| is_in(MOUNT_FLAGS, option))
    }

    pub fn is_read_only(&self) -> bool {
        let last = self.for_guest.iter().rfind(|option| is_in("ro rw", option));
        last.is_some_and(|option| option == "ro")
    }
}
