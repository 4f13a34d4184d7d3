//! The agent, which is the init of Ringlet's guests. It mounts the file systems and runs the host's commands.

mod accounts;
mod boot;
mod cgroups;
mod container;
mod cpus;
mod devices;
mod error;
mod host_files;
mod launch;
mod modules;
mod mounts;
mod network;
mod overlays;
mod privileges;
mod processes;
mod reaper;
mod registry;
mod session;
mod shares;
mod sockets;
mod sys;
mod terminals;
mod transport;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::ExitCode;
use std::{io, thread};

use error::Context;
use reaper::Reaper;
use ringlet_agent::archive;
use ringlet_agent::confinement::Additions;
use ringlet_agent::protocol::{
    self, Answer, Done, Greeting, Request, SETUP_PATH, Setup, Transport, Unpacked,
};
use rustix::system::{RebootCommand, reboot};
use rustix::time::{ClockId, clock_settime};
use transport::Connections;

fn serve() -> io::Result<()> {
    boot::mount_kernel_file_systems()?;
    let setup: Setup = protocol::receive(File::open(SETUP_PATH)?)?;
    modules::load_from_initramfs()?;
    let (control, connections) = transport::open(setup.transport)
        .context("reach the host (the kernel needs drivers for virtio-pci and virtio-vsock)")?;

    let greeting: Greeting = boot::enter_root(&setup).map_err(|error| error.to_string());
    protocol::send(&control, &greeting)?;
    let reaper = Reaper::start();
    if greeting.is_ok() {
        thread::spawn(move || accept_connections(connections, reaper));
    }
    let result = serve_requests(control, reaper);
    // The control connection closes when the guest is restored from a snapshot. With vsock the host then
    // opens new connections, so keep serving.
    while let Transport::Vsock = setup.transport {
        thread::park();
    }
    // The host has gone without a `Quiesce`, and the data should still be written back.
    quiesce(reaper);
    result
}

fn quiesce(reaper: &Reaper) {
    reaper.kill_all();
    rustix::fs::sync();
}

fn answer<T: serde::Serialize>(connection: &File, result: io::Result<T>) -> io::Result<()> {
    let answer: Answer<T> = result.map_err(|error| error.to_string());
    protocol::send(connection, &answer)
}

