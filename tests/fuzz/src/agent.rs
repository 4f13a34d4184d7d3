//! Arbitrary messages from a guest's agent to the host.

use std::fs::File;
use std::io;

use arbitrary::{Result, Unstructured};
use ringlet_agent::protocol::{ModuleRequest, Process, Request, Spawned, Stream, receive};
use ringlet_agent::relay::{Relay, Sender};

pub fn messages(input: &mut Unstructured) -> Result<()> {
    let frames: Vec<&[u8]> = input.arbitrary()?;
    let mut relay = Relay::new(Sender::new(io::sink()));
    let open = |path| File::options().read(true).write(true).open(path).unwrap().into();
    let reader = relay.read_from(Stream::Stdin, open("/dev/null")).unwrap();
    let writers = [(Stream::Stdout, "/dev/null"), (Stream::Stderr, "/dev/full")]
        .map(|(stream, path)| relay.write_to(stream, open(path)).unwrap());
    for body in frames {
        let frame = &[&(body.len() as u32).to_le_bytes(), body].concat()[..];
        drop((receive::<Request>(body), receive::<Request>(frame)));
        drop((receive::<Spawned>(frame), receive::<Vec<Process>>(frame)));
        drop(receive::<ModuleRequest>(frame));
        if receive(frame).is_ok_and(|message| relay.dispatch(message).is_err()) {
            break;
        }
    }
    drop(relay);
    reader.join().unwrap().unwrap();
    for writer in writers {
        let _ = writer.join().unwrap();
    }
    Ok(())
}
