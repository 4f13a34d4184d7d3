//! Starts a confined command. The agent re-executes itself as a *launcher*, which sets up the container
//! and then executes the command. A forked child of a threaded process could not safely do that much.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc;

use parking_lot::Mutex;
use ringlet_agent::confinement::{Additions, Confinement, Membership, Namespace, Restrictions};
use ringlet_agent::protocol::{self, Exec, SpawnError};
use rustix::process::{DumpableBehavior, Pid, PidfdFlags, pidfd_open};
use rustix::thread::{self, ThreadNameSpaceType, UnshareFlags};

use crate::container::Placement;
use crate::error::{Context, errno};
use crate::reaper::Reaper;
use crate::{accounts, cgroups, container, devices, privileges, registry, sys, terminals};

/// The launcher's first argument. The second is the fd of its socket to PID 1.
pub const FLAG: &str = "--launch";

static LAUNCH: Mutex<()> = Mutex::new(());

fn confinement_error(error: io::Error) -> SpawnError {
    SpawnError::Confinement(error.to_string())
}

fn open_pidfd(pid: i32) -> io::Result<OwnedFd> {
    Ok(pidfd_open(Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidInput)?, PidfdFlags::empty())?)
}

/// The command itself, without any confinement.
pub fn plain_command(exec: &Exec) -> Command {
    let mut command = Command::new(&exec.program);
    command.args(&exec.arguments).current_dir(&exec.directory);
    command.env_clear().envs(exec.environment.iter().cloned());
    command
}

/// Gets the launcher, and the number of its container.
type ConnectStdio<'a> = dyn FnMut(&mut Command, Option<u64>) -> Result<(), SpawnError> + 'a;

/// Spawns the launcher, and waits until it has executed the command. Returns as [`Reaper::spawn`] does.
pub fn spawn(
    exec: &Exec,
    confinement: &Confinement,
    additions: Additions,
    connect_stdio: &mut ConnectStdio,
    reaper: &Reaper,
) -> Result<(i32, mpsc::Receiver<i32>), SpawnError> {
    let mut placement = Placement::default();
    for node in additions.nodes {
        let number = devices::number_of(&node.device).map_err(confinement_error)?;
        placement.nodes.push((node, number));
    }
    // Held throughout, so that no two containers get one name, or both create a shared tmpfs.
    let _one_at_a_time = LAUNCH.lock();
    let find = |name: &str| registry::find_running(name, reaper).map_err(confinement_error);
    let new_container = confinement.container.as_ref().and_then(Membership::new_container);
    if let Some(name) = new_container.map(|container| &container.name) {
        if find(name).is_ok() {
            return Err(SpawnError::Confinement(format!("the container {name:?} runs already")));
        }
        for (kind, other) in &additions.shared_namespaces {
            placement.namespaces.push((*kind, find(other)?.init_pid));
        }
        placement.number = registry::next_number();
        terminals::create(placement.number).map_err(confinement_error)?;
    }
    let (init_pid, restrictions) = match &confinement.container {
        Some(Membership::Later(name)) => {
            let container = find(name)?;
            placement.number = container.number;
            (Some(container.init_pid), container.restrictions)
        }
        Some(Membership::FirstRestricted(_, restrictions)) => (None, restrictions.clone()),
        Some(Membership::First(_)) | None => (None, Restrictions::default()),
    };
    let number = placement.number;
    let mut launcher = Command::new("/proc/self/exe");
    connect_stdio(&mut launcher, confinement.container.is_some().then_some(number))?;
    let shared_pids = placement.namespaces.iter().find(|(kind, _)| *kind == Namespace::Pid);
    let shared_pids = shared_pids.map(|(_, pid)| *pid);
    let (socket, launcher_socket) =
        UnixStream::pair().map_err(errno).map_err(SpawnError::Resources)?;
    launcher.args([FLAG, &launcher_socket.as_raw_fd().to_string()]);
    sys::inherit_fd(&mut launcher, launcher_socket.into());
    // Use a temporary thread: once a thread has set its children's PID namespace, it can't start threads.
    let spawn_in_namespace = || {
        match init_pid.or(shared_pids) {
            Some(pid) => thread::move_into_thread_name_spaces(
                open_pidfd(pid)?.as_fd(),
                ThreadNameSpaceType::PROCESS_ID,
            )?,
            None if confinement.container.is_some() => sys::unshare(UnshareFlags::NEWPID)?,
            None => {}
        }
        reaper.spawn(launcher)
    };
    let started = std::thread::scope(|scope| {
        let spawner = std::thread::Builder::new().spawn_scoped(scope, spawn_in_namespace)?;
        spawner.join().expect("a panic aborts")
    });
    let (pid, status) = started.context("start a process").map_err(confinement_error)?;
    if let Some(container) = new_container {
        let name = container.name.clone();
        let restrictions = restrictions.clone();
        registry::add(registry::Entry { name, number, init_pid: pid, restrictions }, reaper);
    }
    if let Some(score) = additions.oom_score_adj {
        // This fails only if the launcher has died, which shows below.
        let _ = fs::write(format!("/proc/{pid}/oom_score_adj"), score.to_string());
    }
    protocol::send(&socket, &(exec, confinement, init_pid, &placement, &restrictions))
        .map_err(confinement_error)?;
    // A successful exec closes the socket.
    if let Ok(error) = protocol::receive::<SpawnError>(&socket) {
        // The name is free again once the launcher has exited.
        let _ = status.recv();
        return Err(error);
    }
    match shared_pids {
        Some(_) => {
            Ok((pid, kill_at_exit(cgroups::path_of(number), status).map_err(confinement_error)?))
        }
        None => Ok((pid, status)),
    }
}

