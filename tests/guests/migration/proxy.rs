//! Reads a migration's stream as the manual describes it, and stands between its two sides.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::{fs, thread};

pub const OFFER: u32 = 1;
pub const ACCEPT: u32 = 3;
pub const MEMORY: u32 = 4;
pub const SYNC: u32 = 6;
pub const STATE: u32 = 7;
pub const READY: u32 = 8;
pub const COMMIT: u32 = 9;
pub const DONE: u32 = 10;

pub const GREETING_LEN: usize = 20;

pub struct Message {
    pub kind: u32,
    /// The index of an image, and an offset.
    place: [u8; 12],
    pub body: Vec<u8>,
}

impl Message {
    pub fn read(mut input: impl Read) -> io::Result<Self> {
        let mut header = [0; 24];
        input.read_exact(&mut header)?;
        let mut body = vec![0; usize::from_le_bytes(header[16..].try_into().unwrap())];
        input.read_exact(&mut body)?;
        let kind = u32::from_le_bytes(header[..4].try_into().unwrap());
        Ok(Self { kind, place: header[4..16].try_into().unwrap(), body })
    }

    pub fn write(&self, mut output: impl Write) -> io::Result<()> {
        output.write_all(
            &[&self.kind.to_le_bytes()[..], &self.place, &self.body.len().to_le_bytes()].concat(),
        )?;
        output.write_all(&self.body)
    }

    pub fn edit(&mut self, change: impl FnOnce(&mut ciborium::Value)) {
        let mut value = ciborium::from_reader(&self.body[..]).unwrap();
        change(&mut value);
        self.body.clear();
        ciborium::into_writer(&value, &mut self.body).unwrap();
    }
}

/// Runs `task` while a sender's connection to the socket `proxy` leads to the socket `link`. Each message
/// of either side passes through `filter`, which cuts the connection by returning false.
pub fn with_proxy<T>(filter: impl Fn(&mut Message) -> bool + Sync, task: impl FnOnce() -> T) -> T {
    let _ = fs::remove_file("proxy");
    let listener = UnixListener::bind("proxy").unwrap();
    let relay = |from: &UnixStream, to: &UnixStream| {
        while let Ok(mut message) = Message::read(from) {
            if !filter(&mut message) {
                from.shutdown(Shutdown::Both).unwrap();
                break;
            }
            if message.write(to).is_err() {
                return;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            let (sender, _) = listener.accept().unwrap();
            let receiver = UnixStream::connect("link").unwrap();
            io::copy(&mut (&sender).take(GREETING_LEN as u64), &mut &receiver).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| relay(&receiver, &sender));
                relay(&sender, &receiver);
            });
        });
        task()
    })
}
