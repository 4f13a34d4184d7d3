//! Makes a program's panics and SIGXFSZ end in an error message, instead of a hang or a silent
//! death.

use std::sync::Arc;
use std::{panic, process, thread};

use ringlet_sys::threads;
use signal_hook::consts::SIGXFSZ;

/// Makes a write beyond `ulimit -f` fail with EFBIG, and makes a panic on any thread call
/// `clean_up` and exit with `status`. A VM's threads are the exception: their panic ends only that
/// VM, with an error.
pub fn handle_faults(program: &str, status: u8, clean_up: fn()) {
    // Use a handler, since programs that this process runs would inherit SIG_IGN.
    signal_hook::flag::register(SIGXFSZ, Arc::default()).expect("this signal can be caught");

    let program = program.to_owned();
    let print_panic = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if threads::has_panic_handler() {
            return print_panic(panic);
        }
        clean_up();
        print_panic(panic);
        let thread = thread::current();
        let name = thread.name().unwrap_or("without a name");
        let error = anyhow::anyhow!("the thread {name} panicked, which is a bug in Ringlet");
        crate::log::fail(&program, &error);
        process::exit(status.into());
    }));
}
