//! The host's role, which shares a tmpfs with guests that have one vCPU, and takes the
//! measurements.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Command, Stdio};

use ringlet_test_driver::daemon::Daemon;
use serde::{Deserialize, Serialize};

use crate::comparison::{COMPARISONS, Comparison, Contender, Server};
use crate::guest::{BEGIN, BIG_FILE, COMMON_FILE, DONE, END, PAGE, STAT_WALK, pack_tree};
use ringlet_bench_support::files::shell;
use ringlet_bench_support::host::{Host, in_memory, report};
use ringlet_bench_support::meter::Meter;
use ringlet_bench_support::meter::free_mib;
use ringlet_bench_support::vmm::Vmm;

const MEMORY_MIB: u64 = 256;

#[derive(Deserialize, Serialize)]
pub struct Figure {
    pub name: String,
    /// What the work cost, in `unit`.
    pub amount: f64,
    pub unit: String,
    pub exits_and_interrupts: [Option<u64>; 2],
}

struct Guest {
    console: BufReader<ChildStdout>,
    /// The VMM comes first, so that it ends before its daemon.
    processes: Vec<Daemon>,
}

impl Guest {
    fn start(
        Contender { server, mount, .. }: &Contender,
        work: &str,
        mib: u64,
        socket: &str,
    ) -> Self {
        let program = server.program().unwrap();
        let daemon = |flags: &str| {
            let mut command = Command::new(in_memory(&program, &format!("{socket}.daemon")));
            command.args(["--shared-dir=share", "--socket-path", socket]);
            command.args(flags.split_whitespace()).stdout(Stdio::null());
            Daemon::start(command, socket)
        };
        let vm = |source: String| {
            let mut command = Command::new(in_memory(
                env!("CARGO_BIN_EXE_ringlet").as_ref(),
                &format!("{socket}.vmm"),
            ));
            let flags = format!(
                "vm --no-sandbox --kernel kernel --initramfs initramfs --memory size={mib}M --console off \
                 --serial tty --fs tag=share,{source} --cmdline"
            );
            command.args(flags.split_whitespace());
            (command, format!("type=virtiofs options={mount}"))
        };
        let (daemon, (mut command, share)) = match server {
            Server::InProcess(options) => (None, vm(format!("path=share,{options}"))),
            Server::Daemon(flags) => {
                (Some(daemon(&format!("{flags} --no-sandbox"))), vm(format!("socket={socket}")))
            }
            Server::Virtiofsd(flags) => {
                let flags = format!(
                    "{flags} --sandbox=none --seccomp=none --inode-file-handles=never --log-level=error"
                );
                (Some(daemon(&flags)), vm(format!("socket={socket}")))
            }
            Server::NineP => {
                let flags = format!(
                    "-machine q35 -accel kvm -cpu host -m {mib} -nodefaults -display none -serial stdio \
                     -virtfs local,path=share,mount_tag=share,security_model=none \
                     -kernel kernel -initrd initramfs -append"
                );
                let mut command = Command::new(&program);
                command.args(flags.split_whitespace());
                (None, (command, format!("type=9p options=trans=virtio,msize=512000,{mount}")))
            }
        };
        command.arg(format!("{} loglevel=2 work={work} {share}", Vmm::Ringlet.console()));
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        let mut vmm = Daemon::spawn(command);
        let console = BufReader::new(vmm.child.stdout.take().unwrap());
        Self { console, processes: [vmm].into_iter().chain(daemon).collect() }
    }

    /// The workload's next line. The kernel's lines are passed on to standard error.
    fn line(&mut self) -> String {
        for line in (&mut self.console).lines() {
            let line = line.unwrap().trim_end().to_owned();
            if [BEGIN, END, DONE].iter().any(|word| line.starts_with(word)) {
                return line;
            }
            eprintln!("{line}");
        }
        panic!("the guest has ended")
    }
}

fn write_data(mib: u64) {
    let mut file = File::create("share/partial").unwrap();
    let mut block = vec![1; 1 << 20];
    for start in (0..mib << 20).step_by(block.len()) {
        for (offset, page) in (start..).step_by(PAGE as usize).zip(block.chunks_mut(PAGE as usize))
        {
            page[..8].copy_from_slice(&offset.to_le_bytes());
        }
        file.write_all(&block).unwrap();
    }
    fs::rename("share/partial", "share/data").unwrap();
}

/// Reports the host memory that four guests take to read one file. Each has enough RAM to cache all
/// of it.
fn measure_memory(contender: &Contender) {
    let mut guests = ["a", "b", "c", "d"]
        .map(|socket| Guest::start(contender, COMMON_FILE, 2 * MEMORY_MIB, socket));
    for guest in &mut guests {
        assert_eq!(guest.line(), BEGIN);
    }
    let before = free_mib();
    write_data(MEMORY_MIB);
    for guest in &mut guests {
        assert_eq!(guest.line(), DONE);
    }
    let name = format!("host memory for {MEMORY_MIB} MiB");
    let unit = "MiB".into();
    report(&Figure { name, amount: before - free_mib(), unit, exits_and_interrupts: [None; 2] });
}

fn measure_time(contender: &Contender, work: &str, reported: usize) {
    if work == BIG_FILE {
        write_data(2 * MEMORY_MIB);
    } else if work == STAT_WALK {
        pack_tree(".".as_ref());
        shell("tar -xf tree.tar -C share");
    }
    let mut guest = Guest::start(contender, work, MEMORY_MIB, "socket");
    let meter = Meter::new(guest.processes.iter().map(|process| process.child.id()).collect());
    let figures = std::iter::from_fn(|| {
        if guest.line() != BEGIN {
            return None;
        }
        let mut line = String::new();
        let cost = meter.measure(|| line = guest.line());
        let (nanoseconds, name) = line[END.len()..].split_once(' ').unwrap();
        Some(Figure {
            name: name.into(),
            amount: nanoseconds.parse::<f64>().unwrap() / 1e6,
            unit: "ms".into(),
            exits_and_interrupts: [Some(cost.exits), cost.interrupts],
        })
    });
    for figure in figures.skip(reported) {
        report(&figure);
    }
}

pub fn measure([title, name]: [String; 2], host: &Host) {
    let Comparison { work, contenders, .. } =
        COMPARISONS.iter().find(|comparison| comparison.title == title).unwrap();
    let contender = contenders.iter().find(|contender| contender.name == name).unwrap();
    fs::create_dir("share").unwrap();
    if *work == COMMON_FILE {
        measure_memory(contender)
    } else {
        measure_time(contender, work, host.reported)
    }
}
