//! A container of a pod.

use std::fs;

use crate::messages::*;
use crate::pod::script_command;
use crate::{Limits, Stream, grpc, wait_for};

/// The seconds after which containerd kills a process. It is less than a call may take.
const PATIENCE: i64 = 100;

/// A container that was created.
pub struct Container {
    pub(crate) id: Id,
    /// The file to which containerd writes the output. Each line there has a time, the name of the
    /// stream, a flag that says whether the line is complete, and the text.
    pub log: String,
}

impl Container {
    /// The id that containerd gave it.
    pub fn id(&self) -> &str {
        &self.id.id
    }

    /// Starts the container, or returns containerd's error.
    pub fn try_start(&self) -> Result<(), String> {
        grpc::try_call("RuntimeService/StartContainer", &self.id)
    }

    /// The container's state, and how it ended.
    #[track_caller]
    pub fn status(&self) -> ContainerStatus {
        grpc::call::<ContainerStatusResponse>("ContainerStatus", &self.id).status
    }

    /// What the container uses.
    #[track_caller]
    pub fn stats(&self) -> ContainerStats {
        grpc::call::<ContainerStatsResponse>("ContainerStats", &self.id).stats
    }

    /// What the log has of `stdout` or `stderr`.
    pub fn output(&self, stream: &str) -> String {
        let mut output = String::new();
        for line in fs::read_to_string(&self.log).unwrap().lines() {
            if let [_time, name, flag, text] = Vec::from_iter(line.splitn(4, ' '))[..]
                && name == stream
            {
                output += text;
                output += if flag == "F" { "\n" } else { "" };
            }
        }
        output
    }

    /// Waits until standard output is `expected`, or can no longer become that.
    #[track_caller]
    pub fn expect_output(&self, expected: &str) {
        let output = wait_for(|| {
            let status = self.status();
            let output = self.output("stdout");
            let is_behind = output != expected && expected.starts_with(&output);
            if is_behind && status.state() == ContainerState::Running {
                return Err(format!("no {expected:?} in {}", self.describe()));
            }
            Ok(output)
        });
        assert_eq!(output, expected, "{}", self.describe());
    }

    /// Waits until the container has ended, and returns its exit code.
    #[track_caller]
    pub fn wait(&self) -> i32 {
        wait_for(|| match self.status() {
            status if status.state() == ContainerState::Exited => Ok(status.exit_code),
            _ => Err(format!("no exit of {}", self.describe())),
        })
    }

    /// The status and the log, for a failure's message.
    pub fn describe(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        format!("{}, {:?}\n{log}", self.log, self.status())
    }

    /// Gives the words of `line` to the image's script, as a probe does.
    #[track_caller]
    pub fn exec(&self, line: &str) -> ExecSyncResponse {
        let request = ExecSyncRequest {
            container_id: self.id().into(),
            cmd: script_command(line),
            timeout: PATIENCE,
        };
        grpc::call("ExecSync", &request)
    }

    /// Like [`exec`](Self::exec), as `kubectl exec --stdin` does.
    #[track_caller]
    pub fn exec_with_streams(&self, line: &str, tty: bool) -> Stream {
        let request = ExecRequest {
            container_id: self.id().into(),
            cmd: script_command(line),
            tty,
            stdin: true,
            stdout: true,
            stderr: !tty,
        };
        Stream::to_process(&grpc::call("Exec", &request))
    }

    /// Connects to the container's own process, as `kubectl attach --stdin` does.
    #[track_caller]
    pub fn attach(&self, tty: bool) -> Stream {
        let container_id = self.id().into();
        let request = AttachRequest { container_id, tty, stdin: true, stdout: true, stderr: !tty };
        Stream::to_process(&grpc::call("Attach", &request))
    }

    /// Changes the limits of the running container.
    #[track_caller]
    pub fn update(&self, limits: Limits) {
        let request = UpdateContainerResourcesRequest {
            container_id: self.id().into(),
            linux: limits.of_container(),
        };
        grpc::call("UpdateContainerResources", &request)
    }

    /// Sends SIGTERM, and returns the exit code.
    #[track_caller]
    pub fn stop(&self) -> i32 {
        let request = StopContainerRequest { container_id: self.id().into(), timeout: PATIENCE };
        grpc::call::<()>("StopContainer", &request);
        self.wait()
    }

    /// Removes the container, and leaves its log.
    #[track_caller]
    pub fn remove(self) {
        grpc::call("RemoveContainer", &self.id)
    }
}
