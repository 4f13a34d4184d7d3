//! Flags and the API's JSON, up to the validation that opens no file.

use arbitrary::{Result, Unstructured};
use clap::Parser;
use ringlet::VmBuilder;
use ringlet::options::{RunFlags, VmFlags, read_json};
use serde_json::json;

#[derive(Parser)]
struct Vm {
    #[command(flatten)]
    flags: VmFlags,
}

#[derive(Parser)]
struct Run {
    #[command(flatten)]
    flags: RunFlags,
}

/// `vm.info` must show a valid config in a form that `vm.create` takes, and that shows the same again.
fn check_round_trip(builder: VmBuilder) {
    let Ok(builder) = builder.checked() else { return };
    let shown = builder.to_json();
    match VmBuilder::from_json(shown.clone()) {
        Ok(again) => assert_eq!(again.to_json(), shown),
        Err(error) => panic!("{error}: {shown}"),
    }
}

/// The input is both the value of `run --share`, and the arguments of `vm`, one on each line.
pub fn options(input: &mut Unstructured) -> Result<()> {
    let text = String::from_utf8_lossy(crate::rest(input)?);
    if let Ok(run) = Run::try_parse_from(["run", "--share", &text]) {
        let _ = run.flags.into_builder().checked();
    }
    // `fd=` would duplicate one of this process's own file descriptors.
    if !text.contains("fd=")
        && let Ok(vm) = Vm::try_parse_from(["vm"].into_iter().chain(text.lines()))
    {
        let defaults = VmBuilder::from_json(json!({})).unwrap();
        check_round_trip(vm.flags.apply(defaults).unwrap());
    }
    Ok(())
}

/// The input is both a whole config, and each kind of device.
pub fn json(input: &mut Unstructured) -> Result<()> {
    let Ok(value) = read_json(crate::rest(input)?) else { return Ok(()) };
    let lists = ["disks", "fs", "pmem", "net", "devices"].map(|key| json!({ key: [value] }));
    for config in lists.into_iter().chain([json!({ "vsock": value }), value]) {
        if let Ok(builder) = VmBuilder::from_json(config) {
            check_round_trip(builder);
        }
    }
    Ok(())
}
