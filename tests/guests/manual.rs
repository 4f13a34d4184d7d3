//! The manual's recipes, run as they are printed.

use std::process::Command;

use crate::own_init::Session;
use crate::support::*;

crate::scenarios! {
    a_root_disk_boots_and_is_cloned {
        kernels: [Ringlet], rings: [Packed], host: Any,
        quick: [], rest: Exotic, seconds: 15,
    }
    the_examples_for_machines_work {
        kernels: [Ringlet], rings: [Packed], host: Any,
        quick: [], rest: Exotic, seconds: 25,
    }
}

const SH: Script = Script::new(include_str!("manual.sh"));
const VM_PAGE: &str = include_str!("../../docs/vm.md");
const MACHINES_PAGE: &str = include_str!("../../docs/machines.md");
const SNAPSHOTS_PAGE: &str = include_str!("../../docs/snapshots.md");

/// A shell that runs the `index`th code block after `heading`.
fn recipe(guest: &Guest, page: &str, heading: &str, index: usize) -> Command {
    let (_, section) = page.split_once(&format!("# {heading}\n")).unwrap();
    let (code, _) = section.split("```sh\n").nth(index + 1).unwrap().split_once("```").unwrap();
    let mut shell = piped("sh");
    shell.args(["-ec", &SH.call(code)]).env("PROGRAM", &guest.program).env("KERNEL", &guest.kernel);
    shell
}

/// Types a line at the guest's prompt, and returns all that the guest prints before its next prompt.
fn type_line(vm: &mut Session, line: &str) -> String {
    vm.say(&format!("{line}\n"));
    vm.expect(" # ")
}

fn power_off(mut vm: Session) {
    vm.say("poweroff\n");
    let output = vm.0.wait_with_output().unwrap();
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(0), ""));
}

fn a_root_disk_boots_and_is_cloned(guest: &Guest) {
    let mut vm = Session::start(recipe(guest, VM_PAGE, "Making a root disk", 0));
    vm.expect(" # ");
    type_line(&mut vm, "echo first boot > /note");
    power_off(vm);

    let mut command = guest.boot("vm --api-socket vm.sock --disk path=root.raw");
    command.args(["--cmdline", "console=hvc0 root=/dev/vda rw quiet"]);
    let mut vm = Session::start(command);
    vm.expect(" # ");
    type_line(&mut vm, "echo before the snapshot >> /note");
    let heading = "A safe snapshot of a VM with a disk";
    recipe(guest, SNAPSHOTS_PAGE, heading, 0).ok();
    type_line(&mut vm, "echo original >> /note");
    power_off(vm);

    let mut clone = Session::start(recipe(guest, SNAPSHOTS_PAGE, heading, 1));
    type_line(&mut clone, "echo clone >> /note");
    power_off(clone);

    Values::parse(&host(&SH.call("check_disk root; check_disk clone"))).assert(&[
        ("root_is_clean", "yes"),
        ("root_note", "first boot\nbefore the snapshot\noriginal"),
        ("clone_is_clean", "yes"),
        ("clone_note", "first boot\nbefore the snapshot\nclone"),
    ]);
}

fn the_examples_for_machines_work(guest: &Guest) {
    let _cleanup = crate::machines::Cleanup;
    assert_eq!(recipe(guest, MACHINES_PAGE, "Machines", 0).ok(), "dev\n");
    assert_eq!(host("cat note"), "hello\n");
    let output = recipe(guest, MACHINES_PAGE, "Overlay shares", 0).ok();
    assert_eq!(
        output,
        "A plan.txt\n--- /dev/null\n+++ b/plan.txt\n@@ -0,0 +1 @@\n+idea\nA plan.txt\n"
    );
    assert_eq!(host("cat plan.txt"), "idea\n");
}
