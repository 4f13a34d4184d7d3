//! Relays between sockets. The methods of `UnixStream` that are used here work on any socket.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};

/// The longest datagram that a stream can carry.
pub const MAX_DATAGRAM: usize = u16::MAX as usize;

/// Writes a datagram to a stream, after its length.
pub fn send_datagram(mut stream: &UnixStream, datagram: &[u8]) -> io::Result<()> {
    let len = u16::try_from(datagram.len()).map_err(|_| ErrorKind::InvalidInput)?;
    stream.write_all(&[&len.to_be_bytes(), datagram].concat())
}

/// Reads what [`send_datagram`] wrote.
pub fn receive_datagram(mut stream: &UnixStream) -> io::Result<Vec<u8>> {
    let mut len = [0; 2];
    stream.read_exact(&mut len)?;
    let mut datagram = vec![0; u16::from_be_bytes(len).into()];
    stream.read_exact(&mut datagram)?;
    Ok(datagram)
}

/// Copies both ways between two streams, until both directions have ended.
pub fn join_streams(one: &UnixStream, other: &UnixStream) -> io::Result<()> {
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || copy(one, other))?;
        copy(other, one);
        Ok(())
    })
}

/// Ends only this direction, since a client may close its side and then wait for the reply.
fn copy(mut from: &UnixStream, mut to: &UnixStream) {
    let _ = io::copy(&mut from, &mut to);
    let _ = to.shutdown(Shutdown::Write);
    let _ = from.shutdown(Shutdown::Read);
}

/// Copies both ways between a `stream` and a connected datagram `socket`, until the stream ends or
/// the socket fails, as it does at its read timeout.
pub fn join_datagrams(stream: &UnixStream, mut socket: &UnixStream) -> io::Result<()> {
    let timeout = socket.read_timeout()?.and_then(|timeout| timeout.try_into().ok());
    let mut buffer = vec![0; MAX_DATAGRAM];
    loop {
        let mut fds = [PollFd::new(stream, PollFlags::IN), PollFd::new(socket, PollFlags::IN)];
        if rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))? == 0 {
            return Ok(());
        }
        let [is_stream_ready, is_socket_ready] = fds.map(|fd| !fd.revents().is_empty());
        if is_socket_ready {
            let len = socket.read(&mut buffer)?;
            send_datagram(stream, &buffer[..len])?;
        }
        if is_stream_ready {
            rustix::io::write(socket, &receive_datagram(stream)?)?;
        }
    }
}
