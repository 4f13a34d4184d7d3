//! The options of a mount in `config.json`.

use anyhow::{Result, bail};

/// The flags of a mount point. With an `r` in front, each also holds for the mounts below.
const MOUNT_FLAGS: &str = "ro rw nosuid suid nodev dev noexec exec noatime atime nodiratime diratime \
    relatime norelatime strictatime nostrictatime nosymfollow symfollow";
/// The other options that the guest's init knows.
const OTHER_FLAGS: &str = "sync async dirsync lazytime nolazytime tmpcopyup";
/// These change nothing about a mount in the guest.
const IMPLIED: &str = "bind rbind defaults iversion noiversion loud silent mand nomand";
const PROPAGATIONS: &str = "private rprivate slave rslave unbindable runbindable";
const LABELS: &str = "z Z context fscontext defcontext rootcontext";

fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|item| item == word)
}

/// Those that are honoured, besides each file system's own.
pub fn supported() -> Vec<String> {
    let plain = [MOUNT_FLAGS, OTHER_FLAGS, IMPLIED, PROPAGATIONS].join(" ");
    let recursive = MOUNT_FLAGS.split(' ').map(|flag| format!("r{flag}"));
    let mut all = Vec::from_iter(plain.split(' ').map(String::from).chain(recursive));
    all.sort();
    all
}

#[derive(Debug, Default)]
pub struct Options {
    /// For the guest's mount. Of two that conflict, the later one holds.
    pub for_guest: Vec<String>,
    /// Whether what the host mounts below the source from now on stays out of the container.
    pub is_private: bool,
    /// Those that have no effect, each with the reason. None restricts, except SELinux labels.
    pub ignored: Vec<(String, &'static str)>,
}

impl Options {
    pub fn parse(options: &[String], is_bind: bool) -> Result<Self> {
        let (mut parsed, mut recursive) = (Self::default(), Vec::new());
        for option in options {
            let name = option.split_once('=').map_or(&**option, |(name, _)| name);
            match &**option {
                "private" | "rprivate" => parsed.is_private = true,
                "slave" | "rslave" => parsed.is_private = false,
                "shared" | "rshared" => {
                    parsed.is_private = false;
                    parsed.ignored.push((option.clone(), "a VM's mounts can't reach the host"));
                }
                "unbindable" | "runbindable" => {
                    parsed.is_private = true;
                    parsed.for_guest.push("unbindable".into());
                }
                _ if is_in("idmap ridmap remount", name) => {
                    bail!("ringlet-oci can't honour the option {option}; leave it out")
                }
                _ if is_in(LABELS, name) => {
                    parsed.ignored.push((option.clone(), "the guest has no SELinux"))
                }
                word if is_in(IMPLIED, word) => {}
                word if is_in(MOUNT_FLAGS, word) || is_in(OTHER_FLAGS, word) => {
                    parsed.for_guest.push(word.into())
                }
                word => match word.strip_prefix('r').filter(|flag| is_in(MOUNT_FLAGS, flag)) {
                    Some(flag) => recursive.push(flag.into()),
                    None if is_bind => bail!(
                        "a bind mount has no option {option:?}; `ringlet-oci features` lists them"
                    ),
                    None => parsed.for_guest.push(word.into()),
                },
            }
        }
        // In the guest, the host's mounts below a source inherit all of its flags anyway.
        parsed.for_guest.append(&mut recursive);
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
