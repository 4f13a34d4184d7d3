//! Container images: their import beside podman's, their start, what ten VMs of one image cost, and the
//! commands on a machine.

mod guests;
mod import;

use std::fs;
use std::process::Command;
use std::time::Duration;

use guests::{FORKED, IMAGES, Job};
use ringlet_bench_support::files::{make_tiny_initramfs, on_path, scratch};
use ringlet_bench_support::host;
use ringlet_bench_support::hosts::Hosts;
use ringlet_bench_support::report::{cells, left_out, save, save_ratios, table};
use ringlet_benches::{Goal, Ratio};

const MAKE_IMAGE: &str = include_str!("../../tests/make-image");

/// Makes the OCI layout `name` in the working directory, from one layer.
fn make_image(name: &str, layer: &str) {
    let status = Command::new("sh").args(["-c", MAKE_IMAGE, "sh", name, "{}", layer]).status();
    assert!(status.unwrap().success());
    fs::remove_file(layer).unwrap();
}

fn ratio(work: String, peer: &str, value: f64, limit: f64) -> Ratio {
    Ratio { work, peer: peer.into(), value, interval: None, goal: Goal::AtMost(limit) }
}

fn compare_imports() {
    let text = match on_path("podman") {
        Ok(_) => {
            let scratch = scratch();
            let (text, ratio) = import::compare(scratch.path());
            save_ratios("import", "native", &[ratio]);
            text
        }
        Err(program) => left_out("the import", program),
    };
    println!("{text}");
    save("import.md", &format!("# Importing an image\n\nNative.\n\n{text}"));
}

fn main() {
    ringlet_bench_support::init!();
    host::serve(guests::measure);
    let hosts = Hosts::from_arguments();
    if hosts.wants("import") {
        compare_imports();
    }
    let kernel = ringlet_kernel::build(None, |_| {}).unwrap();
    let scratch = scratch();
    let initramfs = make_tiny_initramfs(scratch.path());
    let run = |hosts: &Hosts, job: &Job| -> Vec<f64> {
        hosts.run(job, [&kernel, &initramfs], Duration::from_secs(900)).pop().unwrap()
    };
    let mut text = String::new();
    let mut ratios = Vec::new();
    if hosts.wants("start") {
        let times = hosts.medians(&[Job::Start], |job| run(&hosts, job)).remove(0);
        let images = IMAGES.map(|mib| format!("An image of {mib} MiB"));
        for (image, time) in images.iter().zip(&times[2..]) {
            ratios.push(ratio(format!("{image} starts"), "a directory", time / times[0], 1.2));
        }
        let names = ["A directory".into(), "A directory, with no scratch disk".into()]
            .into_iter()
            .chain(images);
        text += &table(&["`run -- true`, ms"], names.zip(times.chunks(1).map(cells)));
    }
    if hosts.wants("machines") {
        let times = hosts.medians(&[Job::Machines], |job| run(&hosts, job)).remove(0);
        ratios.push(ratio("`exec` of `true`".into(), "a run", times[1] / times[0], 0.1));
        let forks = FORKED.map(|memory| format!("`fork` of an idle machine with {memory}"));
        let names = ["`run -- true`".into(), "`exec NAME true`".into()].into_iter().chain(forks);
        text += &format!("\n{}", table(&["ms"], names.zip(times.chunks(1).map(cells))));
    }
    if hosts.wants("memory") {
        let mut untimed = hosts.clone();
        untimed.counts_instructions = false;
        let jobs = [Job::TenVms { on_disk: false }, Job::TenVms { on_disk: true }];
        let costs = untimed.medians(&jobs, |job| run(&untimed, job)).concat();
        ratios.push(ratio(
            "The memory of ten VMs of an image".into(),
            "disks",
            costs[0] / costs[1],
            0.5,
        ));
        let rows = ["Mapped", "On disks"].into_iter().zip(costs.chunks(1).map(cells));
        text += &format!("\n{}", table(&["Ten VMs that have read 200 MiB, MiB"], rows));
    }
    if !ratios.is_empty() {
        hosts.publish("images", "Images", &text);
        hosts.save_ratios("images", &ratios);
    }
}
