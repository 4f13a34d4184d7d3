//! Uses each device of a real guest, before a snapshot and after its restore.
//!
//! The guest has the host's programs, of which the checks need only `sh`, `cat` and `dd`.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ringlet::{Balloon, Command, Console, Disk, Error, Network, Pmem, Share, Vm, VmBuilder};

use super::report::{Finding, print_line};
use crate::commands::emulate;

const IMAGE_SIZE: u64 = 4 << 20;
/// Long enough for an emulated host.
const TIMEOUT: Duration = Duration::from_secs(60);
/// Nothing listens on this port of the guest, so the guest answers with a reset.
const CLOSED_PORT: u16 = 9;

type Check = fn(&Round) -> Result<()>;

const CHECKS: [(&str, Check); 10] = [
    ("vsock", check_vsock),
    ("vCPUs", check_vcpus),
    ("Share", check_share),
    ("Disk", |round| check_image(round, "disk", "/dev/vda")),
    ("pmem", |round| check_image(round, "pmem", "/dev/pmem0")),
    ("Network", check_network),
    ("Entropy", check_entropy),
    ("Balloon", check_balloon),
    ("Console", |round| check_console(round, "console", "/dev/hvc0")),
    ("Serial port", |round| {
        check_console(round, "serial", &format!("/dev/{}", ringlet::host::SERIAL_PORT))
    }),
];

/// One use of every device.
struct Round<'a> {
    vm: &'a Vm,
    directory: &'a Path,
    published: SocketAddrV4,
    /// 1 or 2. It makes this round's data differ from the other's.
    number: u64,
}

