//! The `ringlet-vhost-vsock` program.

fn main() -> std::process::ExitCode {
    ringlet_vhost_user::daemon::vsock::main()
}
