//! SQLite, with connections in guests and on the host.

use std::process::Command;
use std::thread;

use ringlet::Vm;

use super::programs::Repl;
use crate::support::*;

pub const SHELL: &str = "sqlite3 -cmd '.timeout 300000' db 2>&1";

pub fn connect_in(vm: &Vm, directory: &str) -> Repl {
    Repl::in_guest(vm, ringlet::Command::new("sh").args(["-c", SHELL]).current_dir(directory))
}

pub fn connect_on_host(directory: &str) -> Repl {
    let mut command = Command::new("sh");
    command.args(["-c", SHELL]).current_dir(directory);
    Repl::on_host(command)
}

pub fn create(directory: &str, mode: &str) {
    host(&format!(
        "cd {directory}; rm -f db*; sqlite3 db 'pragma journal_mode={mode}; create table t(n)'"
    ));
}

pub fn insert(connection: &mut Repl) -> String {
    connection.ask("insert into t values(zeroblob(900)); select count(*) from t;")
}

/// Each of the `connections` writes in turn, and then all do at once.
pub fn keeps_every_commit(directory: &str, mut connections: [&mut Repl; 3]) {
    const TURNS: usize = 12;
    const BURST: usize = 15;
    for turn in 0..TURNS {
        assert_eq!(connections[0].ask("select count(*) from t;"), (2 * turn).to_string());
        assert_eq!(insert(connections[1 + turn % 2]), (2 * turn + 1).to_string());
        assert_eq!(insert(connections[0]), (2 * turn + 2).to_string());
    }
    thread::scope(|scope| {
        for connection in &mut connections {
            scope.spawn(|| {
                for _ in 0..BURST {
                    insert(connection).parse::<usize>().unwrap();
                }
            });
        }
    });
    assert_intact(directory, 2 * TURNS + 3 * BURST);
}

#[track_caller]
pub fn assert_intact(directory: &str, rows: usize) {
    let query = |sql| host(&format!("sqlite3 {directory}/db '{sql}'"));
    assert_eq!(query("pragma integrity_check"), "ok\n");
    assert_eq!(query("select count(*) from t"), format!("{rows}\n"));
}
