//! Linux's own `vsock_test`, between a guest and its host.
//!
//! The host's copy needs `AF_VSOCK`, so a bridge joins the emulated host's loopback transport to
//! Ringlet's Unix sockets.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use ringlet::{Command, Network, Share, Stdio, Vm, Vsock};
use rustix::event::{PollFd, PollFlags, poll};
use socket2::{Domain, SockAddr, Socket, Type};

use super::frame;
use super::programs::{listen, receive, send};
use crate::network::make_tap;
use crate::support::*;

/// Where `make test` builds `vsock_test`.
const TOOLS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../kernel-tools");
const PORT: u32 = 1234;

/// Cases in which nobody listens. With the host as the client they can't apply, since the bridge
/// must accept a connection before it can ask the guest.
const REFUSALS: [&str; 2] = ["SOCK_STREAM connection reset", "SOCK_STREAM bind only"];
/// This case can't apply. It wants the very next send to fail, but the bridge learns of a peer's
/// `SHUT_RD` only by sending.
const SHUT_RD: &str = "SOCK_STREAM SHUT_RD";

pub fn the_suite_of_linux_passes(guest: &Guest) {
    let kernel = ringlet::kernel::distribution().unwrap();
    let modules = ringlet_kernel::modules(&kernel, &["vsock_loopback"]).unwrap().unwrap();
    // The host has loaded this module's dependencies already, for vhost-vsock.
    piped("/sbin/insmod").arg(modules.last().unwrap()).ok();
    fs::copy(Path::new(TOOLS).join("vsock_test"), "vsock_test").expect("`make test` builds it");
    make_tap("");
    let builder =
        guest.builder().vsock(Vsock::new(3).socket("vsock")).network(Network::tap("tap0"));
    let vm = builder.share(Share::new(".", "/mnt")).start().unwrap();
    let join = Command::new("sh").args(["-ec", crate::network::JOIN_TAP]).status(&vm);
    assert!(join.unwrap().success());

    let applies = |name: &str| name != SHUT_RD && !REFUSALS.contains(&name);
    run(&vm, Client::Guest, |name| REFUSALS.contains(&name));
    for (kind, prefix, path) in [
        (Type::STREAM, "SOCK_STREAM", format!("vsock_{PORT}")),
        (Type::SEQPACKET, "SOCK_SEQPACKET", format!("vsock_{PORT}.framed")),
    ] {
        let chosen = |name: &str| name.starts_with(prefix) && applies(name);
        let listener = OwnedFd::from(UnixListener::bind(path).unwrap()).into();
        bridged(listener, |unix| relay(unix, to_host(kind)), || run(&vm, Client::Guest, chosen));
        let listener = listen(kind, PORT);
        bridged(listener, |vsock| relay(to_guest(kind), vsock), || run(&vm, Client::Host, chosen));
    }
}

enum Client {
    Guest,
    Host,
}

/// Runs the `chosen` cases, and checks that both sides pass each.
fn run(vm: &Vm, client: Client, chosen: impl Fn(&str) -> bool) {
    let list = piped("./vsock_test").arg("--list").feed(b"").stdout;
    let cases = text(&list).lines().skip(1).map(|line| line.split_once('\t').unwrap());
    let (cases, skipped): (Vec<_>, Vec<_>) = cases.partition(|(_, name)| chosen(name));
    let mut inside = Command::new("/mnt/vsock_test");
    let mut outside = piped("./vsock_test");
    let common =
        skipped.iter().map(|(id, _)| format!("--skip={id}")).chain(["--control-port=7000".into()]);
    inside.args(common.clone()).arg("--peer-cid=2").stdout(Stdio::piped()).stderr(Stdio::piped());
    outside.args(common).arg("--peer-cid=1");

    let (inside, outside) = match client {
        Client::Guest => {
            let mut server = outside.arg("--mode=server").spawn().unwrap();
            read_until(server.stdout.as_mut().unwrap(), "listening");
            let client = inside.args(["--mode=client", "--control-host=10.9.0.1"]).output(vm);
            (client.unwrap(), server.wait_with_output().unwrap())
        }
        Client::Host => {
            let mut server = inside.arg("--mode=server").spawn(vm).unwrap();
            read_until(server.stdout.as_mut().unwrap(), "listening");
            let client = outside.args(["--mode=client", "--control-host=10.9.0.2"]).feed(b"");
            (server.wait_with_output().unwrap(), client)
        }
    };
    let report = [&inside, &outside].map(|side| [text(&side.stdout), text(&side.stderr)].concat());
    assert!(inside.status.success() && outside.status.success(), "{}", report.join("\n"));
    assert!(!cases.is_empty());
    for (_, name) in cases {
        assert!(
            report.iter().all(|side| side.contains(&format!("{name}...ok"))),
            "{name}: {report:?}"
        );
    }
}

