//! `ringlet emulate`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::{env, process};

use anyhow::{Context, Result};
use ringlet::host::KvmError;
use ringlet::kernel::Architecture;
use ringlet::machines::PreparedMachine;
use ringlet::{Command, EmulatedHost, Emulator, PreparedVm};
use ringlet_sys::units;

use crate::{foreground, status};

/// The memory that an emulated host needs besides its guest's.
const HOST_MEMORY: u64 = 1 << 30;

#[derive(clap::Args)]
pub struct Arguments {
    /// Count a nanosecond for each instruction; this emulates even where KVM works
    #[arg(long)]
    instruction_time: bool,
    /// The emulated host's CPUs, which run in parallel; more than one takes QEMU 10, and always emulates
    #[arg(long, value_name = "N", default_value_t = 1)]
    cpus: u32,
    /// The emulated host's memory
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = units::size)]
    memory: u64,
    /// The host's kernel; this too always emulates [default: a distribution's]
    #[arg(long, value_name = "PATH")]
    kernel: Option<PathBuf>,
    /// Give the host an IOMMU and vfio-pci; this too always emulates
    #[arg(long)]
    iommu: bool,
    /// One more argument for QEMU, as in `--qemu -device --qemu edu`; this too always emulates
    #[arg(long, value_name = "WORD", allow_hyphen_values = true)]
    qemu: Vec<OsString>,
    /// Emulate a host of this architecture, with the programs of --sysroot
    #[arg(long = "arch", value_name = "NAME", requires = "sysroot")]
    architecture: Option<Architecture>,
    /// A tree with that architecture's usr, a kernel, and Ringlet's agent as init
    #[arg(long, value_name = "DIR", requires = "architecture")]
    sysroot: Option<PathBuf>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let Arguments {
        instruction_time,
        cpus,
        memory,
        kernel,
        iommu,
        qemu,
        architecture,
        sysroot,
        command,
    } = arguments;
    let needs_emulator = instruction_time
        || cpus != 1
        || kernel.is_some()
        || iommu
        || !qemu.is_empty()
        || sysroot.is_some();
    if !needs_emulator && ringlet::host::check_kvm().is_ok() {
        let error = process::Command::new(&command[0]).args(&command[1..]).exec();
        tracing::error!("can't run {}: {error}", command[0].display());
        return Ok(status::for_spawn_error(&error));
    }
    ringlet_program::raise_fd_limit();
    let mut emulator =
        Emulator::new().cpus(cpus).memory(memory).instruction_time(instruction_time).iommu(iommu);
    if let Some(kernel) = kernel {
        emulator = emulator.kernel(kernel);
    }
    if let Some((architecture, sysroot)) = architecture.zip(sysroot) {
        emulator = emulator.foreign(architecture, sysroot);
    }
    for argument in qemu {
        emulator = emulator.qemu_argument(argument);
    }
    run_on_emulated_host(|| emulator.start(), &command)
}

/// Runs this process's command line again, on an emulated host, with its temporary files in that host's memory.
pub fn run_this_again() -> Result<u8> {
    let argv = [vec!["env".into(), "TMPDIR=/dev/shm".into()], own_command_line()?].concat();
    run_on_emulated_host(|| Emulator::new().start(), &argv)
}

/// Like [`run_this_again`], on a host that suits the `vm`.
pub fn run_this_again_for(vm: &PreparedVm) -> Result<u8> {
    let emulator = Emulator::new().memory(vm.memory_size() + HOST_MEMORY);
    run_on_emulated_host(|| emulator.start_for(vm), &own_command_line()?)
}

/// Like [`run_this_again`], on a host that has room for a guest with this much `memory`.
pub fn run_this_again_with(memory: u64) -> Result<u8> {
    let emulator = Emulator::new().memory(memory + HOST_MEMORY);
    run_on_emulated_host(|| emulator.start(), &own_command_line()?)
}

/// Has this program, with other `arguments`, run the machine on an emulated host.
pub fn run_machine(machine: PreparedMachine, arguments: &[String], reason: KvmError) -> Result<u8> {
    announce(&reason);
    let emulator = Emulator::new().memory(machine.vm().memory_size() + HOST_MEMORY);
    let command = like_this_process(&this_program_with(arguments)?)?;
    let boot = || machine.emulate(&emulator);
    let (machine, status) = foreground::run(boot, |machine| Ok(machine.host.spawn(&command)?))?;
    machine.host.shutdown()?;
    Ok(status)
}

pub fn announce(reason: &KvmError) {
    tracing::info!("using an emulated host, which is slow, because {reason}");
}

fn own_command_line() -> Result<Vec<OsString>> {
    this_program_with(env::args_os().skip(1))
}

fn this_program_with(arguments: impl IntoIterator<Item: Into<OsString>>) -> Result<Vec<OsString>> {
    let program = env::current_exe().context("can't find this program")?;
    Ok([program.into()].into_iter().chain(arguments.into_iter().map(Into::into)).collect())
}

/// A command with this process's streams, environment and working directory.
fn like_this_process(argv: &[OsString]) -> Result<Command> {
    let directory = env::current_dir().context("can't find the working directory")?;
    let mut command = foreground::command(argv);
    foreground::attach(&mut command, false);
    command.env_clear().envs(env::vars_os()).current_dir(directory);
    Ok(command)
}

fn run_on_emulated_host(
    boot: impl FnOnce() -> ringlet::Result<EmulatedHost>,
    argv: &[OsString],
) -> Result<u8> {
    let command = like_this_process(argv)?;
    let (host, status) = foreground::run(boot, |host| Ok(host.spawn(&command)?))?;
    host.shutdown()?;
    Ok(status)
}
