//! The programs that this test binary runs inside a guest, and the host's side of them.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;

use ringlet::{Stdio, Vm};
use rustix::fs::{FlockOperation, fcntl_lock};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

use crate::support::{Script, Values, this_program};

pub const FLAG: &str = "--on-share";

pub fn main(name: &str) {
    match name {
        "semantics" => super::semantics::main(),
        "model" => super::model::main(),
        "differential" => super::differential::operations::main(),
        "mapped-file" => serve_mapped_file(),
        _ => panic!("there is no program {name}"),
    }
}

/// A process, in a guest or on the host, that answers each line of its input with a line of output.
pub struct Repl {
    input: Box<dyn Write + Send>,
    output: Box<dyn BufRead + Send>,
    /// Returns whether the program has succeeded.
    wait: Box<dyn FnOnce() -> bool + Send>,
}

impl Repl {
    pub fn in_guest(vm: &Vm, command: &mut ringlet::Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn(vm).unwrap();
        Self {
            input: Box::new(child.stdin.take().unwrap()),
            output: Box::new(BufReader::new(child.stdout.take().unwrap())),
            wait: Box::new(move || child.wait().unwrap().success()),
        }
    }

    pub fn on_host(mut command: std::process::Command) -> Self {
        command.stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self {
            input: Box::new(child.stdin.take().unwrap()),
            output: Box::new(BufReader::new(child.stdout.take().unwrap())),
            wait: Box::new(move || child.wait().unwrap().success()),
        }
    }

    /// One of the programs of [`main`], in `/s`.
    pub fn program(vm: &Vm, name: &str) -> Self {
        let program = this_program().1;
        Self::in_guest(vm, ringlet::Command::new(program).args([FLAG, name]).current_dir("/s"))
    }

    /// A shell that has the functions of `script`.
    pub fn shell(vm: &Vm, script: Script) -> Self {
        let mut shell =
            Self::in_guest(vm, ringlet::Command::new("sh").args(["-c", "exec sh 2>&1"]));
        shell.send(&script.call(""));
        shell
    }

    /// Runs commands in a [`shell`](Self::shell), which must print nothing but named values.
    #[track_caller]
    pub fn values(&mut self, commands: &str) -> Values {
        const END: &str = "end-of-values";
        self.send(&format!("{commands}; echo {END}"));
        let lines = (&mut self.output).lines().map(Result::unwrap);
        let lines: Vec<_> = lines.take_while(|line| line != END).collect();
        Values::parse(&lines.join("\n"))
    }

    pub fn send(&mut self, line: &str) {
        self.input.write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    pub fn receive(&mut self) -> String {
        (&mut self.output).lines().next().unwrap().unwrap().trim_matches('"').into()
    }

    pub fn ask(&mut self, line: &str) -> String {
        self.send(line);
        self.receive()
    }

    pub fn finish(self) {
        drop(self.input);
        assert!((self.wait)());
    }
}

pub fn create(name: &str) -> File {
    File::options().read(true).write(true).create(true).truncate(false).open(name).unwrap()
}

/// A shared mapping of a whole file.
pub struct Mapping(MmapRegion);

impl Mapping {
    pub fn new(file: &File) -> Self {
        let len = file.metadata().unwrap().len();
        let source = FileOffset::new(file.try_clone().unwrap(), 0);
        Self(MmapRegion::from_file(source, len as usize).unwrap())
    }

    pub fn read(&self, offset: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.0.as_volatile_slice().read_slice(&mut bytes, offset as usize).unwrap();
        bytes
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) {
        self.0.as_volatile_slice().write_slice(bytes, offset as usize).unwrap();
    }

    /// Writes mapped bytes to `file` at `position`, without touching them.
    pub fn copy_to(&self, offset: u64, len: usize, file: &File, position: u64) -> io::Result<()> {
        assert!(offset as usize + len <= self.0.size());
        // SAFETY: the bytes are mapped, and only the kernel reads them.
        let bytes =
            unsafe { std::slice::from_raw_parts(self.0.as_ptr().add(offset as usize), len) };
        file.write_all_at(bytes, position)
    }
}

/// Keeps `file` open and mapped, and answers each line of input, which is a verb and a number.
fn serve_mapped_file() {
    let file = create("file");
    let mapping = Mapping::new(&file);
    for line in io::stdin().lines().map(Result::unwrap) {
        let (verb, offset) = line
            .split_once(' ')
            .map_or((&*line, 0), |(verb, number)| (verb, number.parse().unwrap()));
        let result = match verb {
            "peek" => Ok(format!("{:?}", String::from_utf8_lossy(&mapping.read(offset, 4)))),
            "read" => read(&file, offset),
            "lock-and-read" => {
                file.lock().unwrap();
                let text = read(&file, offset);
                file.unlock().unwrap();
                text
            }
            _ => act(verb, offset, &file, &mapping).map(|()| "done".into()),
        };
        println!(
            "{}",
            result.unwrap_or_else(|error| match error.raw_os_error() {
                Some(libc::EIO) => "EIO".into(),
                _ => format!("{:?}", error.kind()),
            })
        );
    }
}

fn read(file: &File, offset: u64) -> io::Result<String> {
    let mut bytes = [0; 4];
    let len = file.read_at(&mut bytes, offset)?;
    Ok(format!("{:?}", String::from_utf8_lossy(&bytes[..len])))
}

fn act(verb: &str, number: u64, file: &File, mapping: &Mapping) -> io::Result<()> {
    match verb {
        "poke" => mapping.write(number, b"poke"),
        "write" => file.write_all_at(format!("{number:04}").as_bytes(), 0)?,
        "append-mapped" => mapping.copy_to(number, 4, file, file.metadata()?.len())?,
        "sync" => file.sync_all()?,
        "try-lock" => fcntl_lock(file, FlockOperation::NonBlockingLockExclusive)?,
        "lock" => fcntl_lock(file, FlockOperation::LockExclusive)?,
        "close-another" => drop(create("file")),
        _ => panic!("there is no verb {verb}"),
    }
    Ok(())
}
