//! Compiles groups of system calls into a seccomp filter.
//!
//! Linux runs each new filter once for every system call number, to cache which are always allowed.
//! With the usual linear chain of comparisons that takes milliseconds for each thread, so this
//! filter is a binary search. Linux also compiles the filter, at 2 µs an instruction, so all branches
//! share the two return instructions.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, ENOSYS,
    SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_LOG,
};
use seccompiler::sock_filter as Instruction;

use crate::syscalls::{AUDIT_ARCH, Call, Group};

// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

const ALLOW: Instruction = statement(BPF_RET, SECCOMP_RET_ALLOW);
/// ENOSYS makes libc fall back to an older call, such as from `clone3` to `clone`, whose flags a
/// filter can check.
const DENY: Instruction = statement(BPF_RET, SECCOMP_RET_ERRNO | ENOSYS as u32);
const LOG: Instruction = statement(BPF_RET, SECCOMP_RET_LOG);

static ONLY_LOGS: AtomicBool = AtomicBool::new(false);

/// Makes all later filters of this process allow what they would deny, and have the kernel log it.
pub fn only_log_system_calls() {
    ONLY_LOGS.store(true, Relaxed);
}

fn denial() -> Instruction {
    if ONLY_LOGS.load(Relaxed) { LOG } else { DENY }
}

/// Holds if `arguments[index] & mask == value`.
#[derive(Clone, Copy, PartialEq)]
struct Condition {
    index: u8,
    mask: u32,
    value: u32,
}

/// When a system call is allowed.
#[derive(Clone, PartialEq)]
enum Verdict {
    Always,
    IfAny(Vec<Condition>),
}

const NEVER: Verdict = Verdict::IfAny(Vec::new());

/// A verdict that applies from this system call number up to the next span's.
type Span = (u32, Verdict);

/// Up to this many spans are tried in turn, which takes fewer instructions than a search.
const LINEAR_SPANS: usize = 6;

