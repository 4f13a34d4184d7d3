//! DPDK's `testpmd`, with neither huge pages nor hardware.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};

use crate::daemon::Daemon;

/// The program's name.
pub const TESTPMD: &str = "dpdk-testpmd";

/// The arguments for a `testpmd` with all of its threads on `cpu`, and a port for each device.
/// `testpmd` reads commands from its standard input, and keeps its files in `$RUNTIME_DIRECTORY`.
pub fn arguments(cpu: usize, devices: &[&str], options: &str) -> String {
    format!(
        "--no-huge -m 256 --no-pci --no-shconf --no-telemetry --log-level=*:error \
         --lcores=(0-2)@{cpu} --vdev={} -- -i --no-mlockall --total-num-mbufs=16384 {options}",
        devices.join(" --vdev=")
    )
}

/// A `testpmd` that takes commands.
pub struct Testpmd {
    /// The process.
    pub process: Daemon,
    output: BufReader<ChildStdout>,
}

impl Testpmd {
    /// Starts `testpmd` in `directory`. [`arguments`] explains the other parameters.
    pub fn start(directory: &Path, cpu: usize, devices: &[&str], options: &str) -> Self {
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec stdbuf -oL "$@" 2>&1"#, "sh", TESTPMD]).current_dir(directory);
        command.args(arguments(cpu, devices, options).split_whitespace());
        command.env("RUNTIME_DIRECTORY", directory).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = Daemon::spawn(command);
        let output = BufReader::new(process.child.stdout.take().unwrap());
        let mut testpmd = Self { process, output };
        testpmd.packets(0);
        testpmd
    }

    /// Sends a command, without waiting for its effect.
    pub fn run(&mut self, command: &str) {
        writeln!(self.process.child.stdin.as_ref().unwrap(), "{command}").unwrap();
    }

    /// How many packets a port has received and sent.
    pub fn packets(&mut self, port: usize) -> [u64; 2] {
        self.run(&format!("show port stats {port}"));
        let mut seen = String::new();
        while !seen.contains("Tx-pps") {
            assert!(self.output.read_line(&mut seen).unwrap() > 0, "testpmd ended:\n{seen}");
        }
        ["RX-packets:", "TX-packets:"].map(|label| {
            let (_, rest) = seen.rsplit_once(label).unwrap();
            rest.split_whitespace().next().unwrap().parse().unwrap()
        })
    }

    /// Quits, and checks the exit status.
    pub fn quit(mut self) {
        self.run("quit");
        std::io::copy(&mut self.output, &mut std::io::sink()).unwrap();
        assert!(self.process.child.wait().unwrap().success());
    }
}
