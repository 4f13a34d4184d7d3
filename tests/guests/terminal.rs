//! `ringlet run` on a terminal.

use std::fs::File;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use crate::support::*;

crate::scenarios! {
    size_keys_and_ctrl_c_reach_the_command {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
    }
    the_terminal_is_restored_however_the_run_ends { kernels: [Ringlet], rings: [Packed], host: Any }
    redirected_streams_stay_off_the_terminal { kernels: [Ringlet], rings: [Packed], host: Any }
}

/// A pseudoterminal.
pub struct Terminal {
    master: File,
    slave: File,
    /// The settings at the start, which a job must restore.
    termios: String,
}

impl Terminal {
    pub fn new() -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&master).unwrap();
        let slave = File::from(pty::ioctl_tiocgptpeer(&master, flags).unwrap());
        let terminal = Self { termios: format!("{:?}", tcgetattr(&slave)), master, slave };
        terminal.resize(24, 80);
        terminal
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    /// `command` as the foreground job of this terminal.
    pub fn job(&self, command: &Command) -> Command {
        let slave = || self.slave.try_clone().unwrap();
        let mut job = Command::new("setsid");
        job.arg("--ctty").arg(command.get_program()).args(command.get_args());
        job.env("TERM", "vt-test").stdin(slave()).stdout(slave()).stderr(slave());
        job
    }

    #[track_caller]
    pub fn expect(&mut self, marker: &str) -> String {
        read_until(&mut self.master, marker)
    }

    pub fn type_in(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Expects the job to exit with `status`, and to have restored the terminal's settings.
    #[track_caller]
    pub fn finish(&self, mut job: Child, status: i32) {
        assert_eq!(job.wait().unwrap().code(), Some(status));
        assert_eq!(format!("{:?}", tcgetattr(&self.master)), self.termios);
    }
}

/// The script that [`check_conversation`] talks to.
pub const CONVERSATION: &str = concat!(include_str!("terminal.sh"), "converse");

pub fn check_conversation(command: &Command) {
    let mut terminal = Terminal::new();
    let job = terminal.job(command).spawn().unwrap();
    terminal.expect("vt-test 24 80\r\n");
    terminal.type_in("typo\x15hello\r");
    assert_eq!(terminal.expect("got hello\r\n").matches("hello").count(), 2, "one echo");
    terminal.resize(50, 132);
    terminal.expect("50 132\r\n");
    terminal.type_in("cat\r");
    terminal.expect("cat\r\ncat\r\n");
    terminal.type_in("\x03");
    terminal.finish(job, 128 + 2);
}

fn size_keys_and_ctrl_c_reach_the_command(guest: &Guest) {
    check_conversation(&guest.shell("", CONVERSATION));
}

fn the_terminal_is_restored_however_the_run_ends(guest: &Guest) {
    let mut terminal = Terminal::new();
    let job = terminal.job(&guest.shell("", "echo c > /proc/sysrq-trigger")).spawn().unwrap();
    terminal.expect("panicked; its kernel log ends:\r\n");
    terminal.finish(job, 125);

    let mut terminal = Terminal::new();
    let job = terminal.job(&guest.shell("", "echo ready; exec sleep 1000")).spawn().unwrap();
    terminal.expect("ready\r\n");
    signal(&job, Signal::HUP);
    terminal.finish(job, 128 + 1);
}

fn redirected_streams_stay_off_the_terminal(guest: &Guest) {
    let mut terminal = Terminal::new();
    let mut job = terminal.job(&guest.shell("", "test -t 1 -a ! -t 2; echo shown; echo apart >&2"));
    let mut job = job.stderr(Stdio::piped()).spawn().unwrap();
    assert_eq!(terminal.expect("\r\n"), "shown\r\n");
    assert_eq!(read_until(job.stderr.as_mut().unwrap(), "\n"), "apart\n");
    terminal.finish(job, 0);

    // With its output redirected, Ringlet leaves the terminal in canonical mode,
    // and Ctrl-C arrives as a signal.
    let mut terminal = Terminal::new();
    let mut job = terminal.job(&guest.shell("", "test ! -t 1; echo piped; cat; exit 1"));
    let mut job = job.stdout(Stdio::piped()).spawn().unwrap();
    terminal.type_in("typed\r");
    assert_eq!(read_until(job.stdout.as_mut().unwrap(), "typed\n"), "piped\ntyped\n");
    terminal.type_in("\x03");
    terminal.finish(job, 128 + 2);
}
