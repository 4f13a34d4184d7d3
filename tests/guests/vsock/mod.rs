//! vsock with real guests, in which this test program is the guest's end.

mod linux_suite;
pub mod programs;

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::{env, fs, thread};

use linux_suite::the_suite_of_linux_passes;
use programs::{CROWD, raise_fd_limit};
use ringlet::{Command, Share, Stdio, Vm, VmBuilder, Vsock};
use ringlet_test_driver::daemon::Daemon;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    forwards_and_messages_work_in_the_vmm {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, seconds: 10,
    }
    forwards_and_messages_work_in_the_daemon {
        kernels: [Ringlet], rings: [Packed, Split], host: Any,
        quick: [(Ringlet, Split)], seconds: 10,
    }
    library_streams_go_both_ways {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, seconds: 8,
    }
    five_thousand_connections_are_open_at_once {
        kernels: [Ringlet], rings: [Packed], host: Any, quick: [], rest: Exotic, seconds: 30,
    }
    the_patched_guest_sizes_its_buffers {
        kernels: [Ringlet], rings: [Packed, Split], host: Any, seconds: 20,
    }
    the_suite_of_linux_passes {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Private,
        quick: [], rest: Exotic, seconds: 40,
    }
}

const SH: Script = Script::new(include_str!("echo.sh"));

fn start_with_programs(builder: VmBuilder) -> Vm {
    builder.share(Share::new(this_program().0, "/mnt").read_only(true)).start().unwrap()
}

