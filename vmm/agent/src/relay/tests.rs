use std::io::Read;
use std::os::unix::net::UnixStream;

use super::*;

/// Joins two relays, each with a thread that reads its end of the connection.
fn connect(set_up: impl FnOnce(&mut Relay, &mut Relay)) {
    let ends = <[_; 2]>::from(UnixStream::pair().unwrap());
    let [mut left, mut right] =
        ends.each_ref().map(|end| Relay::new(Sender::new(end.try_clone().unwrap())));
    set_up(&mut left, &mut right);
    for (end, mut relay) in ends.into_iter().zip([left, right]) {
        thread::spawn(move || {
            while let Ok(message) = protocol::receive(&end) {
                assert!(relay.dispatch(message).unwrap().is_none());
            }
        });
    }
}

fn add_stream(
    from: &mut Relay,
    to: &mut Relay,
    stream: Stream,
) -> (io::PipeWriter, io::PipeReader) {
    let ((source, input), (output, sink)) = (io::pipe().unwrap(), io::pipe().unwrap());
    from.read_from(stream, source.into()).unwrap();
    to.write_to(stream, sink.into()).unwrap();
    (input, output)
}

#[test]
fn a_stalled_stream_delays_no_other_and_loses_nothing() {
    let mut streams = Vec::new();
    connect(|left, right| {
        streams =
            [Stream::Stdout, Stream::Stderr].map(|stream| add_stream(left, right, stream)).into();
    });
    let bytes: Vec<u8> = (0..4 * WINDOW).map(|index| (index % 251) as u8).collect();
    thread::scope(|scope| {
        let mut outputs = Vec::new();
        for (mut input, output) in streams {
            let bytes = &bytes;
            scope.spawn(move || input.write_all(bytes).unwrap());
            outputs.push(output);
        }
        for mut output in outputs.into_iter().rev() {
            let mut received = Vec::new();
            output.read_to_end(&mut received).unwrap();
            assert!(received == bytes);
        }
    });
}

#[test]
fn a_drain_ends_a_stream_that_is_still_open_after_its_last_byte() {
    let mut parts = None;
    connect(|left, right| parts = Some((add_stream(left, right, Stream::Stdout), left.drain())));
    let ((mut input, output), drain) = parts.unwrap();
    input.write_all(b"last words").unwrap();
    drain.begin();
    assert_eq!(io::read_to_string(output).unwrap(), "last words");
}

#[test]
fn a_reader_that_leaves_breaks_the_writers_pipe() {
    let mut parts = None;
    connect(|left, right| parts = Some(add_stream(left, right, Stream::Stdout)));
    let (mut input, _) = parts.unwrap();
    let error = io::copy(&mut io::repeat(0), &mut input).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
}

#[test]
fn a_peer_cannot_overrun_a_window_or_a_frame() {
    let mut relay = Relay::new(Sender::new(io::sink()));
    let (_unread, sink) = io::pipe().unwrap();
    relay.write_to(Stream::Stdout, sink.into()).unwrap();
    assert!(relay.dispatch(Message::Data(Stream::Stdout, vec![])).is_err());
    assert!(relay.dispatch(Message::Data(Stream::Stderr, vec![0])).is_err());
    assert!(relay.dispatch(Message::Delivered(Stream::Stdin, 1)).is_err());
    assert!(relay.dispatch(Message::Data(Stream::Stdout, vec![0; WINDOW])).is_ok());
    assert!(relay.dispatch(Message::Data(Stream::Stdout, vec![0])).is_err());

    let error = protocol::receive::<Message>(io::repeat(0xff)).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::InvalidData);
}