impl Round<'_> {
    /// Stops the VM if the check hangs, which ends the check with an error.
    fn run(&self, check: Check) -> Result<()> {
        let (finished, is_finished) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let watchdog = thread::Builder::new().spawn_scoped(scope, move || {
                let hangs = is_finished.recv_timeout(2 * TIMEOUT) == Err(RecvTimeoutError::Timeout);
                hangs.then(|| self.vm.stop()).is_some()
            })?;
            let result = check(self);
            drop(finished);
            ensure!(matches!(watchdog.join(), Ok(false)), "the guest hangs");
            result
        })
    }

    /// Runs a script in the guest, and returns its output.
    fn shell(&self, script: &str) -> Result<Vec<u8>> {
        let output = Command::new("sh").args(["-ec", script]).output(self.vm)?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{script}` failed: {}", errors.trim());
        Ok(output.stdout)
    }

    fn text(&self, writer: &str) -> String {
        format!("round {} from the {writer}\n", self.number)
    }
}

fn wait_until(what: &str, mut is_true: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_true()? {
        ensure!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

/// A command's output comes through vsock. This is more than one window of it.
fn check_vsock(round: &Round) -> Result<()> {
    let output = round.shell("dd if=/dev/zero bs=65536 count=8")?;
    ensure!(output == [0; 8 << 16], "a command's output arrived damaged");
    Ok(())
}

fn check_vcpus(round: &Round) -> Result<()> {
    let online = round.shell("cat /sys/devices/system/cpu/online")?;
    ensure!(
        online == b"0-1\n",
        "of two vCPUs, only {} is online",
        online.trim_ascii().escape_ascii()
    );
    Ok(())
}

fn check_share(round: &Round) -> Result<()> {
    let file = round.directory.join("share/file");
    fs::write(&file, round.text("host"))?;
    let read =
        round.shell(&format!("cat /share/file; printf '{}' > /share/file", round.text("guest")))?;
    ensure!(read == round.text("host").as_bytes(), "the guest read other data than the host wrote");
    ensure!(fs::read_to_string(file)? == round.text("guest"), "the guest's data didn't arrive");
    Ok(())
}

/// Has the guest copy one block, which the host has written, over the next.
fn check_image(round: &Round, name: &str, device: &str) -> Result<()> {
    let image = File::options().read(true).write(true).open(round.directory.join(name))?;
    let block = 2 * round.number;
    let text = round.text("host");
    image.write_all_at(text.as_bytes(), block << 12)?;
    let next = block + 1;
    let is_there = || Ok(round.shell(&format!("test -b {device}")).is_ok());
    wait_until(&format!("the guest has {device}"), is_there)?;
    round.shell(&format!(
        "dd if={device} of={device} bs=4096 count=1 skip={block} seek={next} iflag=direct conv=fsync"
    ))?;
    let mut copy = vec![0; text.len()];
    image.read_exact_at(&mut copy, next << 12)?;
    ensure!(copy == text.as_bytes(), "the guest's copy of a block differs");
    Ok(())
}

fn check_network(round: &Round) -> Result<()> {
    let mut stream = TcpStream::connect(round.published).context("can't reach passt")?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    match stream.read(&mut [0]) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => bail!("the guest didn't answer"),
        _ => Ok(()),
    }
}

fn check_entropy(round: &Round) -> Result<()> {
    let bytes = round.shell("dd if=/dev/hwrng bs=1 count=32")?;
    ensure!(bytes.len() == 32 && bytes != [0; 32], "the device gave no random bytes");
    Ok(())
}

fn check_balloon(round: &Round) -> Result<()> {
    let size = round.number << 22;
    round.vm.resize_balloon(size)?;
    wait_until("the balloon has its new size", || Ok(round.vm.balloon_size()? == size))
}

fn check_console(round: &Round, name: &str, device: &str) -> Result<()> {
    let text = round.text("guest");
    round.shell(&format!("printf '{text}' > {device}"))?;
    wait_until("the guest's output arrives", || {
        Ok(String::from_utf8_lossy(&fs::read(round.directory.join(name))?).contains(text.trim()))
    })
}

/// The VM under test, with every device that this host and kernel can have.
struct Plan {
    builder: VmBuilder,
    directory: PathBuf,
    published: SocketAddrV4,
    /// The checks that can't be made, with the reasons.
    skipped: Vec<(&'static str, String)>,
}

impl Plan {
    fn new(kernel: Option<PathBuf>, directory: &Path) -> Result<Self> {
        fs::create_dir(directory.join("share"))?;
        for image in ["disk", "pmem"] {
            File::create(directory.join(image))?.set_len(IMAGE_SIZE)?;
        }
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let published = SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);
        let mut builder = Vm::builder()
            .cpus(2)
            .memory(256 << 20)
            .share(Share::new(directory.join("share"), "/share"))
            .disk(Disk::new(directory.join("disk")))
            .balloon(Balloon::new())
            .console(Console::File(directory.join("console")))
            .serial(Console::File(directory.join("serial")));
        if let Some(kernel) = kernel {
            builder = builder.kernel(kernel);
        }

        let mut skipped = Vec::new();
        let with_pmem = builder.clone().pmem(Pmem::new(directory.join("pmem")));
        match with_pmem.clone().prepare() {
            Err(error @ Error::Kernel(_)) => skipped.push(("pmem", error.to_string())),
            _ => builder = with_pmem,
        }
        let with_network = builder.clone().network(Network::user().publish(published, CLOSED_PORT));
        match with_network.clone().prepare() {
            Err(error @ Error::NoPasst) => skipped.push(("Network", error.to_string())),
            _ => builder = with_network,
        }
        Ok(Self { builder, directory: directory.into(), published, skipped })
    }

    /// Prints a line for each check, and returns whether none has failed.
    fn check_devices(&self, vm: &Vm, number: u64) -> io::Result<bool> {
        let round = Round { vm, directory: &self.directory, published: self.published, number };
        let mut all_pass = true;
        for (subject, check) in CHECKS {
            let finding = match self.skipped.iter().find(|(skipped, _)| *skipped == subject) {
                Some((_, reason)) => Finding::Untested(reason.clone()),
                None => Finding::of(round.run(check).map(|()| "works")),
            };
            all_pass &= !finding.is_no();
            finding.print(&format!("  {subject}"))?;
        }
        if !all_pass {
            writeln!(io::stdout(), "\nThe guest's kernel log:\n{}", vm.kernel_log())?;
        }
        Ok(all_pass)
    }

    fn run(&self) -> Result<bool> {
        let Some(vm) = step("Boot", self.builder.clone().start())? else { return Ok(false) };
        let release = Command::new("cat").arg("/proc/sys/kernel/osrelease").output(&vm);
        let release = release.map(|output| output.stdout).unwrap_or_default();
        print_line("Guest kernel", &release.trim_ascii().escape_ascii().to_string())?;
        let passes_before = self.check_devices(&vm, 1)?;

        let snapshot = self.directory.join("snapshot");
        let saved = vm.pause().and_then(|()| vm.snapshot(&snapshot));
        drop(vm);
        if step("Snapshot", saved)?.is_none() {
            return Ok(false);
        }
        let restored = VmBuilder::from_snapshot(snapshot).and_then(VmBuilder::start);
        let Some(vm) = step("Restore", restored)? else { return Ok(false) };
        let passes_after = self.check_devices(&vm, 2)?;
        Ok(step("Shutdown", vm.shutdown())?.is_some() && passes_before && passes_after)
    }
}

/// Prints the outcome of a step that the later ones depend on.
fn step<T>(subject: &str, result: ringlet::Result<T>) -> io::Result<Option<T>> {
    let mut value = None;
    Finding::of(result.map(|found| value = Some(found)).map(|()| "works").map_err(Into::into))
        .print(subject)?;
    Ok(value)
}

/// What a maintainer asks first. None of it identifies the host or the user.
fn describe_host() -> io::Result<()> {
    let value = |file: &str, key: &str| {
        let text = fs::read_to_string(file).unwrap_or_default();
        let rest = text.lines().find_map(|line| line.strip_prefix(key)).unwrap_or("unknown");
        rest.trim_matches(['\t', ' ', ':', '=', '"']).to_owned()
    };
    let cpu =
        ["model name", "cpu family", "model\t", "stepping"].map(|key| value("/proc/cpuinfo", key));
    let [name, family, model, stepping] = cpu;
    let is_nested = value("/proc/cpuinfo", "flags").split(' ').any(|flag| flag == "hypervisor");
    let cpus = thread::available_parallelism().map_or(1, usize::from);
    print_line("Ringlet", env!("CARGO_PKG_VERSION"))?;
    print_line("Distribution", &value("/etc/os-release", "PRETTY_NAME"))?;
    print_line("Host kernel", &rustix::system::uname().release().to_string_lossy())?;
    print_line(
        "CPU",
        &format!("{cpus} x {name}, family {family} model {model} stepping {stepping}"),
    )?;
    print_line("Host", if is_nested { "a virtual machine" } else { "bare metal" })?;
    print_line("User", if rustix::process::geteuid().is_root() { "root" } else { "not root" })?;
    writeln!(io::stdout())
}

/// Prints the report, and returns the status to exit with.
pub fn run(kernel: Option<PathBuf>) -> Result<u8> {
    if let Err(reason) = ringlet::host::check_kvm() {
        print_line("KVM", &format!("not usable, so the host below is emulated: {reason}"))?;
        return emulate::run_this_again();
    }
    describe_host()?;
    let directory = tempfile::tempdir().context("can't make a temporary directory")?;
    let passes = Plan::new(kernel, directory.path())?.run()?;
    writeln!(io::stdout(), "\nThe self-test {}.", if passes { "passed" } else { "failed" })?;
    Ok(if passes { 0 } else { 1 })
}
