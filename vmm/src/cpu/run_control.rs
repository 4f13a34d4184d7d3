//! Pauses, resumes and stops vCPUs. Each vCPU takes a permit before each `KVM_RUN`.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

#[derive(Clone, Copy, Default, PartialEq)]
enum Command {
    #[default]
    Run,
    Pause,
    Stop,
}

#[derive(Default)]
struct State {
    command: Command,
    /// How many permits are out.
    running: usize,
    holds: usize,
    pauses: u64,
    /// The vCPUs that are not plugged.
    absent: BTreeSet<u8>,
}

/// A pause waits only for the vCPUs that are in `KVM_RUN`. A vCPU that is blocked in a device, such
/// as a serial port that nobody reads, delays no pause, and stops when it asks for its next permit.
#[derive(Default)]
pub struct RunControl {
    state: Mutex<State>,
    changed: Condvar,
}

/// The right to run guest code, until this is dropped.
pub struct RunPermit<'a> {
    control: &'a RunControl,
    /// How often the vCPUs have been paused.
    pub pauses: u64,
}

/// Withholds all permits until this is dropped, even from vCPUs that are told to run.
pub struct Hold(Arc<RunControl>);

impl RunControl {
    pub fn hold(self: &Arc<Self>) -> Hold {
        self.state.lock().holds += 1;
        Hold(self.clone())
    }

    /// An absent vCPU gets no further permit. Returns whether this is a change.
    pub fn set_present(&self, vcpu: u8, is_present: bool) -> bool {
        let absent = &mut self.state.lock().absent;
        self.changed.notify_all();
        if is_present { absent.remove(&vcpu) } else { absent.insert(vcpu) }
    }

    pub fn is_present(&self, vcpu: u8) -> bool {
        !self.state.lock().absent.contains(&vcpu)
    }

    /// Waits until `vcpu` is present and no pause lasts. Returns `None` if it must stop.
    pub fn permit(&self, vcpu: u8) -> Option<RunPermit<'_>> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| match state.command {
            Command::Run => state.holds > 0 || state.absent.contains(&vcpu),
            Command::Pause => true,
            Command::Stop => false,
        });
        (state.command == Command::Run).then(|| {
            state.running += 1;
            RunPermit { control: self, pauses: state.pauses }
        })
    }

    /// Returns once every vCPU has left `KVM_RUN`, which `kick` must make them do.
    pub fn pause(&self, kick: impl FnOnce()) {
        let mut state = self.state.lock();
        state.command = Command::Pause;
        state.pauses += 1;
        kick();
        self.changed.wait_while(&mut state, |state| state.running > 0);
    }

    pub fn resume(&self) {
        self.set_command(Command::Run);
    }

    pub fn stop(&self) {
        self.set_command(Command::Stop);
    }

    fn set_command(&self, command: Command) {
        self.state.lock().command = command;
        self.changed.notify_all();
    }
}

impl Drop for RunPermit<'_> {
    fn drop(&mut self) {
        let mut state = self.control.state.lock();
        state.running -= 1;
        if state.running == 0 && state.command == Command::Pause {
            self.control.changed.notify_all();
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.state.lock().holds -= 1;
        self.0.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
    use std::thread;

    use super::*;

    #[test]
    fn nothing_runs_during_a_pause() {
        let control = RunControl::default();
        let steps = AtomicU64::new(0);
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    while let Some(_permit) = control.permit(0) {
                        thread::yield_now();
                        steps.fetch_add(1, SeqCst);
                    }
                });
            }
            let moved = (0..200).any(|_| {
                let before = steps.load(SeqCst);
                control.resume();
                while steps.load(SeqCst) == before {
                    thread::yield_now();
                }
                control.pause(|| ());
                let at_pause = steps.load(SeqCst);
                (0..10).for_each(|_| thread::yield_now());
                steps.load(SeqCst) != at_pause
            });
            control.stop();
            assert!(!moved);
        });
    }
}
