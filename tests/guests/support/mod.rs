//! Helpers for scenarios. Each case runs in an empty directory of its own.

mod script;

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use ringlet::{Ring, Transport, Vm, VmBuilder};
use rustix::process::{Pid, Signal, kill_process};
pub use script::{Script, Values};

pub const IS_X86: bool = cfg!(target_arch = "x86_64");
/// The kernel parameter that makes the serial port the console.
pub const SERIAL_CONSOLE: &str = if IS_X86 { "console=ttyS0" } else { "console=ttyAMA0" };
pub const NOT_A_KERNEL: &str =
    if IS_X86 { "not an x86-64 Linux kernel" } else { "not an arm64 Linux kernel" };

pub const FS_DAEMON: &str = env!("CARGO_BIN_EXE_ringlet-vhost-fs");
/// Where `make test` installs programs from crates.io.
pub const PEERS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../peers/bin");

/// The kernel and the ring layout under test.
pub struct Guest {
    /// The `ringlet` program.
    pub program: PathBuf,
    pub kernel: PathBuf,
    pub ring: Ring,
    pub transport: Transport,
    /// Whether this is the long form of the scenario, with every mode and many more rounds.
    pub long: bool,
}

impl Guest {
    pub fn with_kernel(&self, kernel: PathBuf) -> Self {
        Self { program: self.program.clone(), kernel, ..*self }
    }

    pub fn on_mmio(&self) -> Self {
        Self { transport: Transport::Mmio, ..self.with_kernel(self.kernel.clone()) }
    }

    pub fn is_patched(&self) -> bool {
        ringlet::kernel::built().as_ref() == Some(&self.kernel)
    }

    /// `ringlet` with the words of `line`, and all streams piped.
    pub fn ringlet(&self, line: &str) -> Command {
        let mut command = piped(&self.program);
        command.args(line.split_whitespace());
        command
    }

    /// Like [`ringlet`](Self::ringlet), with this guest's kernel and ring layout. A packed ring gets
    /// no flag, which tests that it is the default.
    pub fn boot(&self, line: &str) -> Command {
        let mut command = self.ringlet(line);
        command.arg("--kernel").arg(&self.kernel);
        if self.ring == Ring::Split {
            command.args(["--ring", "split"]);
        }
        if self.transport == Transport::Mmio {
            command.args(["--transport", "mmio"]);
        }
        command
    }

    /// `ringlet run` of a shell script that stops at its first failure.
    pub fn shell(&self, flags: &str, script: &str) -> Command {
        let mut command = self.boot(&format!("run {flags}"));
        command.args(["--", "sh", "-ec", script]);
        command
    }

    pub fn builder(&self) -> VmBuilder {
        let builder = Vm::builder().kernel(&self.kernel).ring(self.ring).memory(256 << 20);
        if self.transport == Transport::Mmio { builder.transport(Transport::Mmio) } else { builder }
    }

    /// Checks what `report_virtio_devices` reported: the sorted device ids, and that each device
    /// negotiated this guest's ring layout.
    #[track_caller]
    pub fn assert_virtio_devices(&self, values: &Values, ids: &[u32]) {
        const RING_PACKED: usize = 34;
        let mut all = virtio_devices_with(values, None);
        let packed = virtio_devices_with(values, Some(RING_PACKED));
        assert_eq!(packed, if self.ring == Ring::Packed { &all[..] } else { &[] }, "packed rings");
        all.sort();
        assert_eq!(all, ids);
    }
}

/// The ids of the reported virtio devices, in the guest's order. With a `feature` bit, only of the
/// devices that negotiated it.
pub fn virtio_devices_with(values: &Values, feature: Option<usize>) -> Vec<u32> {
    let mut ids = Vec::new();
    for line in values["virtio"].lines() {
        let (id, features) = line.split_once(' ').unwrap();
        if feature.is_none_or(|bit| features.as_bytes()[bit] == b'1') {
            ids.push(u32::from_str_radix(id.trim_start_matches("0x"), 16).unwrap());
        }
    }
    ids
}

/// The tree whose `lib/modules` has the modules of an emulated host's kernel.
pub fn host_kernel_tree() -> PathBuf {
    let modules = ringlet_kernel::Modules::of(&ringlet::kernel::distribution().unwrap()).unwrap();
    modules.directory().ancestors().nth(3).unwrap().into()
}

