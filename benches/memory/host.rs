//! The host's role, which starts guests with one vCPU and watches the host's free memory.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use ringlet_test_driver::daemon::Daemon;
use serde::{Deserialize, Serialize};

use crate::comparison::{COMPARISONS, Comparison, Contender};
use crate::guest::{PREFIX, READ_ROOT, ROOT_FILES, TOUCH_AND_FREE, TOUCHED_MIB};
use ringlet_bench_support::files::shell;
use ringlet_bench_support::host::{Host, in_memory, report};
use ringlet_bench_support::meter::free_mib;
use ringlet_bench_support::vmm::Vmm;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(50);
/// How long the host is watched after the guest has freed its memory, in seconds.
pub const WATCH_SECONDS: f64 = 16.0;

#[derive(Default, Deserialize, Serialize)]
pub struct Outcome {
    /// One figure for each column.
    pub figures: Vec<f64>,
    /// Samples of the seconds since the guest freed its memory, and of the MiB by which it then
    /// exceeded its idle size.
    pub timeline: Vec<(f64, f64)>,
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
        let console = contender.vmm.console();
        command.args(["--cmdline", &format!("{console} loglevel=2 work={work}")]);
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        let mut vmm = Daemon::spawn(command);
        let (sender, lines) = mpsc::channel();
        let console = BufReader::new(vmm.child.stdout.take().unwrap());
        thread::spawn(move || {
            for line in console.lines().map_while(Result::ok) {
                match line.trim_end().strip_prefix(PREFIX) {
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

fn watch_release(guest: &Guest) -> Outcome {
    assert_eq!(guest.line(), "idle");
    let idle = free_mib();
    assert_eq!(guest.line(), "touched");
    let start = Instant::now();
    let mut freed = f64::INFINITY;
    let mut timeline = Vec::new();
    while start.elapsed().as_secs_f64() < freed + WATCH_SECONDS {
        if guest.lines.recv_timeout(SAMPLE_INTERVAL) != Err(mpsc::RecvTimeoutError::Timeout) {
            assert!(freed.is_infinite(), "the guest has ended");
            freed = start.elapsed().as_secs_f64();
        }
        timeline.push((start.elapsed().as_secs_f64(), idle - free_mib()));
    }
    for (time, _) in &mut timeline {
        *time -= freed;
    }
    let percent_released = |held: f64| 100.0 * (timeline[0].1 - held) / TOUCHED_MIB as f64;
    let mostly_released = timeline.iter().find(|&&(_, held)| percent_released(held) >= 95.0);
    let figures = vec![
        mostly_released.expect("95% never came back").0,
        percent_released(timeline[timeline.len() - 1].1),
    ];
    Outcome { figures, timeline }
}

fn memory_of_ten_guests(contender: &Contender) -> f64 {
    fs::create_dir("tree").unwrap();
    for index in 0..ROOT_FILES {
        fs::write(format!("tree/{index}"), vec![1; 1 << 20]).unwrap();
    }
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
        COMPARISONS.iter().find(|comparison| comparison.title == title).unwrap();
    let contender = contenders.iter().find(|contender| contender.name == name).unwrap();
    in_memory(&contender.vmm.program().unwrap(), "vmm");
    let single = |figure| Outcome { figures: vec![figure], ..Default::default() };
    report(&match *work {
        TOUCH_AND_FREE => watch_release(&Guest::start(contender, work)),
        READ_ROOT => single(memory_of_ten_guests(contender)),
        _ => single(Guest::start(contender, work).line().parse().unwrap()),
    });
}
