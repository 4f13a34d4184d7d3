//! The init of Ringlet's guests: it mounts the file systems and runs the host's commands.

mod boot;
mod reaper;
mod session;
mod sys;
mod transport;

use std::fmt::Display;
use std::fs::File;
use std::process::ExitCode;
use std::{io, thread};

use reaper::Reaper;
use ringlet_agent::protocol::{self, Greeting, Quiesce, SETUP_PATH, Setup};
use rustix::system::{RebootCommand, reboot};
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
    // If the host goes away instead of asking, there is no less reason to stop.
    let asked = protocol::receive::<Quiesce>(&control);
    reaper.kill_all();
    rustix::fs::sync();
    protocol::send(&control, &asked?)
}

fn take_commands(commands: Commands, reaper: &'static Reaper) {
    for connection in commands {
        // Without a thread the connection closes, and the host reports that.
        let _ = thread::Builder::new().spawn(move || session::serve(connection, reaper));
    }
}

fn main() -> ExitCode {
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
