//! The `ringlet-vhost-blk` program.

fn main() -> std::process::ExitCode {
    ringlet_vhost_user::daemon::blk::main()
}
