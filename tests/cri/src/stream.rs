//! A connection to containerd's streaming server, which `kubectl` reaches through the kubelet. It is
//! a WebSocket, and the first byte of each message is the number of a channel.

use std::net::TcpStream;

use tungstenite::{ClientRequestBuilder, Message, WebSocket};

use crate::TIMEOUT;
use crate::messages::StreamResponse;

/// A process's standard input, or both directions of a forwarded port.
const DATA: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
/// How a process ended, in JSON.
const STATUS: u8 = 3;
const RESIZE: u8 = 4;

/// The streams of a process, or a forwarded port. They close on drop.
pub struct Stream {
    socket: WebSocket<TcpStream>,
    /// What each channel has brought, and nobody has taken yet.
    received: [Vec<u8>; 4],
    output: u8,
}

impl Stream {
    pub(crate) fn to_process(response: &StreamResponse) -> Self {
        let uri: http::Uri = response.url.replacen("http", "ws", 1).parse().unwrap();
        let socket = TcpStream::connect(uri.authority().unwrap().as_str()).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        let request = ClientRequestBuilder::new(uri).with_sub_protocol("v4.channel.k8s.io");
        let (socket, _) = tungstenite::client(request, socket).unwrap();
        Self { socket, received: Default::default(), output: STDOUT }
    }

    pub(crate) fn to_port(response: &StreamResponse) -> Self {
        let mut stream = Self { output: DATA, ..Self::to_process(response) };
        // The channel for data and the one for errors each begin with the port's number.
        for _ in 0..2 {
            stream.socket.read().unwrap();
        }
        stream
    }

    /// Writes to standard input, or to the port.
    pub fn send(&mut self, text: &str) {
        self.send_on(DATA, text);
    }

    /// Sets the terminal's size.
    pub fn resize(&mut self, rows: u16, columns: u16) {
        self.send_on(RESIZE, &format!(r#"{{"Height": {rows}, "Width": {columns}}}"#));
    }

    /// Reads standard output, or the port, up to and including `marker`.
    #[track_caller]
    pub fn expect(&mut self, marker: &str) -> String {
        self.expect_on(self.output, marker)
    }

    /// Reads standard error up to and including `marker`.
    #[track_caller]
    pub fn expect_error(&mut self, marker: &str) -> String {
        self.expect_on(STDERR, marker)
    }

    /// Expects the process of an `exec` to end with this code, which is not 0.
    #[track_caller]
    pub fn expect_exit(&mut self, code: i32) {
        self.expect_on(STATUS, &format!(r#""reason":"ExitCode","message":"{code}""#));
    }

    fn send_on(&mut self, channel: u8, text: &str) {
        self.socket.send(Message::binary([&[channel], text.as_bytes()].concat())).unwrap();
    }

    #[track_caller]
    fn expect_on(&mut self, channel: u8, marker: &str) -> String {
        loop {
            let received = &mut self.received[usize::from(channel)];
            let mut windows = received.windows(marker.len());
            if let Some(start) = windows.position(|window| window == marker.as_bytes()) {
                return String::from_utf8(received.drain(..start + marker.len()).collect())
                    .unwrap();
            }
            match self.socket.read() {
                Ok(Message::Binary(data)) => self.received[usize::from(data[0])].extend(&data[1..]),
                Ok(_) => {}
                Err(error) => {
                    let all = self.received.each_ref().map(|bytes| String::from_utf8_lossy(bytes));
                    panic!("{marker:?} never came ({error}), and the channels have {all:?}");
                }
            }
        }
    }
}
