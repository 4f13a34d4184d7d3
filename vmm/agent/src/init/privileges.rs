//! Gives this process a command's user, capabilities and resource limits.

use std::io;
use std::os::fd::AsFd;

use ringlet_agent::confinement::Confinement;
use rustix::fs::{FileType, Gid, Mode, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::error::Context;
use crate::sys;

/// `needs_seccomp` says that the caller loads a seccomp filter afterwards.
pub fn apply(confinement: &Confinement, needs_seccomp: bool) -> io::Result<()> {
    let uid = Uid::from_raw(confinement.user.0);
    let gid = Gid::from_raw(confinement.user.1);
    if let Some(umask) = confinement.umask {
        rustix::process::umask(Mode::from_raw_mode(umask));
    }
    for &(resource, soft, hard) in &confinement.limits {
        sys::set_rlimit(resource, soft, hard).context(format_args!("set the limit {resource}"))?;
    }
    chown_stdio(uid)?;

    let known = thread::capabilities(None)?.permitted.bits();
    let mut capabilities = confinement.capabilities.map(|sets| sets.map(|set| set & known));
    // Loading a filter needs no_new_privs or CAP_SYS_ADMIN. The program doesn't inherit the capability,
    // since execve recomputes the effective and permitted sets.
    if needs_seccomp && !confinement.no_new_privileges {
        let default = if uid.is_root() { known } else { 0 };
        let [_, effective, permitted, inheritable, ambient] =
            capabilities.get_or_insert([known, default, default, 0, 0]);
        *ambient &= *permitted & *inheritable;
        *effective |= CapabilitySet::SYS_ADMIN.bits();
        *permitted |= CapabilitySet::SYS_ADMIN.bits();
    }
    if let Some([bounding, ..]) = capabilities {
        for capability in each_capability(known & !bounding) {
            thread::remove_capability_from_bounding_set(capability)?;
        }
        thread::set_keep_capabilities(true)?;
    }
    set_user(uid, gid, &confinement.groups).context("change the user")?;
    if let Some(sets) = capabilities {
        set_capabilities(sets).context("set the capabilities")?;
    }
    if confinement.no_new_privileges {
        thread::set_no_new_privs(true)?;
    }
    Ok(())
}

/// Lets the user reopen the standard streams, as /dev/stdout for example.
fn chown_stdio(uid: Uid) -> io::Result<()> {
    for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        let file_type = FileType::from_raw_mode(rustix::fs::fstat(stream)?.st_mode);
        if file_type == FileType::Fifo || rustix::termios::isatty(stream) {
            rustix::fs::fchown(stream, Some(uid), None)?;
        }
    }
    Ok(())
}

fn set_user(uid: Uid, gid: Gid, groups: &[u32]) -> rustix::io::Result<()> {
    thread::set_thread_groups(&Vec::from_iter(groups.iter().copied().map(Gid::from_raw)))?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)
}

fn set_capabilities(sets: [u64; 5]) -> rustix::io::Result<()> {
    let [_, effective, permitted, inheritable, ambient] = sets.map(CapabilitySet::from_bits_retain);
    thread::set_capabilities(None, CapabilitySets { effective, permitted, inheritable })?;
    // An ambient capability must be permitted and inheritable, but engines ask for others too.
    for capability in each_capability((ambient & permitted & inheritable).bits()) {
        thread::configure_capability_in_ambient_set(capability, true)?;
    }
    Ok(())
}

fn each_capability(set: u64) -> impl Iterator<Item = CapabilitySet> {
    let masks = (0..64).map(|bit| 1 << bit);
    masks.filter(move |mask| set & mask != 0).map(CapabilitySet::from_bits_retain)
}
