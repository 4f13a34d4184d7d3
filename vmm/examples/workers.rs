//! Gives each of two microVMs a job on a pipe, and has it leave the result in a shared directory.

use std::error::Error;
use std::io::Write;
use std::path::Path;
use std::{fs, thread};

use ringlet::{Command, Share, Stdio, Vm};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

fn shout(word: &str, results: &Path) -> Result<String> {
    let vm = Vm::builder().memory(256 << 20).share(Share::new(results, "/results")).start()?;
    let mut child = Command::new("sh")
        .args(["-c", r#"tr a-z A-Z > "$NAME""#])
        .env("NAME", word)
        .current_dir("/results")
        .stdin(Stdio::piped())
        .spawn(&vm)?;
    child.stdin.take().expect("it is piped").write_all(word.as_bytes())?;
    assert!(child.wait()?.success());
    vm.shutdown()?;
    Ok(fs::read_to_string(results.join(word))?)
}

fn main() -> Result<()> {
    let results = tempfile::tempdir()?;
    thread::scope(|scope| {
        for worker in ["left", "right"].map(|word| scope.spawn(|| shout(word, results.path()))) {
            println!("{}", worker.join().expect("the worker finishes")?);
        }
        Ok(())
    })
}
