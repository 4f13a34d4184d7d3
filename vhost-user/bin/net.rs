//! The `ringlet-vhost-net` program.

fn main() -> std::process::ExitCode {
    ringlet_vhost_user::daemon::net::main()
}
