//! Flags and the API's bodies, up to the check that opens no file.

use arbitrary::{Result, Unstructured};
use clap::Parser;
use ringlet::Vm;

use crate::description::Description;
use crate::json::Kind;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    description: Description,
}

/// Whatever is accepted comes back from `vm.info` in a form that is accepted again.
fn check(description: Description) {
    let Ok(builder) = description.add_to(Vm::builder().own_init(None)).checked() else { return };
    let text = builder.to_json().to_string();
    if let Err(why) = crate::json::description(text.as_bytes()) {
        panic!("{why}: {text}");
    }
}

/// A word on each line.
pub fn options(input: &mut Unstructured) -> Result<()> {
    let text = String::from_utf8_lossy(crate::rest(input)?);
    drop(crate::share::mounted(text.to_string().into()));
    // That would take one of this process's own.
    if !text.contains("fd=")
        && let Ok(flags) = Flags::try_parse_from(["vm"].into_iter().chain(text.lines()))
    {
        check(flags.description);
    }
    Ok(())
}

pub fn json(input: &mut Unstructured) -> Result<()> {
    let text = crate::rest(input)?;
    crate::json::description(text).into_iter().for_each(check);
    for kind in [Kind::Disk, Kind::Fs, Kind::Pmem, Kind::Net, Kind::Vsock, Kind::Passthrough] {
        let mut builder = Vm::builder().own_init(None);
        drop(crate::json::device(kind, text, Vec::new()).map(|device| builder.add_device(device)));
    }
    Ok(())
}