/// Pseudo-random bytes, which depend only on `len`.
pub fn noise(len: usize) -> Vec<u8> {
    let mut state = len as u64 | 1;
    let mut next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 56) as u8
    };
    (0..len).map(|_| next()).collect()
}

pub fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

pub trait Run {
    /// Runs with `input`, which the command needn't read to its end.
    fn feed(&mut self, input: &[u8]) -> Output;

    /// Expects success and silence on standard error, and returns standard output.
    #[track_caller]
    fn ok(&mut self) -> String {
        let Output { status, stdout, stderr } = self.feed(b"");
        assert!(
            status.success() && stderr.is_empty(),
            "{status}\n{}{}",
            text(&stdout),
            text(&stderr)
        );
        text(&stdout).into()
    }

    /// Like [`ok`](Self::ok), for a script that reports named values.
    #[track_caller]
    fn values(&mut self) -> Values {
        Values::parse(&self.ok())
    }

    /// Expects `status` and all of `words` on standard error.
    #[track_caller]
    fn fails(&mut self, status: i32, words: &[&str]) {
        let output = self.feed(b"");
        let stderr = text(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{stderr}");
        assert!(
            words.iter().all(|word| stderr.contains(word)),
            "{words:?} are not all in: {stderr}"
        );
    }
}

impl Run for Command {
    fn feed(&mut self, input: &[u8]) -> Output {
        let mut child = self.spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().unwrap()
        })
    }
}

pub fn piped(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// `command` as the last arguments of `wrapper`, such as `strace` or `prlimit`.
pub fn wrapped(wrapper: &[&str], command: &Command) -> Command {
    let mut outer = piped(wrapper[0]);
    outer.args(&wrapper[1..]).arg(command.get_program()).args(command.get_args());
    outer
}

/// Runs a script on the host, expecting success and silence on standard error.
#[track_caller]
pub fn host(script: &str) -> String {
    piped("sh").args(["-ec", script]).ok()
}

pub fn write_script(path: impl AsRef<Path>, script: &str) {
    fs::write(&path, script).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

/// Reads until the output ends with `marker`, and returns it all.
#[track_caller]
pub fn read_until(output: &mut impl Read, marker: &str) -> String {
    let mut seen = Vec::new();
    // A buffer of one byte, so that nothing after the marker is taken.
    let mut output = BufReader::with_capacity(1, output);
    while !seen.ends_with(marker.as_bytes()) {
        let more = output.read_until(*marker.as_bytes().last().unwrap(), &mut seen).unwrap_or(0);
        assert!(more > 0, "{marker:?} never came: {}", String::from_utf8_lossy(&seen));
    }
    String::from_utf8_lossy(&seen).into()
}

/// Sends `data`, half-closes, and returns all that comes back.
pub fn exchange(socket: &impl AsFd, data: &[u8]) -> Vec<u8> {
    let mut stream = &fs::File::from(socket.as_fd().try_clone_to_owned().unwrap());
    std::thread::scope(|scope| {
        scope.spawn(move || {
            stream.write_all(data).unwrap();
            rustix::net::shutdown(stream, rustix::net::Shutdown::Write).unwrap();
        });
        let mut reply = Vec::new();
        stream.read_to_end(&mut reply).unwrap();
        reply
    })
}

pub fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// The directory of this program, and its path once that is mounted at `/mnt`.
pub fn this_program() -> (PathBuf, PathBuf) {
    let this = std::env::current_exe().unwrap();
    (this.parent().unwrap().into(), Path::new("/mnt").join(this.file_name().unwrap()))
}

/// Copies a file into the case's directory, where an emulated host reads it faster and any user
/// can reach it.
pub fn in_memory(program: &str) -> PathBuf {
    let copy = Path::new(".").join(Path::new(program).file_name().unwrap());
    fs::copy(program, &copy).unwrap();
    copy
}

/// Copies Ringlet's kernel to `./kernel`, since its own name depends on the architecture.
pub fn kernel_in_memory(guest: &Guest) -> PathBuf {
    fs::copy(&guest.kernel, "kernel").unwrap();
    "./kernel".into()
}

/// Runs a script in a VM, expecting success and silence on standard error.
#[track_caller]
pub fn sh(vm: &Vm, script: &str) -> String {
    let Output { status, stdout, stderr } =
        ringlet::Command::new("sh").args(["-ec", script]).output(vm).unwrap();
    assert!(status.success() && stderr.is_empty(), "{status}\n{}{}", text(&stdout), text(&stderr));
    text(&stdout).into()
}