fn program(name: &str) -> Command {
    let mut command = Command::new(this_program().1);
    command.args([programs::FLAG, name]).stdout(Stdio::piped());
    command
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

fn unix_seqpacket() -> Socket {
    Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap()
}

pub fn frame(message: &[u8], ends_record: bool) -> Vec<u8> {
    [&(message.len() as u32 | u32::from(ends_record) << 31).to_le_bytes(), message].concat()
}

/// Talks to the guest's `echo` through every kind of socket that the `flags` have set up.
fn check_forwards_and_messages(guest: &Guest, flags: &str) {
    let plain_listener = unix_seqpacket();
    plain_listener.bind(&SockAddr::unix("vsock_7000").unwrap()).unwrap();
    plain_listener.listen(1).unwrap();
    let [framed_listener, stream_listener] =
        ["vsock_7001.framed", "outward"].map(|path| UnixListener::bind(path).unwrap());
    let (directory, program) = this_program();
    let script = format!(
        "mount_host; mount -t virtiofs programs /host/mnt; hosts {} {} echo",
        program.display(),
        programs::FLAG
    );
    let mut command = vm(guest, &format!("{flags} --fs tag=host,path=/,readonly=on"), "", &script);
    command.arg("--fs").arg(format!("tag=programs,readonly=on,path={}", directory.display()));
    let mut vm = Session::start(command);
    vm.expect("ready\n");

    let data = noise(700_000);
    for stream in [UnixStream::connect("inward").unwrap(), stream_listener.accept().unwrap().0] {
        assert!(exchange(&stream, &data) == data);
    }

    let client = unix_seqpacket();
    let mut buffer = vec![0; 1 << 20];
    client.connect(&SockAddr::unix("messages").unwrap()).unwrap();
    let sizes = [1, 3732, 3733, 65_536, 65_537, 200_000];
    for mut socket in [client, plain_listener.accept().unwrap().0] {
        for message in sizes.map(noise) {
            socket.send(&message).unwrap();
            let len = socket.read(&mut buffer).unwrap();
            assert!(buffer[..len] == message);
        }
    }

    let mut client = UnixStream::connect("vsock").unwrap();
    client.write_all(b"CONNECT 53 FRAMED\n").unwrap();
    assert!(read_until(&mut client, "\n").starts_with("OK "));
    // The device must pace so many small messages, or Linux resets the connection.
    let sizes = [1; 700].into_iter().chain(sizes).chain([256 << 10]).enumerate();
    let frames: Vec<_> =
        sizes.flat_map(|(index, len)| frame(&noise(len), index % 3 == 0)).collect();
    for stream in [client, framed_listener.accept().unwrap().0] {
        assert!(exchange(&stream, &frames) == frames);
    }
    vm.say("\n");
    vm.finish();
}

fn forwards_and_messages_work_in_the_vmm(guest: &Guest) {
    let flags = "--vsock cid=3,socket=vsock --vsock-forward to_guest=52,socket=inward
        to_guest=53,socket=messages,seqpacket=on to_host=7002,socket=outward";
    check_forwards_and_messages(guest, flags);
    host("test ! -e inward; test ! -e messages");
}

fn forwards_and_messages_work_in_the_daemon(guest: &Guest) {
    let flags = "--socket-path daemon --uds-path vsock --to-guest 52=inward
        --seqpacket-to-guest 53=messages --to-host 7002=outward";
    let mut daemon = std::process::Command::new(env!("CARGO_BIN_EXE_ringlet-vhost-vsock"));
    daemon.args(flags.split_whitespace());
    let _daemon = Daemon::start(daemon, "messages");
    check_forwards_and_messages(guest, "--vsock vhost_user=on,socket=daemon");
}

fn library_streams_go_both_ways(guest: &Guest) {
    let prepared = guest.builder().prepare().unwrap();
    let mut listener = prepared.vsock().unwrap().listen(7000).unwrap();
    let vm = prepared.start().unwrap();
    let data = noise(1_500_000);
    let script = SH.call("echo_both_ways");
    let mut servers =
        Command::new("sh").args(["-c", &script]).stdout(Stdio::piped()).spawn(&vm).unwrap();
    read_until(servers.stdout.as_mut().unwrap(), "listening");

    let connector = vm.vsock().unwrap();
    block_on(async {
        assert_eq!(connector.connect(53).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        for stream in [listener.accept().await, connector.connect(52).await] {
            let (mut reader, mut writer) = tokio::io::split(stream.unwrap());
            let mut echo = Vec::new();
            let send = async { writer.write_all(&data).await.and(writer.shutdown().await) };
            tokio::try_join!(send, reader.read_to_end(&mut echo)).unwrap();
            assert!(echo == data);
        }
        let mut stream = connector.connect(52).await.unwrap();
        drop(vm);
        assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
        assert_eq!(listener.accept().await.unwrap_err().kind(), ErrorKind::NotConnected);
    });
}

fn five_thousand_connections_are_open_at_once(guest: &Guest) {
    raise_fd_limit();
    let sockets = || {
        let links =
            fs::read_dir("/proc/self/fd").unwrap().flat_map(|entry| entry?.path().read_link());
        links.filter(|link| link.to_string_lossy().starts_with("socket:")).count()
    };
    let listener = UnixListener::bind("vsock_7000").unwrap();
    let vm = start_with_programs(guest.builder().vsock(Vsock::new(3).socket("vsock")));
    let before = sockets();
    let mut crowd = program("crowd").spawn(&vm).unwrap();

    let mut streams: Vec<_> = listener.incoming().take(CROWD).map(Result::unwrap).collect();
    let connect = |_| {
        let mut stream = UnixStream::connect("vsock").unwrap();
        stream.write_all(b"CONNECT 52\n").map(|()| stream).unwrap()
    };
    for _ in 0..CROWD / 100 {
        let mut batch: Vec<_> = (0..100).map(connect).collect();
        for stream in &mut batch {
            stream.read_exact(&mut [0; "OK 1073741825\n".len()]).unwrap();
        }
        streams.extend(batch);
    }
    for (index, mut stream) in streams.iter().enumerate() {
        write!(stream, "{index:4}").unwrap();
    }
    for (index, stream) in streams.into_iter().enumerate() {
        assert_eq!(std::io::read_to_string(stream).unwrap(), format!("{index:4}"));
    }
    assert!(crowd.wait().unwrap().success());
    drop(crowd);
    ringlet_test_driver::daemon::eventually("all are closed", || sockets() <= before);
}

fn the_patched_guest_sizes_its_buffers(guest: &Guest) {
    let parameter = "vmw_vsock_virtio_transport.rx_buf_size=4096";
    let vm = start_with_programs(guest.builder().memory(96 << 20).command_line(parameter));
    let mut listener = vm.vsock().unwrap().listen(7000).unwrap();
    // Each connection asks for a number of bytes, and gets them in one piece.
    thread::spawn(move || {
        let data = noise(programs::SOURCE_LEN);
        block_on(async {
            while let Ok(mut stream) = listener.accept().await {
                let len = stream.read_u32_le().await.unwrap() as usize;
                stream.write_all(&data[..len]).await.unwrap();
            }
        });
    });
    let output = program("buffers").output(&vm).unwrap();
    assert!(output.status.success(), "{}{}", text(&output.stderr), vm.kernel_log());
    let log = Command::new("dmesg").output(&vm).unwrap().stdout;
    let since_boot = text(&log).split_once("Run /init").unwrap().1;
    assert!(!since_boot.contains("Call Trace"), "{since_boot}");

    let vm = guest.builder().start().unwrap();
    let default = Command::new("cat").arg(programs::PARAMETER).output(&vm).unwrap();
    assert_eq!(text(&default.stdout), "65536\n");
}
