//! A process's standard streams, which containerd gives as FIFOs or as the URI of a log.

use std::fs::{self, File};
use std::io::{self, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, bail};
use command_fds::{CommandFdExt, FdMapping};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use url::Url;

/// What containerd has asked for. An empty path means no stream.
#[derive(Clone)]
pub struct Paths {
    pub stdin: String,
    pub stdout: String,
    pub stderr: String,
    pub terminal: bool,
}

/// The process's ends of its streams.
pub struct Streams([Option<File>; 3]);

/// What the shim keeps open for a process.
#[derive(Default)]
pub struct Held {
    /// The process's input ends when this and containerd's own end have been closed.
    pub stdin_writer: Option<File>,
    /// While containerd restarts, these keep the output in the FIFOs, and SIGPIPE from the process.
    output_readers: Vec<File>,
    pub terminal: Option<File>,
}

fn open_without_waiting(path: &Path, is_writer: bool) -> io::Result<File> {
    File::options().read(!is_writer).write(is_writer).custom_flags(libc::O_NONBLOCK).open(path)
}

/// A full log drops lines rather than block the pod, as it would while containerd is away.
pub fn open_log(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Starts a logging program as containerd's own shim does, and returns its two inputs.
fn start_logger(uri: &Url, program: &Path, id: &str, namespace: &str) -> Result<[File; 2]> {
    let pipes = [io::pipe()?, io::pipe()?, io::pipe()?];
    let [(stdout, stdout_writer), (stderr, stderr_writer), (mut ready, ready_writer)] = pipes;
    let fds = [stdout.into(), stderr.into(), ready_writer.into()].into_iter().zip(3..);
    let mut command = Command::new(program);
    for (key, value) in uri.query_pairs() {
        command.args([&*key, &*value]);
    }
    command.env_clear().envs([("CONTAINER_ID", id), ("CONTAINER_NAMESPACE", namespace)]);
    command.fd_mappings(
        fds.map(|(parent_fd, child_fd)| FdMapping { parent_fd, child_fd }).collect(),
    )?;
    // The shim's reaper waits for every child.
    drop(command.spawn().with_context(|| format!("can't run {}", program.display()))?);
    drop(command);
    // The program writes a byte or closes the pipe once it is ready.
    let _ = ready.read(&mut [0])?;
    Ok([stdout_writer, stderr_writer].map(|writer| OwnedFd::from(writer).into()))
}

fn open_log_uri(uri: &Url, id: &str, namespace: &str) -> Result<[File; 2]> {
    let path = Url::parse(&format!("file://{}", uri.path()))?.to_file_path();
    let path = path.ok().with_context(|| format!("{uri} has no absolute path"))?;
    match uri.scheme() {
        "binary" => start_logger(uri, &path, id, namespace),
        "file" => {
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            let file = File::options().create(true).append(true).open(path)?;
            Ok([file.try_clone()?, file])
        }
        other => bail!("a log's URI begins with file or binary, not {other}"),
    }
}

impl Paths {
    pub fn open(&self, id: &str, namespace: &str) -> Result<(Streams, Held)> {
        let mut held = Held::default();
        let mut stdin = None;
        if !self.stdin.is_empty() {
            let reader = open_without_waiting(self.stdin.as_ref(), false)?;
            held.stdin_writer = Some(open_without_waiting(self.stdin.as_ref(), true)?);
            fcntl_setfl(&reader, OFlags::empty())?;
            stdin = Some(reader);
        }
        if let Ok(uri) = Url::parse(&self.stdout) {
            let [stdout, stderr] = open_log_uri(&uri, id, namespace)?;
            return Ok((Streams([stdin, Some(stdout), Some(stderr)]), held));
        }
        let mut open_fifo = |path: &str| -> Result<_> {
            if path.is_empty() {
                return Ok(None);
            }
            // This waits for containerd's reader, which would otherwise miss a short process's end.
            let writer = File::options()
                .write(true)
                .open(path)
                .with_context(|| format!("can't open {path}"))?;
            held.output_readers.push(open_without_waiting(path.as_ref(), false)?);
            Ok(Some(writer))
        };
        let stdout = open_fifo(&self.stdout)?;
        let stderr = if self.terminal { None } else { open_fifo(&self.stderr)? };
        Ok((Streams([stdin, stdout, stderr]), held))
    }
}

/// Takes the master of a terminal that has been sent to the `listener`.
pub fn receive_terminal(listener: &UnixListener) -> Result<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let name = &mut [0; 64];
    recvmsg(
        listener.accept()?.0,
        &mut [IoSliceMut::new(name)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?;
    if let Some(RecvAncillaryMessage::ScmRights(mut fds)) = control.drain().next()
        && let Some(master) = fds.next()
    {
        return Ok(master.into());
    }
    bail!("the terminal didn't arrive")
}

impl Streams {
    pub fn into_stdio(self) -> [Stdio; 3] {
        self.0.map(|stream| stream.map_or_else(Stdio::null, Stdio::from))
    }

    /// Copies between the streams and a terminal's `master`. Returns the thread that ends with the output.
    pub fn attach(self, master: &File) -> Result<JoinHandle<()>> {
        let [stdin, stdout, _] = self.0;
        if let Some(mut stdin) = stdin {
            let mut master = master.try_clone()?;
            thread::Builder::new().spawn(move || copy(&mut stdin, &mut master))?;
        }
        let mut master = master.try_clone()?;
        Ok(thread::Builder::new().spawn(move || match stdout {
            Some(mut stdout) => copy(&mut master, &mut stdout),
            None => copy(&mut master, &mut io::sink()),
        })?)
    }
}

/// The trait objects keep `io::copy` from `splice`, which would lock a FIFO while the terminal is idle.
fn copy(from: &mut dyn Read, to: &mut dyn io::Write) {
    // A master gives EIO once its terminal has been closed.
    let _ = io::copy(from, to);
}
