//! A task's init process or one of its execs. Its PID is that of a proxy on the host.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use anyhow::Result;
use containerd_shim::monitor::{Subscription, Topic, monitor_subscribe, wait_pid};
use containerd_shim::protos::events::task::TaskExit;
use containerd_shim::protos::protobuf::well_known_types::timestamp::Timestamp;
use parking_lot::Mutex;
use rustix::termios::{Winsize, tcsetwinsize};

use crate::events::Events;
use crate::helper::{Handover, Helper, Job};
use crate::stdio::{self, Held, Paths};

#[derive(Clone)]
pub struct Exit {
    pub status: u32,
    pub time: Timestamp,
}

pub struct Process {
    pub container_id: String,
    /// The container's ID for the init process.
    pub id: String,
    pub paths: Paths,
    pub pid: OnceLock<u32>,
    pub exit: OnceLock<Exit>,
    held: Mutex<Held>,
    /// Held during the start, so that the exit's event comes after the start's.
    pub starting: Mutex<()>,
    /// Threads that end with the process, and whose events or output must come before its exit.
    pub companions: Mutex<Vec<JoinHandle<()>>>,
}

impl Process {
    pub fn new(container_id: &str, id: &str, paths: Paths) -> Arc<Self> {
        Arc::new(Self {
            container_id: container_id.into(),
            id: id.into(),
            paths,
            pid: OnceLock::new(),
            exit: OnceLock::new(),
            held: Mutex::default(),
            starting: Mutex::new(()),
            companions: Mutex::default(),
        })
    }

    /// 0 until there is a proxy.
    pub fn pid(&self) -> u32 {
        self.pid.get().copied().unwrap_or(0)
    }

    /// Runs the `job` that leaves the proxy behind. It gets a directory for temporary files.
    pub fn spawn(
        self: &Arc<Self>,
        helper: &Helper,
        events: &Events,
        job: impl FnOnce(&Path, Handover) -> Result<Job>,
    ) -> Result<u32> {
        let (streams, held) = self.paths.open(&self.container_id, &helper.namespace)?;
        *self.held.lock() = held;
        // A bundle's path is too long for a socket.
        let directory =
            tempfile::Builder::new().prefix("ringlet-").tempdir_in(containerd_shim::SOCKET_ROOT)?;
        let pid_file = directory.path().join("pid");
        let console_socket = self.paths.terminal.then(|| directory.path().join("console"));
        let console = console_socket.as_ref().map(UnixListener::bind).transpose()?;
        let job = job(directory.path(), Handover { console_socket, pid_file: pid_file.clone() })?;

        // The proxy may exit before its PID is known.
        let exits = monitor_subscribe(Topic::Pid)?;
        match console {
            None => helper.run(&job, Some(streams.into_stdio()))?,
            Some(console) => {
                helper.run(&job, None)?;
                let master = stdio::receive_terminal(&console)?;
                self.companions.lock().push(streams.attach(&master)?);
                self.held.lock().terminal = Some(master);
            }
        }
        let pid: u32 = fs::read_to_string(pid_file)?.parse()?;
        let _ = self.pid.set(pid);
        let process = self.clone();
        let events = events.clone();
        thread::Builder::new().spawn(move || process.report_exit(exits, &events))?;
        Ok(pid)
    }

    fn report_exit(&self, exits: Subscription, events: &Events) {
        let status = wait_pid(self.pid() as i32, exits) as u32;
        let time = Timestamp::now();
        let _started = self.starting.lock();
        for companion in self.companions.lock().drain(..) {
            let _ = companion.join();
        }
        // A client that learns of the exit by waiting must have got the OOM event by then.
        events.flush();
        self.close_stdin();
        let _ = self.exit.set(Exit { status, time: time.clone() });
        events.send(TaskExit {
            container_id: self.container_id.clone(),
            id: self.id.clone(),
            pid: self.pid(),
            exit_status: status,
            exited_at: Some(time).into(),
            ..Default::default()
        });
    }

    /// Ends the wait for a process that never started.
    pub fn abandon(&self) {
        if self.pid.get().is_none() {
            *self.held.lock() = Held::default();
            let _ = self.exit.set(Exit { status: 0, time: Timestamp::now() });
        }
    }

    pub fn close_stdin(&self) {
        self.held.lock().stdin_writer = None;
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) -> Result<()> {
        if let Some(master) = &self.held.lock().terminal {
            tcsetwinsize(master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?;
        }
        Ok(())
    }
}
