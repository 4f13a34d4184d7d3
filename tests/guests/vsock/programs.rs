//! What this test program does inside a guest, where it may open `AF_VSOCK`.

use std::io::{self, IoSlice, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::{fs, ptr, thread};

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use rustix::net::{RecvFlags, ReturnFlags, recvmsg};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::support::noise;

pub const FLAG: &str = "--in-guest";
/// How many connections each side opens in `crowd`.
pub const CROWD: usize = 2500;
pub const PARAMETER: &str = "/sys/module/vmw_vsock_virtio_transport/parameters/rx_buf_size";
/// More than all buffers in the guest's receive queue hold.
pub const SOURCE_LEN: usize = 3 << 20;
/// The bytes of a buffer that the packet header and Linux's bookkeeping take.
const OVERHEAD: usize = 364;

pub fn main(name: &str) {
    raise_fd_limit();
    match name {
        "echo" => echo(),
        "crowd" => crowd(),
        "buffers" => buffers(),
        _ => panic!("there is no program {name}"),
    }
}

pub fn raise_fd_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

fn connect(kind: Type, port: u32) -> Socket {
    let socket = Socket::new(Domain::VSOCK, kind, None).unwrap();
    socket.connect(&SockAddr::vsock(libc::VMADDR_CID_HOST, port)).unwrap();
    socket
}

pub fn listen(kind: Type, port: u32) -> Socket {
    let socket = Socket::new(Domain::VSOCK, kind, None).unwrap();
    socket.bind(&SockAddr::vsock(libc::VMADDR_CID_ANY, port)).unwrap();
    socket.listen(4096).unwrap();
    socket
}

/// Reads bytes or a message, and tells whether it ends a record.
pub fn receive<'a>(socket: &Socket, buffer: &'a mut [u8]) -> Option<(&'a [u8], bool)> {
    let parts = &mut [io::IoSliceMut::new(buffer)];
    let message = recvmsg(socket, parts, &mut Default::default(), RecvFlags::empty()).ok()?;
    (message.bytes > 0)
        .then(|| (&buffer[..message.bytes], message.flags.contains(ReturnFlags::EOR)))
}

pub fn send(socket: &Socket, bytes: &[u8], ends_record: bool) -> io::Result<()> {
    let flags = if ends_record { libc::MSG_EOR } else { 0 };
    assert_eq!(socket.send_vectored_with_flags(&[IoSlice::new(bytes)], flags)?, bytes.len());
    Ok(())
}

/// Echoes on sockets of both types and directions, until a line comes on standard input.
fn echo() {
    let serve = |socket: Socket| {
        let mut buffer = vec![0; 1 << 19];
        while let Some((bytes, ends_record)) = receive(&socket, &mut buffer) {
            send(&socket, bytes, ends_record).unwrap();
        }
    };
    for (kind, port) in [(Type::SEQPACKET, 7000), (Type::SEQPACKET, 7001), (Type::STREAM, 7002)] {
        let socket = connect(kind, port);
        thread::spawn(move || serve(socket));
    }
    for listener in [listen(Type::STREAM, 52), listen(Type::SEQPACKET, 53)] {
        thread::spawn(move || {
            while let Ok((socket, _)) = listener.accept() {
                serve(socket);
            }
        });
    }
    println!("ready");
    io::stdin().read_line(&mut String::new()).unwrap();
}

/// Opens and accepts connections, and only then echoes a word on each.
fn crowd() {
    let listener = listen(Type::STREAM, 52);
    let mut sockets: Vec<_> = (0..CROWD).map(|_| connect(Type::STREAM, 7000)).collect();
    sockets.extend((0..CROWD).map(|_| listener.accept().unwrap().0));
    for mut socket in sockets {
        let mut word = [0; 4];
        socket.read_exact(&mut word).and_then(|()| socket.write_all(&word)).unwrap();
    }
}

