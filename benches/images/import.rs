//! `ringlet image pull` beside `podman load`, natively, each into an empty store.

use std::env;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use ringlet_bench_support::files::shell;
use ringlet_bench_support::report::{median, table};
use ringlet_bench_support::vmm::Vmm;
use ringlet_benches::{Goal, Ratio};

use crate::make_image;

const ROUNDS: usize = 6;
/// Programs and many small files, which every machine that builds Ringlet has.
const CONTENTS: &str = "usr/include usr/lib/gcc usr/share/doc";
const PODMAN: &str = "podman --log-level error --root store/podman";
/// podman refuses a long path here.
const RUN_ROOT: &str = "/dev/shm/ringlet-bench-podman";

/// The seconds that a command takes, with its writes to the disk.
fn time(command: &mut Command) -> f64 {
    shell("sync -f .");
    let start = Instant::now();
    assert!(command.stdout(Stdio::null()).status().unwrap().success());
    shell("sync -f .");
    start.elapsed().as_secs_f64()
}

fn podman(line: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("TMPDIR=$PWD exec {PODMAN} --runroot {RUN_ROOT} {line}")]);
    shell
}

pub fn compare(scratch: &Path) -> (String, Ratio) {
    let previous = env::current_dir().unwrap();
    env::set_current_dir(scratch).unwrap();
    shell(&format!("tar -C / -cf layer.tar {CONTENTS}"));
    let mib = Path::new("layer.tar").metadata().unwrap().len() >> 20;
    make_image("layout", "layer.tar");
    time(&mut podman("pull -q oci:layout"));
    time(&mut podman("save -q --format oci-archive -o image.tar layout"));
    let mut ringlet = Command::new(Vmm::Ringlet.program().unwrap());
    ringlet.args(["image", "pull", "oci-archive:image.tar"]).stderr(Stdio::null());
    ringlet.env("RINGLET_DATA_DIR", "store/ringlet");

    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for _ in 0..ROUNDS {
        time(&mut podman("rmi -a"));
        shell("rm -rf store/ringlet");
        ours.push(time(&mut ringlet));
        theirs.push(time(&mut podman("load -q -i image.tar")));
    }
    time(&mut podman("rmi -a"));
    shell(&format!("rm -r {RUN_ROOT}"));
    env::set_current_dir(previous).unwrap();

    let row =
        |name, times: &[f64]| (name, [format!("{:.2}", median(times.iter().copied()).unwrap())]);
    let column = format!("An archive with {mib} MiB of files, s");
    let ratio =
        Ratio::of_rounds("Importing an image", "podman load", [&ours, &theirs], Goal::AtMost(1.0));
    (table(&[&column], [row("Ringlet", &ours), row("podman", &theirs)]), ratio)
}
