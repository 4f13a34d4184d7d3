//! A tap between a host and its guest, and bursts of the smallest UDP frames through it.

use std::net::UdpSocket;

use crate::files::shell;
use crate::machine::TAP;

/// The host's end of the tap.
pub const HOST_ADDRESS: &str = "10.9.0.1";
/// The guest's init script must give itself this address.
pub const GUEST_ADDRESS: &str = "10.9.0.2";
/// How many frames [`Endpoint::send_packets`] sends.
pub const PACKETS: usize = 100 * BURST;

/// The measured packets go to this port, where nobody reads them.
const SINK: u16 = 7000;
/// Commands and acknowledgements go to this port.
const CONTROL: u16 = 7001;
/// With its headers and checksum, this makes a frame of 64 bytes.
const PAYLOAD: [u8; 18] = [0; 18];
/// Half a ring, so that no packet is dropped.
const BURST: usize = 128;

/// Moves this thread to a new network namespace, and creates the tap there.
pub fn create_tap() {
    // SAFETY: only the network namespace is unshared, and not the table of file descriptors.
    #[allow(unsafe_code)]
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }.unwrap();
    shell(&format!(
        "ip tuntap add {TAP} mode tap; ip address add {HOST_ADDRESS}/24 dev {TAP}; ip link set {TAP} up"
    ));
}

/// The host's or the guest's UDP sockets.
pub struct Endpoint {
    /// The socket for commands.
    pub control: UdpSocket,
    /// This socket also sends the measured packets.
    sink: UdpSocket,
}

impl Endpoint {
    /// Takes this side's address, and the other side's.
    pub fn new(own: &str, other: &str) -> Self {
        let [control, sink] = [CONTROL, SINK].map(|port| {
            let socket = UdpSocket::bind((own, port)).unwrap();
            socket.connect((other, port)).unwrap();
            socket
        });
        Self { control, sink }
    }

    /// Sends a word of up to 16 bytes.
    pub fn send_command(&self, word: &str) {
        self.control.send(word.as_bytes()).unwrap();
    }

    /// Acknowledges each burst until another command arrives, and returns that command.
    pub fn receive_command(&self) -> String {
        let mut word = [0; 16];
        loop {
            match self.control.recv(&mut word).map(|len| &word[..len]).unwrap() {
                b"got it?" => self.send_command("yes"),
                other => return String::from_utf8_lossy(other).into(),
            }
        }
    }

    /// The other side must be in [`receive_command`](Self::receive_command).
    pub fn send_packets(&self) {
        for _ in 0..PACKETS / BURST {
            for _ in 1..BURST {
                self.sink.send(&PAYLOAD).unwrap();
            }
            self.send_command("got it?");
            assert_eq!(self.receive_command(), "yes");
        }
    }
}
