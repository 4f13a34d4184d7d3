//! A migration's stream, with arbitrary messages after its offer.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::LazyLock;
use std::thread;

use arbitrary::{Arbitrary, Result, Unstructured};
use ciborium::Value;
use ringlet::{Console, MigrationListener, VmBuilder};
use ringlet_state::{decode, encode};
use zerocopy::IntoBytes;

const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/migration-1.tar.xz");
const GREETING: &[u8] = b"ringlet migrates\x01\0\0\0";
const OFFER: u32 = 1;

/// The offer of a guest with two temporary images. Without its processor, it needs no KVM.
static OFFER_BODY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let stream = Command::new("tar").args(["-xOf", ARCHIVE, "stream"]).output().unwrap().stdout;
    let mut offer = decode::<Value>(&stream[GREETING.len() + 24..]).unwrap().into_map().unwrap();
    offer.retain(|(key, _)| key.as_text() != Some("processor"));
    encode(&Value::Map(offer))
});

/// Rotating a 16-bit number makes most values small, and some huge.
#[derive(Arbitrary, Clone, Copy)]
struct Number(u16, u8);

impl Number {
    fn get(self) -> u64 {
        u64::from(self.0).rotate_left(self.1.into())
    }
}

#[derive(Arbitrary)]
struct Message<'a> {
    kind: u8,
    image: u8,
    offset: Number,
    false_len: Option<Number>,
    body: &'a [u8],
}

fn header(kind: u32, image: u32, offset: u64, len: u64) -> Vec<u8> {
    [[kind, image].as_bytes(), [offset, len].as_bytes()].concat()
}

pub fn stream(input: &mut Unstructured) -> Result<()> {
    let mut offer = OFFER_BODY.clone();
    let changes: Option<Vec<(u16, u8)>> = input.arbitrary()?;
    for &(at, byte) in changes.iter().flatten() {
        offer[usize::from(at) % OFFER_BODY.len()] = byte;
    }
    let mut bytes = [GREETING, &header(OFFER, 0, 0, offer.len() as u64), &offer].concat();
    for message in input.arbitrary_iter::<Message>()? {
        let Message { kind, image, offset, false_len, body } = message?;
        let len = false_len.map_or(body.len() as u64, Number::get);
        bytes.extend(header(u32::from(kind % 12), u32::from(image % 3), offset.get(), len));
        bytes.extend(body);
    }

    let directory = crate::scratch();
    let path = directory.path().join("link");
    let listener = MigrationListener::bind(&format!("unix:{}", path.display()), None).unwrap();
    let sender = UnixStream::connect(path).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| (&sender).write_all(&bytes).and_then(|()| sender.shutdown(Shutdown::Write)));
        scope.spawn(|| io::copy(&mut &sender, &mut io::sink()));
        let Ok(builder) = VmBuilder::from_migration(&listener) else { return };
        // A changed config may name any of the host's files, so it is only validated.
        match changes {
            Some(_) => drop(builder.checked()),
            None => drop(builder.serial(Console::Null).prepare()),
        }
    });
    Ok(())
}
