//! Starts a confined command. The agent runs itself once more for that, since little is allowed
//! between the fork of a process with threads and its exec.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc;

use parking_lot::Mutex;
use ringlet_agent::confinement::{Confinement, Membership, Restrictions};
use ringlet_agent::protocol::{self, Exec, SpawnError};
use rustix::fs::{FileType, Gid, Mode, Uid};
use rustix::process::{DumpableBehavior, Pid, PidfdFlags, pidfd_open};
use rustix::thread::{self, CapabilitySet, CapabilitySets, ThreadNameSpaceType, UnshareFlags};

use crate::reaper::Reaper;
use crate::session::{self, errno};
use crate::{Doing, container, sys};

/// The first argument of the second run, which the number of its socket follows.
pub const FLAG: &str = "--launch";

/// The process 1 and the restrictions of each container that runs, by its name.
static CONTAINERS: Mutex<BTreeMap<String, (i32, Restrictions)>> = Mutex::new(BTreeMap::new());

fn refusal(error: io::Error) -> SpawnError {
    SpawnError::Confinement(error.to_string())
}

fn open_process(pid: i32) -> io::Result<OwnedFd> {
    Ok(pidfd_open(Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidInput)?, PidfdFlags::empty())?)
}

pub fn command() -> Command {
    Command::new("/proc/self/exe")
}

/// Runs the [`command`], and returns what [`Reaper::spawn`] does once that has become the real one.
pub fn spawn(
    mut launcher: Command,
    exec: &Exec,
    confinement: &Confinement,
    reaper: &Reaper,
) -> Result<(i32, mpsc::Receiver<i32>), SpawnError> {
    let mut containers = CONTAINERS.lock();
    containers.retain(|_, (pid, _)| reaper.is_running(*pid));
    let new = confinement.container.as_ref().and_then(Membership::new_container);
    if let Some(name) = new.map(|container| &container.name)
        && containers.contains_key(name)
    {
        return Err(SpawnError::Confinement(format!("the container {name:?} runs already")));
    }
    let (first, restrictions) = match &confinement.container {
        Some(Membership::Later(name)) => {
            let (pid, restrictions) = containers.get(name).ok_or_else(|| {
                let cause = format!("no container {name:?} runs; start its first command");
                SpawnError::Confinement(cause)
            })?;
            (Some(*pid), restrictions.clone())
        }
        Some(Membership::FirstRestricted(_, restrictions)) => (None, restrictions.clone()),
        Some(Membership::First(_)) | None => (None, Restrictions::default()),
    };
    let (ours, theirs) = UnixStream::pair().map_err(errno).map_err(SpawnError::Resources)?;
    launcher.args([FLAG, &theirs.as_raw_fd().to_string()]);
    sys::pass_on(&mut launcher, theirs.into());
    // A thread that has chosen a namespace for its children can't start threads any more.
    let in_namespace = || {
        match first {
            Some(pid) => thread::move_into_thread_name_spaces(
                open_process(pid)?.as_fd(),
                ThreadNameSpaceType::PROCESS_ID,
            )?,
            None if confinement.container.is_some() => sys::unshare(UnshareFlags::NEWPID)?,
            None => {}
        }
        reaper.spawn(launcher)
    };
    let started = std::thread::scope(|scope| {
        let helper = std::thread::Builder::new().spawn_scoped(scope, in_namespace)?;
        helper.join().expect("a panic aborts")
    });
    let (pid, status) = started.doing("start a process").map_err(refusal)?;
    protocol::send(&ours, &(exec, confinement, first, &restrictions)).map_err(refusal)?;
    // A successful exec closes the socket.
    protocol::receive::<SpawnError>(&ours).map_or(Ok(()), Err)?;
    if let Some(container) = new {
        containers.insert(container.name.clone(), (pid, restrictions));
    }
    Ok((pid, status))
}

/// The second run, which returns only after a failure.
pub fn main(socket: &str) -> io::Result<()> {
    let socket = File::from(sys::take_passed(socket.parse().map_err(io::Error::other)?)?);
    // Or the container's processes could trace this one before it is restricted. An exec undoes it.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let (exec, confinement, first, restrictions) = protocol::receive(&socket)?;
    let Err(error) = become_command(&exec, &confinement, first, restrictions);
    protocol::send(&socket, &error)
}

