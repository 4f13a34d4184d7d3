//! Carries whole frames to and from passt, and checks those of the guest.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use ringlet_devices::net::EgressFilter;
use ringlet_devices::net::firewall::{Firewall, Verdict};
use ringlet_devices::roles;
use ringlet_sandbox as sandbox;

/// On the socket, each frame follows its length.
const PREFIX: usize = size_of::<u32>();
const BUFFER_LEN: usize = 128 << 10;

/// Reads a frame, and keeps its length prefix.
pub fn read_frame(mut socket: impl Read, frame: &mut Vec<u8>) -> io::Result<()> {
    let mut prefix = [0; PREFIX];
    socket.read_exact(&mut prefix)?;
    let len = u16::try_from(u32::from_be_bytes(prefix)).map_err(io::Error::other)?;
    frame.resize(prefix.len() + usize::from(len), 0);
    frame[..prefix.len()].copy_from_slice(&prefix);
    socket.read_exact(&mut frame[prefix.len()..])
}

pub fn with_prefix(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes(), frame].concat()
}

struct Shared {
    passt: UnixStream,
    guest: UnixStream,
    /// Both threads write to the guest.
    guest_writer: Mutex<()>,
    filter: EgressFilter,
    firewall: Option<Mutex<Firewall>>,
}

impl Shared {
    fn send_to_guest(&self, frame: &[u8]) -> io::Result<()> {
        let _writer = self.guest_writer.lock();
        (&self.guest).write_all(frame)
    }

    fn relay_from_guest(&self) -> io::Result<()> {
        let mut input = BufReader::with_capacity(BUFFER_LEN, &self.guest);
        let mut frame = Vec::new();
        loop {
            read_frame(&mut input, &mut frame)?;
            let verdict = match &self.firewall {
                _ if !self.filter.allows(&frame[PREFIX..]) => Verdict::Refuse(None),
                Some(firewall) => firewall.lock().check(&frame[PREFIX..]),
                None => Verdict::Pass,
            };
            match verdict {
                Verdict::Pass => (&self.passt).write_all(&frame)?,
                Verdict::Refuse(Some(reply)) => self.send_to_guest(&with_prefix(&reply))?,
                Verdict::Refuse(None) => {}
            }
        }
    }

    fn relay_to_guest(&self) -> io::Result<()> {
        let mut input = BufReader::with_capacity(BUFFER_LEN, &self.passt);
        let mut frame = Vec::new();
        loop {
            read_frame(&mut input, &mut frame)?;
            if let Some(firewall) = &self.firewall {
                firewall.lock().observe(&frame[PREFIX..]);
            }
            self.send_to_guest(&frame)?;
        }
    }

    fn close(&self) {
        for socket in [&self.passt, &self.guest] {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

/// Two threads, which end when this is dropped or either socket closes.
pub struct Relay {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Relay {
    /// Also returns the guest's end, whose writer may split a frame anywhere.
    pub fn start(
        passt: UnixStream,
        filter: EgressFilter,
        firewall: Option<Firewall>,
    ) -> io::Result<(Self, UnixStream)> {
        let (guest, theirs) = UnixStream::pair()?;
        passt.set_nonblocking(false)?;
        let firewall = firewall.map(Mutex::new);
        let shared = Shared { passt, guest, guest_writer: Mutex::default(), filter, firewall };
        let mut relay = Self { shared: shared.into(), threads: Vec::new() };
        for direction in [Shared::relay_from_guest, Shared::relay_to_guest] {
            let shared = relay.shared.clone();
            relay.threads.push(sandbox::spawn("ringlet-net", roles::NETWORK, move || {
                let _ = direction(&shared);
                shared.close();
            })?);
        }
        Ok((relay, theirs))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.close();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_relay_drops_frames_for_link_local_addresses() {
        let (ours, stand_in_for_passt) = UnixStream::pair().unwrap();
        let (_relay, mut port) = Relay::start(ours, EgressFilter::default(), None).unwrap();
        let [private, public] = [[169, 254, 169, 254], [192, 0, 2, 1]]
            .map(|address| with_prefix(&[&[0; 12][..], &[8, 0], &[0; 16], &address].concat()));
        port.write_all(&[private, public.clone()].concat()).unwrap();
        let mut first = Vec::new();
        read_frame(&stand_in_for_passt, &mut first).unwrap();
        assert_eq!(first, public);
    }
}
