//! The `CONNECT <port>` line with which a client of the device's Unix socket chooses a guest port.

use std::os::fd::OwnedFd;
use std::task::Poll;

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::packet::SocketType;

/// Enough for `CONNECT 4294967295 FRAMED\r\n`, with some to spare.
const MAX_LEN: usize = 48;

pub(super) struct Handshake {
    pub(super) socket: OwnedFd,
    line: Vec<u8>,
}

impl Handshake {
    pub(super) fn new(socket: OwnedFd) -> Self {
        Self { socket, line: Vec::new() }
    }

    /// Reads more of the line. The result is `None` if the client disconnects or sends an invalid
    /// line.
    pub(super) fn read(&mut self) -> Poll<Option<(u32, SocketType)>> {
        while self.line.len() < MAX_LEN {
            // Peek first, because the bytes after the line are the client's data and must stay in
            // the socket.
            let mut peeked = [0; MAX_LEN];
            let len = match recv(&self.socket, &mut peeked, RecvFlags::PEEK) {
                Err(Errno::AGAIN) => return Poll::Pending,
                Ok((0, _)) | Err(_) => break,
                Ok((len, _)) => len,
            };
            let newline = peeked[..len].iter().position(|&byte| byte == b'\n');
            let piece = &mut peeked[..newline.map_or(len, |at| at + 1)];
            if recv(&self.socket, &mut *piece, RecvFlags::empty()).is_err() {
                break;
            }
            self.line.extend_from_slice(piece);
            if newline.is_some() {
                return Poll::Ready(parse(&self.line));
            }
        }
        Poll::Ready(None)
    }
}

fn parse(line: &[u8]) -> Option<(u32, SocketType)> {
    let line = str::from_utf8(line).ok()?.to_ascii_uppercase();
    match line.split_ascii_whitespace().collect::<Vec<_>>()[..] {
        ["CONNECT", port] => Some((port.parse().ok()?, SocketType::Stream)),
        ["CONNECT", port, "FRAMED"] => Some((port.parse().ok()?, SocketType::Seqpacket)),
        _ => None,
    }
}
