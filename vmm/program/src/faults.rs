//! Has a program's faults end in a message, and never in a hang or a silent death.

use std::sync::Arc;
use std::{panic, process, thread};

use ringlet_sys::threads;
use signal_hook::consts::SIGXFSZ;

/// Makes a write beyond `ulimit -f` fail, and a panic on any thread end the `program` with `status`.
/// `tidy` runs before that. A VM's threads are left to their VM, which ends with an error.
pub fn handle_faults(program: &str, status: u8, tidy: fn()) {
    // Unlike an ignored signal, a handler doesn't pass to the programs that this one runs.
    signal_hook::flag::register(SIGXFSZ, Arc::default()).expect("this signal can be caught");

    let program = program.to_owned();
    let print_panic = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if threads::has_panic_handler() {
            return print_panic(panic);
        }
        tidy();
        print_panic(panic);
        let thread = thread::current();
        let name = thread.name().unwrap_or("without a name");
        let error = anyhow::anyhow!("the thread {name} panicked, which is a bug in Ringlet");
        crate::log::fail(&program, &error);
        process::exit(status.into());
    }));
}
