//! What callers choose, besides `config.json`.

use std::path::PathBuf;

use super::error::Error;

/// Settings for all containers of a [`Runtime`](super::Runtime).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RuntimeOptions {
    /// The state directory. The default is `ringlet-oci` in `/run`, or in `$XDG_RUNTIME_DIR` when rootless.
    pub root: Option<PathBuf>,
    /// The guest kernel. The default is Ringlet's if built, and otherwise a distribution's.
    pub kernel: Option<PathBuf>,
    /// Whether to restrict the VM's process in its system calls and paths. The default is true.
    pub sandbox: bool,
    /// Whether `linux.cgroupsPath` has the form `slice:prefix:name`.
    pub systemd_cgroup: bool,
    /// Whether a container that joins a VM uses that VM's cgroup on the host, instead of getting its own.
    /// The kubelet would take an own cgroup's statistics for the container's.
    pub one_cgroup_per_vm: bool,
    /// Whether `start` fails if the program can't be executed. The container's status is 126 or 127 in any case.
    pub start_checks_program: bool,
    /// Runs first in each monitor process, for example to raise its file descriptor limit.
    pub monitor_setup: fn(),
    /// Gets the error that ends a monitor or proxy process. The default logs it through `tracing`.
    pub report_error: fn(Error),
}

impl Default for RuntimeOptions {
    fn default() -> Self {
        Self {
            root: None,
            kernel: None,
            sandbox: true,
            systemd_cgroup: false,
            one_cgroup_per_vm: false,
            start_checks_program: false,
            monitor_setup: || (),
            report_error: |error| tracing::error!("{error:#}"),
        }
    }
}

/// How an engine gets a process's terminal and PID. A process without a terminal inherits the
/// caller's standard streams.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ProcessOptions {
    /// A Unix socket that receives the master of the process's pseudo-terminal.
    pub console_socket: Option<PathBuf>,
    /// A file that receives the PID of the process's proxy.
    pub pid_file: Option<PathBuf>,
    /// Whether `run` and `exec` return once the process has started, instead of waiting for its exit.
    pub detach: bool,
}

/// An additional process for a running container.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExecOptions {
    /// A JSON file in the form of `config.json`'s `process`. The default is the init process's
    /// settings with [`args`](Self::args) and no terminal.
    pub process_file: Option<PathBuf>,
    /// The program and its arguments, if there is no [`process_file`](Self::process_file).
    pub args: Vec<String>,
    /// Gives the process a terminal.
    pub terminal: bool,
    /// Overrides the working directory.
    pub cwd: Option<PathBuf>,
    /// Additional environment variables, each as `NAME=VALUE`.
    pub env: Vec<String>,
    /// Overrides the user ID.
    pub uid: Option<u32>,
    /// Overrides the group ID.
    pub gid: Option<u32>,
}
