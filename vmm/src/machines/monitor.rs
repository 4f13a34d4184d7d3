//! Runs a machine in this process.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;

use parking_lot::Mutex;
use ringlet_agent::protocol::Request;
use ringlet_sys::threads;

use super::claim::Claim;
use super::directory::{EXIT, FORK_MEMORY, STARTED};
use super::log::LogWriter;
use super::machine::Info;
use super::record::Record;
use super::server::{Acceptor, Clients, Running, Stopper};
use super::tunnel::Tunnel;
use crate::emulator::{EmulatedHost, Emulator};
use crate::error::{Context, Result, chain, invalid};
use crate::guest::{Child, Command, Observer, Remote, Stdio};
use crate::passt::Passt;
use crate::vm::{PreparedVm, Vm, VmBuilder};

/// The rows and columns of a terminal that nobody looks at.
const DETACHED_TERMINAL: (u16, u16) = (24, 80);

/// A machine that is checked and loaded, and holds its files, but has not touched KVM.
pub struct PreparedMachine {
    vm: PreparedVm,
    clients: Clients,
    record: Record,
    /// Whether it goes on from the memory of the machine that it was forked from.
    is_fork: bool,
    /// Last, so that it is released last.
    claim: Claim,
}

impl Claim {
    /// The builder for a boot of the machine.
    pub(super) fn builder(&self, record: &Record) -> VmBuilder {
        let mut builder = VmBuilder::with_config(record.config.clone()).sandbox(self.is_sandboxed);
        record.locate_files(&mut builder.config, &self.directory);
        builder
    }

    /// Like [`VmBuilder::prepare`].
    pub fn prepare(self) -> Result<PreparedMachine> {
        let record = Record::read(&self.directory)?;
        let memory = self.directory.file(FORK_MEMORY);
        let is_fork = memory.exists();
        let mut builder = self.builder(&record);
        if is_fork {
            builder = VmBuilder::from_snapshot(memory)?.sandbox(self.is_sandboxed);
            builder.config.networks = record.config.networks.clone();
            record.locate_files(&mut builder.config, &self.directory);
        }
        let vm = builder.prepare()?;
        let clients =
            Clients::listen(&self.directory).map_err(self.directory.error("listen for"))?;
        Ok(PreparedMachine { vm, clients, record, is_fork, claim: self })
    }
}

impl PreparedMachine {
    /// The machine's VM.
    pub fn vm(&self) -> &PreparedVm {
        &self.vm
    }

    /// Like [`Machine::info`](super::Machine::info).
    pub fn info(&self) -> Result<Info> {
        Info::of(&self.claim.directory, &self.record)
    }

    /// Like [`PreparedVm::confine_process`]. The process keeps the machine's directory.
    pub fn confine_process(&self) -> Result<()> {
        self.vm.confine_process(&[], &[&self.claim.directory.path])
    }

    /// Starts the machine. Its command's output goes only to the log.
    pub fn start(self) -> Result<Monitor> {
        let holds_stdin = self.record.options.holds_stdin;
        let has_terminal = self.record.command.has_terminal;
        self.launch(|command| {
            command.stdin(if holds_stdin { Stdio::piped() } else { Stdio::null() });
            command.stdout(Stdio::discarded()).stderr(Stdio::discarded());
            if has_terminal {
                command.terminal(DETACHED_TERMINAL.0, DETACHED_TERMINAL.1);
            }
        })
    }

    /// Like [`start`](Self::start), but the command also gets the streams and the terminal that `attach`
    /// gives it. Streams that it doesn't set are inherited.
    pub fn start_attached(self, attach: impl FnOnce(&mut Command)) -> Result<Monitor> {
        if self.is_fork {
            invalid!("a fork's command runs already, and can only go on in the background");
        }
        self.launch(attach)
    }

