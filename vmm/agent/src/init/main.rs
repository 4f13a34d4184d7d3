//! The init of Ringlet's guests: it mounts the file systems and runs the host's commands.

mod boot;
mod container;
mod devices;
mod host_files;
mod launch;
mod mounts;
mod network;
mod processes;
mod reaper;
mod session;
mod shares;
mod sys;
mod transport;

use std::fmt::Display;
use std::fs::File;
use std::process::ExitCode;
use std::{io, thread};

use reaper::Reaper;
use ringlet_agent::protocol::{self, Done, Greeting, Request, SETUP_PATH, Setup, Transport};
use rustix::system::{RebootCommand, reboot};
use rustix::time::{ClockId, clock_settime};
use transport::Commands;

/// Says what was being done when an error came.
trait Doing<T> {
    fn doing(self, task: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, task: impl Display) -> io::Result<T> {
        self.map_err(|error| io::Error::other(format!("can't {task}: {}", error.into())))
    }
}

fn serve() -> io::Result<()> {
    boot::mount_kernel_file_systems()?;
    let setup: Setup = protocol::receive(File::open(SETUP_PATH)?)?;
    boot::load_modules()?;
    let (control, commands) = transport::open(setup.transport)
        .doing("reach the host (the kernel needs drivers for virtio-pci and virtio-vsock)")?;

    let greeting: Greeting = boot::enter_root(&setup).map_err(|error| error.to_string());
    protocol::send(&control, &greeting)?;
    let reaper = Reaper::start();
    if greeting.is_ok() {
        thread::spawn(move || take_commands(commands, reaper));
    }
    let outcome = answer(control, reaper);
    // A vsock connection ends when the guest is restored, and the host then makes others.
    while let Transport::Vsock = setup.transport {
        thread::park();
    }
    // If the host goes away instead of asking, there is no less reason to stop.
    quiesce(reaper);
    outcome
}

fn quiesce(reaper: &Reaper) {
    reaper.kill_all();
    rustix::fs::sync();
}

fn answer(connection: File, reaper: &Reaper) -> io::Result<()> {
    loop {
        match protocol::receive(&connection)? {
            Request::Exec(exec) => return session::serve(exec, None, connection, reaper),
            Request::Launch(exec, confinement) => {
                return session::serve(exec, Some(&confinement), connection, reaper);
            }
            Request::ListProcesses => protocol::send(&connection, &processes::list())?,
            Request::HasSignal(thread) => {
                protocol::send(&connection, &processes::has_signal(thread))?
            }
            Request::RefreshInodes(inodes) => {
                shares::refresh_inodes(&inodes);
                protocol::send(&connection, &Done)?;
            }
            Request::IsRenaming(thread) => {
                protocol::send(&connection, &shares::is_renaming(thread))?
            }
            Request::DropCaches => {
                std::fs::write("/proc/sys/vm/drop_caches", "2")?;
                protocol::send(&connection, &Done)?;
            }
            Request::Quiesce => {
                quiesce(reaper);
                // The host ends the VM, since a power-off could overtake this answer.
                protocol::send(&connection, &Done)?;
            }
            Request::SetTime(time) => {
                // A time that Linux refuses is no better than the one that it has.
                let _ = time.try_into().map(|time| clock_settime(ClockId::Realtime, time));
                protocol::send(&connection, &Done)?;
            }
            // This fails only where a command has removed the device.
            Request::Reseed(seed) => drop(sys::reseed(&seed)),
        }
    }
}

fn take_commands(commands: Commands, reaper: &'static Reaper) {
    for connection in commands {
        // Without a thread the connection closes, and the host reports that.
        let _ = thread::Builder::new().spawn(move || answer(connection, reaper));
    }
}

fn main() -> ExitCode {
    if let [_, flag, socket] = &Vec::from_iter(std::env::args_os())[..]
        && flag == launch::FLAG
    {
        // The agent has been told why, if that could be done at all.
        let _ = launch::main(&socket.to_string_lossy());
        return ExitCode::FAILURE;
    }
    if std::process::id() != 1 {
        eprintln!("this program is the init of Ringlet's guests, and runs only as process 1");
        return ExitCode::FAILURE;
    }
    if let Err(error) = serve() {
        // The host shows the end of the kernel log.
        let _ = std::fs::write("/dev/kmsg", format!("<2>ringlet-agent: {error}\n"));
    }
    let _ = reboot(RebootCommand::PowerOff);
    ExitCode::FAILURE
}
