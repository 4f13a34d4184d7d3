//! `kubectl attach` and `kubectl exec`, with and without a terminal.

use ringlet_test_cri::{Handler, Node, Stream};

use super::{Plan, run_pod, start_ready};
use crate::support::*;

pub fn input_and_terminals_reach_containers(guest: &Guest) {
    Plan::new(include_str!("streams.sh")).run(guest, &[check_pipes, check_terminals]);
}

fn check_pipes(_: &mut Node, handler: Handler) {
    let pod = run_pod(handler, 1);
    let mut config = pod.container("reader", "answer_until_end");
    config.stdin = true;
    config.stdin_once = true;
    let reader = start_ready(&pod, config);

    let mut exec = reader.exec_with_streams("answer_once", false);
    check_answer(&mut exec);
    exec.expect_exit(4);

    let mut attached = reader.attach(false);
    check_answer(&mut attached);
    // With `stdinOnce`, the input ends when the first client leaves.
    drop(attached);
    assert_eq!(reader.wait(), 3);
    assert_eq!(reader.output("stdout"), "ready\ngot hello\n");
    pod.remove();
}

fn check_answer(stream: &mut Stream) {
    stream.send("hello\n");
    assert_eq!(stream.expect("\n"), "got hello\n");
    assert_eq!(stream.expect_error("\n"), "noted hello\n");
}

fn check_terminals(_: &mut Node, handler: Handler) {
    let pod = run_pod(handler, 1);
    let mut config = pod.container("shell", "use_terminal");
    config.stdin = true;
    config.tty = true;
    let shell = start_ready(&pod, config);

    let mut exec = shell.exec_with_streams("use_terminal", true);
    exec.expect("ready");
    check_conversation(&mut exec);
    exec.expect_exit(5);

    let mut attached = shell.attach(true);
    check_conversation(&mut attached);
    assert_eq!(shell.wait(), 5);
    pod.remove();
}

fn check_conversation(terminal: &mut Stream) {
    // Ctrl-U erases the line so far.
    terminal.send("typo\x15hello\r");
    assert_eq!(terminal.expect("got").matches("hello").count(), 1, "one echo");
    assert_eq!(terminal.expect("\n"), " hello\r\n");
    terminal.resize(50, 132);
    terminal.expect("resized\r\n");
    // Ctrl-C.
    terminal.send("\x03");
}