const fn statement(code: u32, k: u32) -> Instruction {
    Instruction { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: u32) -> Instruction {
    statement(BPF_LD | BPF_ABS, offset)
}

/// An instruction's position, counted from the end of the program.
#[derive(Clone, Copy)]
struct Label(usize);

const DENIED: Label = Label(0);
const ALLOWED: Label = Label(1);

/// Builds a program backwards. Jumps only go forwards, so each target is then already known.
struct Assembler {
    reversed: Vec<Instruction>,
}

impl Assembler {
    fn prepend(&mut self, instruction: Instruction) -> Label {
        self.reversed.push(instruction);
        Label(self.reversed.len() - 1)
    }

    /// How many instructions a jump that is prepended now must skip.
    fn distance(&self, target: Label) -> usize {
        self.reversed.len() - 1 - target.0
    }

    fn jump_if(&mut self, comparison: u32, value: u32, yes: Label, no: Label) -> Label {
        // A conditional jump has 8 bits for each distance, and goes further through a plain jump.
        let [yes, no] = [yes, no].map(|target| match self.distance(target) {
            far @ 254.. => self.prepend(statement(BPF_JMP | BPF_JA, far as u32)),
            _ => target,
        });
        let [jt, jf] = [yes, no].map(|target| self.distance(target) as u8);
        self.prepend(Instruction { jt, jf, ..statement(BPF_JMP | comparison, value) })
    }

    fn verdict(&mut self, verdict: &Verdict) -> Label {
        let Verdict::IfAny(conditions) = verdict else { return ALLOWED };
        let mut next = DENIED;
        // Conditions on the same bits share one load.
        for run in conditions.chunk_by(|one, next| (one.index, one.mask) == (next.index, next.mask))
        {
            for condition in run {
                next = self.jump_if(BPF_JEQ, condition.value, ALLOWED, next);
            }
            if run[0].mask != u32::MAX {
                self.prepend(statement(BPF_ALU | BPF_AND, run[0].mask));
            }
            next = self.prepend(load(ARGUMENTS + 8 * u32::from(run[0].index)));
        }
        next
    }

    fn search(&mut self, spans: &[Span]) -> Label {
        let middle = match spans.len() {
            1 => return self.verdict(&spans[0].1),
            count @ ..=LINEAR_SPANS => count - 1,
            count => count / 2,
        };
        let upper = self.search(&spans[middle..]);
        let lower = self.search(&spans[..middle]);
        self.jump_if(BPF_JGE, spans[middle].0, upper, lower)
    }
}

fn spans(groups: &[&Group]) -> Vec<Span> {
    let pid = std::process::id();
    let mut verdicts = vec![NEVER];
    for call in groups.iter().flat_map(|group| group.calls()) {
        let (number, condition) = match call {
            Call::Any(number) => (number, None),
            Call::If(number, index, mask, value) => {
                (number, Some(Condition { index, mask, value }))
            }
            Call::OnSelf(number) => (number, Some(Condition { index: 0, mask: !0, value: pid })),
        };
        // The last verdict denies all higher numbers.
        verdicts.resize(verdicts.len().max(number as usize + 2), NEVER);
        match (&mut verdicts[number as usize], condition) {
            (Verdict::IfAny(conditions), Some(condition)) => conditions.push(condition),
            (verdict, _) => *verdict = Verdict::Always,
        }
    }
    let mut spans: Vec<Span> = (0..).zip(verdicts).collect();
    spans.dedup_by(|next, span| next.1 == span.1);
    spans
}

fn compile(groups: &[&Group]) -> Vec<Instruction> {
    assemble(&spans(groups))
}

fn assemble(spans: &[Span]) -> Vec<Instruction> {
    let mut assembler = Assembler { reversed: vec![denial(), ALLOW] };
    let start = assembler.search(spans);
    // The load falls through, and a search among one span has no instruction of its own.
    assembler.prepend(statement(BPF_JMP | BPF_JA, assembler.distance(start) as u32));
    let search = assembler.prepend(load(NUMBER));
    assembler.jump_if(BPF_JEQ, AUDIT_ARCH, search, DENIED);
    assembler.prepend(load(ARCHITECTURE));
    assembler.reversed.into_iter().rev().collect()
}

/// Denies the calling thread every system call that is not in `groups`.
pub(crate) fn restrict(groups: &[&Group]) -> io::Result<()> {
    seccompiler::apply_filter(&compile(groups)).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::syscalls::{ALL, BASIC, THREADS};

    /// Interprets a filter on a `seccomp_data`.
    fn allows(program: &[Instruction], data: [u32; 10]) -> bool {
        let mut next = 0;
        let mut value = 0;
        loop {
            let Instruction { code, jt, jf, k } = program[next];
            next += 1;
            match u32::from(code) {
                BPF_RET => return k == SECCOMP_RET_ALLOW,
                code if code == BPF_LD | BPF_ABS => value = data[k as usize / 4],
                code if code == BPF_ALU | BPF_AND => value &= k,
                code if code == BPF_JMP | BPF_JA => next += k as usize,
                code if code == BPF_JMP | BPF_JEQ => {
                    next += usize::from(if value == k { jt } else { jf })
                }
                _ => next += usize::from(if value >= k { jt } else { jf }),
            }
        }
    }

    fn assert_allows_exactly(groups: &[&Group]) {
        const X32_READ: i64 = 1 << 30;
        let pid = std::process::id();
        let program = compile(groups);
        let calls: Vec<_> = groups.iter().flat_map(|group| group.calls()).collect();
        let mut arguments = vec![pid, !0, libc::PROT_EXEC as u32, libc::TIOCSTI as u32];
        for call in &calls {
            if let Call::If(.., value) = call {
                arguments.push(*value);
            }
        }
        for number in (0..500).chain([X32_READ]) {
            for &argument in &arguments {
                let is_listed = calls.iter().any(|call| match *call {
                    Call::Any(listed) => listed == number,
                    Call::If(listed, _, mask, value) => {
                        listed == number && argument & mask == value
                    }
                    Call::OnSelf(listed) => listed == number && argument == pid,
                });
                let mut data = [argument; 10];
                data[0] = number as u32;
                data[1] = AUDIT_ARCH;
                assert_eq!(allows(&program, data), is_listed, "{number} with {argument:#x}");
                data[1] = libc::EM_386.into();
                assert!(!allows(&program, data));
            }
        }
    }

    #[test]
    fn jumps_reach_across_a_long_filter() {
        let verdict = |number: u32| if number % 2 == 1 { Verdict::Always } else { NEVER };
        let program = assemble(&Vec::from_iter((0..=1000).map(|number| (number, verdict(number)))));
        for number in 0..1100 {
            let mut data = [0; 10];
            (data[0], data[1]) = (number, AUDIT_ARCH);
            assert_eq!(allows(&program, data), number < 1000 && number % 2 == 1, "{number}");
        }
    }

    #[test]
    fn a_filter_allows_its_groups_and_nothing_else() {
        for group in ALL {
            assert_allows_exactly(&[group]);
            assert_allows_exactly(&[&BASIC, &THREADS, group]);
        }
        for count in 1..=ALL.len() {
            assert_allows_exactly(&ALL[..count]);
        }
    }
}
