//! The host's program, which starts guests with one vCPU and watches its own free memory.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use ringlet_test_driver::daemon::Daemon;
use serde::{Deserialize, Serialize};

use crate::comparison::{COMPARISONS, Comparison, Contender};
use crate::guest::{MARK, READ_ROOT, ROOT_FILES, TOUCH_AND_FREE, TOUCHED_MIB};
use crate::guests::files::shell;
use crate::guests::host::{Host, in_memory, report};
use crate::guests::vmm::Vmm;

const SAMPLING: Duration = Duration::from_millis(50);
/// How long the host is watched after the guest has freed its memory, in seconds.
pub const WATCH: f64 = 16.0;

#[derive(Default, Deserialize, Serialize)]
pub struct Outcome {
    /// One for each column.
    pub figures: Vec<f64>,
    /// Seconds since the guest freed its memory, and the MiB that it held beyond those when idle.
    pub course: Vec<(f64, f64)>,
}

struct Guest {
    lines: mpsc::Receiver<String>,
    _vmm: Daemon,
}

impl Guest {
    fn start(contender: &Contender, work: &str) -> Self {
        let mut command = Command::new("./vmm");
        command.args(if contender.vmm == Vmm::Ringlet {
            ["vm", "--no-sandbox"]
        } else {
            ["--seccomp", "false"]
        });
        let flags = "--kernel kernel --initramfs initramfs --console off --serial tty";
        command.args(flags.split(' ').chain(contender.flags.split_whitespace()));
        command.args(["--cmdline", &format!("console=ttyS0 loglevel=2 work={work}")]);
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        let (mut vmm, (sender, lines)) = (Daemon::spawn(command), mpsc::channel());
        let console = BufReader::new(vmm.child.stdout.take().unwrap());
        thread::spawn(move || {
            for line in console.lines().map_while(Result::ok) {
                match line.trim_end().strip_prefix(MARK) {
                    Some(line) => drop(sender.send(line.to_owned())),
                    None => eprintln!("{line}"),
                }
            }
        });
        Self { lines, _vmm: vmm }
    }

    fn line(&self) -> String {
        self.lines.recv().expect("the guest has ended")
    }
}

/// This sees all that a guest costs: a memfd, page tables and the page cache too. `MemFree` would
/// miss the pages on each processor's own list.
fn free_mib() -> f64 {
    let zones = fs::read_to_string("/proc/zoneinfo").unwrap();
    let counts = zones.lines().map(str::trim).filter_map(|line| {
        line.strip_prefix("pages free").or(line.strip_prefix("count:"))?.trim().parse::<f64>().ok()
    });
    counts.sum::<f64>() / 256.0
}

fn follow(guest: &Guest) -> Outcome {
    assert_eq!(guest.line(), "idle");
    let idle = free_mib();
    assert_eq!(guest.line(), "touched");
    let (start, mut freed, mut course) = (Instant::now(), f64::INFINITY, Vec::new());
    while start.elapsed().as_secs_f64() < freed + WATCH {
        if guest.lines.recv_timeout(SAMPLING) != Err(mpsc::RecvTimeoutError::Timeout) {
            assert!(freed.is_infinite(), "the guest has ended");
            freed = start.elapsed().as_secs_f64();
        }
        course.push((start.elapsed().as_secs_f64(), idle - free_mib()));
    }
    course.iter_mut().for_each(|(time, _)| *time -= freed);
    let back = |held: f64| 100.0 * (course[0].1 - held) / TOUCHED_MIB as f64;
    let in_time = course.iter().find(|&&(_, held)| back(held) >= 95.0);
    let figures = vec![in_time.expect("95% never came back").0, back(course[course.len() - 1].1)];
    Outcome { figures, course }
}

fn weigh_ten(contender: &Contender) -> f64 {
    fs::create_dir("tree").unwrap();
    (0..ROOT_FILES).for_each(|it| fs::write(format!("tree/{it}"), vec![1; 1 << 20]).unwrap());
    shell(
        "mke2fs -q -t ext4 -O ^has_journal -b 4096 -m 0 -N 256 -d tree root 128M > /dev/null; rm -r tree",
    );
    let before = free_mib();
    let start = |_| {
        let guest = Guest::start(contender, READ_ROOT);
        assert_eq!(guest.line(), "read");
        guest
    };
    let _guests = [(); 10].map(start);
    thread::sleep(Duration::from_secs(5));
    // The host's own copy of the image counts too.
    before - free_mib() + (fs::metadata("root").unwrap().len() >> 20) as f64
}

pub fn measure([title, name]: [String; 2], _: &Host) {
    let Comparison { work, contenders, .. } =
        COMPARISONS.iter().find(|it| it.title == title).unwrap();
    let contender = contenders.iter().find(|it| it.name == name).unwrap();
    in_memory(&contender.vmm.program().unwrap(), "vmm");
    let single = |figure| Outcome { figures: vec![figure], ..Default::default() };
    report(&match *work {
        TOUCH_AND_FREE => follow(&Guest::start(contender, work)),
        READ_ROOT => single(weigh_ten(contender)),
        _ => single(Guest::start(contender, work).line().parse().unwrap()),
    });
}
