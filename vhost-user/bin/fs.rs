//! The `ringlet-vhost-fs` program.

fn main() -> std::process::ExitCode {
    ringlet_vhost_user::daemon::fs::main()
}
