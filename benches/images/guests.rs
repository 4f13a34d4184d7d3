//! What is measured on a host, in a directory that has `kernel`.

use std::process::{Command, Stdio};
use std::time::Instant;
use std::{fs, thread};

use ringlet::image::Store;
use ringlet_bench_support::files::shell;
use ringlet_bench_support::host::{self, Host};
use ringlet_bench_support::machine::SETTLE_TIME;
use ringlet_bench_support::meter::free_mib;
use ringlet_bench_support::report::median;
use ringlet_bench_support::vmm::Vmm;
use serde::{Deserialize, Serialize};

use crate::make_image;

/// The sizes of the images that start, in MiB.
pub const IMAGES: [u32; 3] = [4, 200, 2000];
/// The memory of the machines that are forked.
pub const FORKED: [&str; 2] = ["256M", "2G"];
const READ_MIB: u32 = 200;
const VMS: usize = 10;

#[derive(Deserialize, Serialize)]
pub enum Job {
    Start,
    Machines,
    TenVms { on_disk: bool },
}

/// Stores an image with BusyBox and a sparse file `/data`, whose files stay in `root`.
fn pull(data_mib: u32) -> ringlet::image::Image {
    shell(&format!(
        "mkdir -p root/bin; cp /bin/busybox root/bin/true; ln -f root/bin/true root/bin/sh
        truncate -s {data_mib}M root/data; tar -S -C root -cf layer.tar ."
    ));
    let name = format!("image{data_mib}");
    make_image(&name, "layer.tar");
    Store::new("data/images").pull(&format!("oci:{name}").parse().unwrap(), drop).unwrap()
}

/// Runs `ringlet` on an idle host, and returns the milliseconds that it took.
fn time(line: &str) -> f64 {
    thread::sleep(SETTLE_TIME);
    let mut ringlet = Command::new("./vmm");
    ringlet.args(line.split(' ')).env("RINGLET_DATA_DIR", "data");
    let start = Instant::now();
    assert!(ringlet.stdin(Stdio::null()).stdout(Stdio::null()).status().unwrap().success());
    start.elapsed().as_secs_f64() * 1e3
}

/// The median of three samples, after one that warms the caches.
fn warm_median(sample: impl Fn() -> f64) -> f64 {
    median(Vec::from_iter((0..4).map(|_| sample())).into_iter().skip(1)).unwrap()
}

fn time_run(flags: &str) -> f64 {
    warm_median(|| time(&format!("run --kernel kernel {flags} -- true")))
}

fn starts(host: &Host) -> Vec<f64> {
    let images = IMAGES.map(|mib| format!("--image {}", pull(mib - 2).id()));
    host.prepare_to_time(&Vmm::Ringlet.program().unwrap());
    let directories = ["--root root", "--root root --disk-size 0"].map(String::from);
    directories.iter().chain(&images).map(|flags| time_run(flags)).collect()
}

/// A run, an `exec` in a machine of the same image, and a fork with each size of memory.
fn machines(host: &Host) -> Vec<f64> {
    let image = format!("--image {}", pull(2).id());
    host.prepare_to_time(&Vmm::Ringlet.program().unwrap());
    let mut times = vec![time_run(&image)];
    for memory in FORKED {
        time(&format!("run --kernel kernel {image} -m {memory} --name box -di -- sh"));
        if times.len() == 1 {
            times.push(warm_median(|| time("exec box true")));
        }
        times.push(warm_median(|| [time("fork box copy"), time("rm --force copy")][0]));
        time("rm --force box");
    }
    times
}

/// The fall in the host's free memory, which includes its one copy of the image.
fn ten_vms(on_disk: bool) -> Vec<f64> {
    let before = free_mib();
    let image = pull(READ_MIB);
    // A hole would be read as one page of zeroes.
    fs::write("copy", fs::read(image.path()).unwrap()).unwrap();
    fs::rename("copy", image.path()).unwrap();
    let start = |_| {
        let builder = ringlet::Vm::builder().kernel("kernel");
        let (builder, script) = match on_disk {
            false => (builder.image(&image), "dd if=/data bs=1M status=none"),
            true => (
                (builder.root(ringlet::Root::Directory("root".into())))
                    .disk(ringlet::Disk::new(image.path()).read_only(true)),
                "mkdir /mnt; mount -t erofs -r /dev/vda /mnt; dd if=/mnt/data bs=1M status=none",
            ),
        };
        let vm = builder.start().unwrap();
        let mut read = ringlet::Command::new("sh");
        read.args(["-ec", &format!("{script} > /dev/null")]).stdin(ringlet::Stdio::null());
        assert!(read.status(&vm).unwrap().success());
        vm
    };
    let _vms = Vec::from_iter((0..VMS).map(start));
    thread::sleep(SETTLE_TIME);
    vec![before - free_mib()]
}

pub fn measure(job: Job, host: &Host) {
    host::report(&match job {
        Job::Start => starts(host),
        Job::Machines => machines(host),
        Job::TenVms { on_disk } => ten_vms(on_disk),
    });
}