/// Linux kills a container's other processes only if its first is PID 1. The returned channel gets the
/// `status` once they have gone.
fn kill_at_exit(cgroup: PathBuf, status: mpsc::Receiver<i32>) -> io::Result<mpsc::Receiver<i32>> {
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        let status = status.recv().ok()?;
        let _ = cgroups::kill(&cgroup);
        sender.send(status).ok()
    })?;
    Ok(receiver)
}

/// The launcher's main function. It returns only after a failure.
pub fn main(socket: &str) -> io::Result<()> {
    let socket = File::from(sys::take_inherited_fd(socket.parse().map_err(io::Error::other)?)?);
    // Keeps the container's processes from tracing the launcher while it is privileged. execve resets this.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let (exec, confinement, init_pid, placement, restrictions) = protocol::receive(&socket)?;
    let Err(error) = confine_and_exec(&exec, &confinement, init_pid, &placement, restrictions);
    protocol::send(&socket, &error)
}

fn confine_and_exec(
    exec: &Exec,
    confinement: &Confinement,
    init_pid: Option<i32>,
    placement: &Placement,
    Restrictions { seccomp, devices }: Restrictions,
) -> Result<std::convert::Infallible, SpawnError> {
    match (confinement.container.as_ref().and_then(Membership::new_container), init_pid) {
        (Some(new), _) => container::create(new, placement, &devices, exec.directory.as_ref()),
        (_, Some(pid)) => container::join(pid),
        _ => Ok(()),
    }
    .and_then(|()| terminals::reopen_stdio())
    .map_err(confinement_error)?;
    std::env::set_current_dir(&exec.directory).map_err(errno).map_err(SpawnError::Directory)?;
    let mut command = plain_command(exec);
    command.current_dir(".");
    let has_home = exec.environment.iter().any(|(name, _)| name == "HOME");
    if confinement.container.is_some() && !has_home {
        let account = accounts::look_up(&confinement.user.0.to_string());
        command.env("HOME", account.map_or("/".into(), |account| account.home));
    }
    privileges::apply(confinement, seccomp.is_some()).map_err(confinement_error)?;
    if let Some(seccomp) = seccomp {
        sys::filter_at_exec(&mut command, seccomp);
    }
    let error = command.exec();
    // An error from loading the seccomp filter has a message. An error from execve has only an errno.
    Err(match error.get_ref() {
        Some(_) => confinement_error(error),
        None => SpawnError::Program(errno(error)),
    })
}