fn serve_requests(connection: File, reaper: &Reaper) -> io::Result<()> {
    let mut is_kept = false;
    let mut additions = Additions::default();
    loop {
        match protocol::receive(&connection)? {
            Request::Exec(exec) => return session::serve(exec, None, is_kept, connection, reaper),
            Request::Launch(exec, confinement) => {
                let confinement = Some((&*confinement, additions));
                return session::serve(exec, confinement, is_kept, connection, reaper);
            }
            Request::Amend(more) => additions = more,
            Request::ListProcessesOf(name) => answer(&connection, registry::processes_of(&name))?,
            Request::ReadCgroup(name, files) => {
                let read = |cgroup: PathBuf| {
                    let text = |file| fs::read_to_string(cgroup.join(file)).unwrap_or_default();
                    Vec::from_iter(files.iter().map(text))
                };
                answer(&connection, registry::cgroup_of(&name).map(read))?
            }
            Request::WriteCgroup(name, file, text) => {
                let write = |cgroup: PathBuf| cgroups::write_file(&cgroup.join(file), &text);
                answer(&connection, registry::cgroup_of(&name).and_then(write))?
            }
            Request::WatchCgroup(name, file) => {
                let report = &mut |text| answer(&connection, Ok(text));
                let watch = |cgroup: PathBuf| cgroups::watch(&cgroup, &file, report);
                let result = registry::cgroup_of(&name).and_then(watch);
                return result.or_else(|error| answer::<String>(&connection, Err(error)));
            }
            Request::Connect(endpoint) => return sockets::connect(endpoint, connection),
            Request::Forward(endpoint, port) => {
                answer(&connection, sockets::forward(endpoint, port))?
            }
            Request::OnlineCpus => answer(&connection, cpus::online_all())?,
            Request::SetKernelParameter(name, value) => {
                let file = match name.strip_prefix("sysctl.") {
                    Some(name) => format!("/proc/sys/{}", name.replace('.', "/")),
                    None => format!("/sys/module/{}", name.replacen('.', "/parameters/", 1)),
                };
                answer(&connection, cgroups::write_file(file.as_ref(), &value))?
            }
            Request::ReadProc(name) => {
                let container = registry::find_running(&name, reaper);
                answer(
                    &connection,
                    container.and_then(|entry| processes::read_proc(entry.init_pid)),
                )?
            }
            Request::KeepCommand => is_kept = true,
            Request::Attach => return session::attach(connection, reaper),
            Request::Pack(path) => archive::Writer::new(&connection).pack(path.as_ref())?,
            Request::PackChanges(id) => {
                archive::Writer::new(&connection).pack_changes(overlays::open_share(&id))?
            }
            Request::Unpack(source, destination) => {
                let result = archive::unpack(&connection, source.as_ref(), destination.as_ref());
                let reply: Unpacked = result.map_err(|error| error.to_string());
                protocol::send(&connection, &reply)?;
                // After a failure the host is still sending, and reads the reply only when it is done.
                return io::copy(&mut &connection, &mut io::sink()).map(drop);
            }
            Request::IsRootFull => protocol::send(&connection, &overlays::is_full())?,
            Request::Sync => {
                rustix::fs::sync();
                protocol::send(&connection, &Done)?;
            }
            Request::ListProcesses => protocol::send(&connection, &processes::list(None))?,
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
            Request::LookUpUser(spec) => protocol::send(&connection, &accounts::look_up(&spec))?,
            // After a failure, the command can't enter the directory, and reports that.
            Request::MakeDirectory(path) => drop(fs::create_dir_all(path)),
            Request::DropCaches => {
                fs::write("/proc/sys/vm/drop_caches", "2")?;
                protocol::send(&connection, &Done)?;
            }
            Request::Quiesce => {
                quiesce(reaper);
                // The host stops the VM. Powering off here could overtake the reply.
                protocol::send(&connection, &Done)?;
            }
            Request::SetTime(time) => {
                // If Linux refuses the time, the clock stays as it is.
                if let Ok(time) = time.try_into() {
                    let _ = clock_settime(ClockId::Realtime, time);
                }
                protocol::send(&connection, &Done)?;
            }
            // This fails only if a command has removed /dev/urandom.
            Request::Reseed(seed) => drop(sys::reseed(&seed)),
        }
    }
}

fn accept_connections(connections: Connections, reaper: &'static Reaper) {
    for connection in connections {
        // If no thread can start, the connection closes and the host reports an error.
        let _ = thread::Builder::new().spawn(move || serve_requests(connection, reaper));
    }
}

fn main() -> ExitCode {
    if let [_, flag, socket] = &Vec::from_iter(std::env::args_os())[..]
        && flag == launch::FLAG
    {
        // The launcher returns only after a failure, which it has sent to PID 1 if it could.
        let _ = launch::main(&socket.to_string_lossy());
        return ExitCode::FAILURE;
    }
    if std::process::id() != 1 {
        // The kernel runs its `modprobe` with `-q -- NAME`.
        let mut words = std::env::args_os().skip(1).filter_map(|word| word.into_string().ok());
        if let Some(name) = words.find(|word| !word.starts_with('-')) {
            return u8::from(modules::load_from_host(&name).is_err()).into();
        }
        eprintln!("this program is the init of Ringlet's guests, and runs only as process 1");
        return ExitCode::FAILURE;
    }
    if let Err(error) = serve() {
        // The host shows the end of the kernel log.
        let _ = fs::write("/dev/kmsg", format!("<2>ringlet-agent: {error}\n"));
    }
    let _ = reboot(RebootCommand::PowerOff);
    ExitCode::FAILURE
}
