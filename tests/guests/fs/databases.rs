//! SQLite, with connections in guests and on the host.

use std::process::Command;
use std::thread;

use ringlet::Vm;

use super::programs::Puppet;
use crate::support::*;

pub const SHELL: &str = "sqlite3 -cmd '.timeout 300000' db 2>&1";

pub fn connect_in(vm: &Vm, directory: &str) -> Puppet {
    Puppet::in_guest(vm, ringlet::Command::new("sh").args(["-c", SHELL]).current_dir(directory))
}

pub fn connect_on_host(directory: &str) -> Puppet {
    let mut command = Command::new("sh");
    command.args(["-c", SHELL]).current_dir(directory);
    Puppet::on_host(command)
}

pub fn create(directory: &str, mode: &str) {
    host(&format!(
        "cd {directory}; rm -f db*; sqlite3 db 'pragma journal_mode={mode}; create table t(n)'"
    ));
}

pub fn insert(connection: &mut Puppet) -> String {
    connection.ask("insert into t values(zeroblob(900)); select count(*) from t;")
}

/// Each of the `connections` writes in turn, and then all do at once.
pub fn keeps_every_commit(directory: &str, mut connections: [&mut Puppet; 3]) {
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
                (0..BURST).for_each(|_| _ = insert(connection).parse::<usize>().unwrap())
            });
        }
    });
    let check = format!("sqlite3 {directory}/db 'pragma integrity_check; select count(*) from t'");
    assert_eq!(host(&check), format!("ok\n{}\n", 2 * TURNS + 3 * BURST));
}