/// Asks the host for `len` bytes, and returns the socket once the first has arrived.
fn fetch(len: usize) -> Socket {
    let mut socket = connect(Type::STREAM, 7000);
    socket.write_all(&(len as u32).to_le_bytes()).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    rustix::net::recv(&socket, &mut [0], RecvFlags::PEEK).unwrap();
    socket
}

fn check(mut socket: Socket, expected: &[u8]) {
    let mut buffer = [0; 1 << 14];
    for expected in expected.chunks(buffer.len()) {
        socket.read_exact(&mut buffer[..expected.len()]).unwrap();
        assert!(buffer[..expected.len()] == *expected);
    }
}

/// The size of the buffer that the first waiting packet filled. Linux copies whole packets, so a
/// peek fails if less than one fits before an inaccessible page.
#[allow(unsafe_code)]
fn first_buffer_size(socket: &Socket) -> usize {
    const ROOM: usize = 1 << 17;
    // SAFETY: the mapping is new, only system calls use it, and none outlasts it.
    unsafe {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let start = mmap_anonymous(ptr::null_mut(), 2 * ROOM, access, MapFlags::PRIVATE).unwrap();
        mprotect(start.add(ROOM), ROOM, MprotectFlags::empty()).unwrap();
        let peek =
            |len| libc::recv(socket.as_raw_fd(), start.add(ROOM - len), ROOM, libc::MSG_PEEK);
        let len = (12..=16).map(|order| peek(1 << order)).find(|&len| len > 0).unwrap();
        rustix::mm::munmap(start, 2 * ROOM).unwrap();
        len as usize + OVERHEAD
    }
}

fn free_memory() -> usize {
    let info = fs::read_to_string("/proc/meminfo").unwrap();
    let line = info.lines().find_map(|line| line.strip_prefix("MemFree:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// Leaves half of the free memory free, in single pages between pages that can't be moved.
fn fragment_memory() -> impl Sized {
    let mut pipes = [(); 2].map(|()| io::pipe().unwrap());
    for (_, writer) in &pipes {
        rustix::pipe::fcntl_setpipe_size(writer, 64 << 20).unwrap();
    }
    while free_memory() > 4 << 20 {
        for page in 0..128 {
            pipes[page % 2].1.write_all(&[0; 4096]).unwrap();
        }
    }
    let [kept, _] = pipes;
    kept
}

/// Checks the receive buffers of a guest that booted with small ones.
fn buffers() {
    const WINDOW: usize = 256 << 10;
    let data = noise(SOURCE_LEN);
    let settled_size = || {
        check(fetch(SOURCE_LEN), &data);
        first_buffer_size(&fetch(WINDOW))
    };
    assert_eq!(settled_size(), 4096);
    for size in ["0", "2048", "5000", "131072", "large"] {
        assert_eq!(fs::write(PARAMETER, size).unwrap_err().kind(), io::ErrorKind::InvalidInput);
    }
    for size in [16 << 10, 64 << 10] {
        fs::write(PARAMETER, size.to_string()).unwrap();
        assert_eq!(settled_size(), size);
    }

    let before = free_memory();
    let unread: Vec<_> = (0..300).map(|_| fetch(1000)).collect();
    let each = before.saturating_sub(free_memory()) / unread.len();
    assert!(each < 16 << 10, "a small packet and its socket take {each} bytes");
    for socket in unread {
        check(socket, &data[..1000]);
    }

    // Unread data uses up the remaining high-order pages.
    let pressure = fragment_memory();
    let mut unread = vec![fetch(WINDOW)];
    while first_buffer_size(unread.last().unwrap()) == 64 << 10 {
        unread.push(fetch(WINDOW));
    }
    check(fetch(SOURCE_LEN), &data);
    for socket in unread {
        check(socket, &data[..WINDOW]);
    }
    drop(pressure);
    assert_eq!(settled_size(), 64 << 10);
}