    fn launch(self, set_streams: impl FnOnce(&mut Command)) -> Result<Monitor> {
        // The locals are dropped in reverse, so the claim outlasts the VM.
        let mut claim = self.claim;
        let Self { vm, clients, record, is_fork, .. } = self;
        let directory = &claim.directory;
        let failed = directory.error("start");
        if is_fork {
            // The VM has the file open.
            fs::remove_dir_all(directory.file(FORK_MEMORY)).map_err(&failed)?;
        }
        let log = Mutex::new(LogWriter::open(directory).map_err(&failed)?);
        let observer = Observer(Arc::new(move |stream, data| log.lock().append(stream, data)));
        let vm = vm.start()?;

        let agent = vm.connect_to_agent()?;
        let mut command = record.command.to_command();
        set_streams(&mut command);
        command.observer = Some(observer.clone());
        let mut child = vm.in_scope(|| {
            if is_fork {
                return agent.attach(observer);
            }
            agent.send(&Request::KeepCommand)?;
            agent.spawn(&command, false)
        })?;
        // A fork of a machine in the foreground has an input that its record doesn't ask for.
        let stdin = child.stdin.take().filter(|_| record.options.holds_stdin || !is_fork);

        let _ = fs::remove_file(directory.file(EXIT));
        fs::write(directory.file(STARTED), "\n").map_err(&failed)?;
        let running = Arc::new(Running {
            directory: directory.clone(),
            vm,
            command: child.remote(),
            has_terminal: record.command.has_terminal,
            stop_signal: record.options.stop_signal.unwrap_or(libc::SIGTERM),
            stdin: Mutex::new(stdin),
            has_exited: Mutex::default(),
            exited: Default::default(),
            forking: Mutex::default(),
        });
        let acceptor = clients.serve(Stopper(Arc::downgrade(&running))).map_err(&failed)?;
        drop(failed);
        claim.is_new = false;
        let is_temporary = record.options.is_temporary;
        Ok(Monitor { acceptor, child, running, is_temporary, claim })
    }

    /// Boots an emulated host for the machine, where KVM is not usable. The host's one command must
    /// [inherit the claim](super::Machine::inherit_claim) and start the machine, and then gets its
    /// clients.
    pub fn emulate(self, emulator: &Emulator) -> Result<EmulatedMachine> {
        let claim = self.claim;
        let Self { vm, clients, .. } = self;
        let Clients::Socket(listener) = clients else {
            invalid!("this machine is on an emulated host already");
        };
        let (ours, theirs) = UnixStream::pair().context("connect to the emulator")?;
        let host = emulator.start_with_port(&vm, Some(theirs))?;
        let serve = || {
            let tunnel = Tunnel::new(File::from(OwnedFd::from(ours)));
            let receiver = tunnel.clone();
            // This thread ends with the emulator.
            threads::spawn("ringlet-tunnel", move || receiver.run(drop))?;
            let mut last_id = 0;
            Acceptor::start(listener, move |client| {
                last_id += 1;
                let _ = tunnel.connect(last_id, client);
            })
        };
        let _acceptor = serve().context("connect to the emulator")?;
        Ok(EmulatedMachine { host, _acceptor, _passt: vm.into_passt(), _claim: claim })
    }
}

/// An emulated host for a machine, and what the machine holds outside that.
pub struct EmulatedMachine {
    /// The host.
    pub host: EmulatedHost,
    _acceptor: Acceptor,
    _passt: Option<Passt>,
    _claim: Claim,
}

/// A machine that runs in this process. Dropping it is like pulling the plug.
pub struct Monitor {
    acceptor: Option<Acceptor>,
    child: Child,
    running: Arc<Running>,
    is_temporary: bool,
    /// Last, so that it is released last.
    claim: Claim,
}

impl Monitor {
    /// The machine's VM.
    pub fn vm(&self) -> &Vm {
        &self.running.vm
    }

    /// The handle for the command's signals and terminal.
    pub fn remote(&self) -> Remote {
        self.child.remote()
    }

    /// The handle that stops the machine.
    pub fn stopper(&self) -> Stopper {
        Stopper(Arc::downgrade(&self.running))
    }

    /// Waits until the command has exited, and then shuts the machine down, so that all of its files are
    /// on the host's disk.
    pub fn wait(self) -> Result<ExitStatus> {
        self.wait_and_inspect(|_, _| {})
    }

    /// Like [`wait`](Self::wait), and lets `inspect` use the VM in between.
    pub fn wait_and_inspect(mut self, inspect: impl FnOnce(&Vm, ExitStatus)) -> Result<ExitStatus> {
        let status = self.child.wait().inspect(|status| inspect(self.vm(), *status));
        self.running.announce_exit();
        // The files must be saved even if only the command's output has failed.
        let quiesced = self.vm().quiesce();
        let result = status.and_then(|status| quiesced.map(|()| status));
        self.acceptor = None;
        let text = match &result {
            Ok(status) => status.into_raw().to_string(),
            Err(error) => chain(error),
        };
        // The disk may be full. The machine is then just stopped, as after a crash.
        let _ = self.claim.directory.write(EXIT, text.as_bytes());
        result
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        // A client's thread may keep the `Vm` for a while, but the disk must be free before the claim is.
        self.vm().stop();
        let _ = self.vm().wait();
        self.running.announce_exit();
        if self.is_temporary {
            let directory = &self.claim.directory;
            let _ = directory.remove().or_else(|_| directory.empty());
        }
    }
}
