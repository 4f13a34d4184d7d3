//! System calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fs, io, process, ptr};

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Pid, PrctlMmMap, configure_virtual_memory_map};
use rustix::thread::UnshareFlags;

fn check(result: libc::c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The answer can't go stale, since only the caller could start a second thread.
fn require_single_thread() -> io::Result<()> {
    match ringlet_sys::threads::count_running()? {
        1 => Ok(()),
        count => Err(io::Error::other(format!("this process has {count} threads, instead of one"))),
    }
}

/// Runs `task` in a forked child, which exits with the status that `task` returns, or with
/// `on_panic`. Fails if this process has another thread.
pub fn fork(on_panic: u8, task: impl FnOnce() -> u8) -> io::Result<Pid> {
    require_single_thread()?;
    // SAFETY: there is no other thread that could hold a lock, so the child may run any code.
    let pid = unsafe { libc::fork() };
    check(pid.into())?;
    // In the child a panic must not unwind into the callers, whose destructors only the parent may run.
    let run = || process::exit(catch_unwind(AssertUnwindSafe(task)).unwrap_or(on_panic).into());
    Ok(Pid::from_raw(pid).unwrap_or_else(run))
}

pub fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the file descriptor table is unsafe, and that flag is removed.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

/// The `CLONE_NEW*` flag of the namespace that `file` leads to.
pub fn namespace_type(file: impl AsFd) -> io::Result<UnshareFlags> {
    // SAFETY: this request takes no argument.
    let flag = unsafe { libc::ioctl(file.as_fd().as_raw_fd(), libc::NS_GET_NSTYPE) };
    check(flag.into()).map(|()| UnshareFlags::from_bits_retain(flag as u32))
}

/// Sets `MOUNT_ATTR_*` flags on the mount at `root`, and its `MS_*` propagation type unless that is 0.
pub fn mount_setattr(
    root: impl AsFd,
    is_recursive: bool,
    attr_set: u64,
    propagation: u64,
) -> io::Result<()> {
    let change = libc::mount_attr { attr_set, attr_clr: 0, propagation, userns_fd: 0 };
    let flags = libc::AT_EMPTY_PATH | if is_recursive { libc::AT_RECURSIVE } else { 0 };
    let root = root.as_fd().as_raw_fd();
    let size = size_of_val(&change);
    // SAFETY: Linux only reads the empty path and the `size` bytes of `change`.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, root, c"".as_ptr(), flags, &raw const change, size)
    };
    check(result).map_err(|error| match error.raw_os_error() {
        Some(libc::ENOSYS) => io::Error::other("the host needs Linux 5.12 or later"),
        _ => error,
    })
}

/// Closes the files of these open fds. Each fd is replaced with an eventfd instead of being freed, since an
/// `OwnedFd` somewhere in this process may still own it.
pub fn close_fds(fds: &[RawFd]) -> io::Result<()> {
    let filler = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    for &fd in fds {
        // SAFETY: `fd` is open before and after, so its owner never closes an unrelated file.
        check(unsafe { libc::dup3(filler.as_raw_fd(), fd, libc::O_CLOEXEC) }.into())?;
    }
    Ok(())
}

/// [Closes](close_fds) every file except the standard streams and the fds in `kept`.
pub fn release_fds(kept: &[RawFd]) -> io::Result<()> {
    require_single_thread()?;
    // The directory lists its own fd too, so it must stay open until that fd has been replaced.
    let mut listing = fs::read_dir("/proc/self/fd")?;
    let mut fds = Vec::new();
    for entry in &mut listing {
        fds.push(entry?.file_name().to_string_lossy().parse().map_err(io::Error::other)?);
    }
    fds.retain(|fd| *fd > 2 && !kept.contains(fd));
    close_fds(&fds)
}

/// Changes what /proc/self/cmdline and /proc/self/environ show.
pub fn set_command_line(arguments: &[String], variables: &[String]) -> io::Result<()> {
    let join = |words: &[String]| words.iter().map(|word| format!("{word}\0")).collect::<String>();
    let arguments = join(arguments);
    let variables = join(variables);
    let text = [&*arguments, &*variables, "\0"].concat().leak();
    let arg_start = text.as_ptr().expose_provenance() as u64;
    let arg_end = arg_start + arguments.len() as u64;

    let stat = fs::read_to_string("/proc/self/stat")?;
    let fields = Vec::from_iter(stat.rsplit(')').next().unwrap_or_default().split_whitespace());
    // Fields are numbered as in proc_pid_stat(5). The list begins with field 3, after the name.
    let field = |number: usize| {
        let value = fields.get(number - 3).and_then(|text| text.parse().ok());
        value.ok_or_else(|| io::Error::other("/proc/self/stat has an unknown form"))
    };
    let layout = PrctlMmMap {
        start_code: field(26)?,
        end_code: field(27)?,
        start_stack: field(28)?,
        start_data: field(45)?,
        end_data: field(46)?,
        start_brk: field(47)?,
        arg_start,
        arg_end,
        env_start: arg_end,
        env_end: arg_end + variables.len() as u64,
        auxv: ptr::null_mut(),
        auxv_size: 0,
        exe_fd: -1,
        brk: require_single_thread().map(|()| {
            // SAFETY: an increment of 0 changes nothing.
            unsafe { libc::sbrk(0) as u64 }
        })?,
    };
    // SAFETY: only the addresses of the strings change, to memory that is never freed. `brk` is still
    // right, since nothing has been allocated after it was read.
    unsafe { configure_virtual_memory_map(&layout) }.map_err(|error| {
        io::Error::other(format!("{error}; the host's kernel needs CONFIG_CHECKPOINT_RESTORE"))
    })
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    #[test]
    fn a_process_with_another_thread_does_not_fork() {
        let (_running, finished) = mpsc::channel::<()>();
        thread::spawn(move || finished.recv());
        let error = super::fork(1, || 0).unwrap_err();
        assert!(error.to_string().contains("threads, instead of one"), "{error}");
    }
}