fn become_command(
    exec: &Exec,
    confinement: &Confinement,
    first: Option<i32>,
    Restrictions { seccomp, devices }: Restrictions,
) -> Result<std::convert::Infallible, SpawnError> {
    match (confinement.container.as_ref().and_then(Membership::new_container), first) {
        (Some(new), _) => container::create(new, &devices, exec.directory.as_ref()),
        (_, Some(pid)) => container::join(pid),
        _ => Ok(()),
    }
    .map_err(refusal)?;
    std::env::set_current_dir(&exec.directory).map_err(errno).map_err(SpawnError::Directory)?;
    let mut command = session::command(exec);
    command.current_dir(".");
    if confinement.container.is_some() && exec.environment.iter().all(|(name, _)| name != "HOME") {
        command.env("HOME", home(confinement.user.0).unwrap_or("/".into()));
    }
    restrict(confinement, seccomp.is_some()).map_err(refusal)?;
    if let Some(seccomp) = seccomp {
        sys::filter_at_exec(&mut command, seccomp);
    }
    let error = command.exec();
    // Only the filter's error has a text of its own.
    Err(match error.get_ref() {
        Some(_) => refusal(error),
        None => SpawnError::Program(errno(error)),
    })
}

fn home(uid: u32) -> Option<String> {
    let users = fs::read_to_string("/etc/passwd").ok()?;
    let mut users = users.lines().map(|line| line.split(':').collect::<Vec<_>>());
    Some((*users.find(|it| it.get(2).is_some_and(|id| id.parse() == Ok(uid)))?.get(5)?).into())
}

fn each(set: u64) -> impl Iterator<Item = CapabilitySet> {
    (0..64).map(|bit| 1 << bit).filter(move |it| set & it != 0).map(CapabilitySet::from_bits_retain)
}

fn restrict(confinement: &Confinement, has_filter: bool) -> io::Result<()> {
    let Confinement { user: (uid, gid), groups, umask, limits, capabilities, .. } = confinement;
    let (uid, gid) = (Uid::from_raw(*uid), Gid::from_raw(*gid));
    umask.map(|mask| rustix::process::umask(Mode::from_raw_mode(mask)));
    for &(resource, soft, hard) in limits {
        sys::set_limit(resource, soft, hard).doing(format_args!("set the limit {resource}"))?;
    }
    // Or the user couldn't open them again as /dev/stdout and the like.
    for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        let kind = FileType::from_raw_mode(rustix::fs::fstat(stream)?.st_mode);
        if kind == FileType::Fifo || rustix::termios::isatty(stream) {
            rustix::fs::fchown(stream, Some(uid), None)?;
        }
    }
    let known = thread::capabilities(None)?.permitted.bits();
    let mut capabilities = capabilities.map(|sets| sets.map(|set| set & known));
    // Loading a filter takes no_new_privs or CAP_SYS_ADMIN. The program doesn't get the latter from
    // here, since an exec computes the effective and permitted sets afresh.
    if has_filter && !confinement.no_new_privileges {
        let usual = if uid.is_root() { known } else { 0 };
        let [_, effective, permitted, inheritable, ambient] =
            capabilities.get_or_insert([known, usual, usual, 0, 0]);
        *ambient &= *permitted & *inheritable;
        *effective |= CapabilitySet::SYS_ADMIN.bits();
        *permitted |= CapabilitySet::SYS_ADMIN.bits();
    }
    if let Some([bounding, ..]) = capabilities {
        each(known & !bounding).try_for_each(thread::remove_capability_from_bounding_set)?;
        thread::set_keep_capabilities(true)?;
    }
    let groups: Vec<_> = groups.iter().copied().map(Gid::from_raw).collect();
    (thread::set_thread_groups(&groups))
        .and_then(|()| thread::set_thread_res_gid(gid, gid, gid))
        .and_then(|()| thread::set_thread_res_uid(uid, uid, uid))
        .doing("change the user")?;
    if let Some([_, effective, permitted, inheritable, ambient]) = capabilities {
        // Linux has no other ambient ones, and engines ask for those all the same.
        let ambient = ambient & permitted & inheritable;
        let [effective, permitted, inheritable] =
            [effective, permitted, inheritable].map(CapabilitySet::from_bits_retain);
        (thread::set_capabilities(None, CapabilitySets { effective, permitted, inheritable }))
            .and_then(|()| {
                each(ambient)
                    .try_for_each(|it| thread::configure_capability_in_ambient_set(it, true))
            })
            .doing("set the capabilities")?;
    }
    Ok(confinement
        .no_new_privileges
        .then(|| thread::set_no_new_privs(true))
        .transpose()
        .map(drop)?)
}