/// Gives each of `listener`'s clients to `serve`, while `task` runs.
fn bridged(listener: Socket, serve: impl Fn(Socket), task: impl FnOnce() + Send) {
    thread::scope(|scope| {
        let task = scope.spawn(task);
        let pause = Duration::from_millis(100).try_into().unwrap();
        while !task.is_finished() {
            if poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&pause)).unwrap() > 0 {
                serve(listener.accept().unwrap().0);
            }
        }
    });
}

#[allow(unsafe_code)]
fn to_host(kind: Type) -> Socket {
    const BUFFER_SIZE: i32 = 0;
    const BUFFER_MAX_SIZE: i32 = 2;
    let socket = Socket::new(Domain::VSOCK, kind, None).unwrap();
    // One case sends this much before its server reads.
    let size = 2u64 << 20;
    for option in [BUFFER_MAX_SIZE, BUFFER_SIZE] {
        let fd = socket.as_raw_fd();
        let value = (&raw const size).cast();
        // SAFETY: the value is 8 readable bytes.
        assert_eq!(unsafe { libc::setsockopt(fd, libc::AF_VSOCK, option, value, 8) }, 0);
    }
    socket.connect(&SockAddr::vsock(libc::VMADDR_CID_LOCAL, PORT)).unwrap();
    socket
}

fn to_guest(kind: Type) -> Socket {
    let mut stream = UnixStream::connect("vsock").unwrap();
    writeln!(stream, "CONNECT {PORT} {}", if kind == Type::STREAM { "" } else { "FRAMED" })
        .unwrap();
    read_until(&mut stream, "\n");
    OwnedFd::from(stream).into()
}

/// Copies both ways in the background.
fn relay(unix: Socket, vsock: Socket) {
    let has_frames = vsock.r#type().unwrap() == Type::SEQPACKET;
    let inward = move |from: &Socket, mut to: &Socket| {
        let mut buffer = vec![0; 1 << 18];
        while let Some((bytes, ends_record)) = receive(from, &mut buffer) {
            to.write_all(&if has_frames { frame(bytes, ends_record) } else { bytes.into() })?;
        }
        Ok(())
    };
    let outward = move |mut from: &Socket, mut to: &Socket| {
        let mut prefix = [0; 4];
        while has_frames && from.read_exact(&mut prefix).is_ok() {
            let word = u32::from_le_bytes(prefix);
            let mut message = vec![0; word as usize & !(1 << 31)];
            from.read_exact(&mut message)?;
            send(to, &message, word >> 31 == 1)?;
        }
        io::copy(&mut from, &mut to).map(drop)
    };
    pump(vsock.try_clone().unwrap(), unix.try_clone().unwrap(), inward);
    pump(unix, vsock, outward);
}

fn pump(
    from: Socket,
    to: Socket,
    copy: impl Fn(&Socket, &Socket) -> io::Result<()> + Send + 'static,
) {
    thread::spawn(move || {
        if copy(&from, &to).is_ok() {
            // An empty send tells a close from a half-close.
            let _ =
                to.shutdown(if from.send(b"").is_ok() { Shutdown::Write } else { Shutdown::Both });
        }
    });
}
