//! Compiles groups of system calls into a seccomp filter.
//!
//! Linux runs each new filter once for every system call number, to cache which are always allowed.
//! With the usual linear chain of comparisons that takes milliseconds for each thread, so this
//! filter is a binary search.

use std::collections::BTreeMap;
use std::io;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, ENOSYS,
    SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO,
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

const fn statement(code: u32, k: u32) -> Instruction {
    Instruction { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: u32) -> Instruction {
    statement(BPF_LD | BPF_ABS, offset)
}

fn skip_if(comparison: u32, value: u32, count: usize) -> Instruction {
    Instruction {
        jt: count.try_into().expect("the tables are short"),
        ..statement(BPF_JMP | comparison, value)
    }
}

fn compile_verdict(verdict: &Verdict) -> Vec<Instruction> {
    let Verdict::IfAny(conditions) = verdict else { return vec![ALLOW] };
    let mut program = Vec::new();
    // Conditions on the same bits share one load.
    for run in conditions.chunk_by(|one, next| one.index == next.index && one.mask == next.mask) {
        program.push(load(ARGUMENTS + 8 * u32::from(run[0].index)));
        program.push(statement(BPF_ALU | BPF_AND, run[0].mask));
        for (position, condition) in run.iter().enumerate() {
            program.push(skip_if(BPF_JEQ, condition.value, run.len() - 1 - position));
        }
        // If the last comparison fails too, it jumps over the `ALLOW`.
        program.last_mut().expect("a run is not empty").jf = 1;
        program.push(ALLOW);
    }
    program.push(DENY);
    program
}

/// Each of the sorted `spans` applies from its system call number up to the next span's.
fn compile_search(spans: &[(u32, Verdict)]) -> Vec<Instruction> {
    if let [(_, verdict)] = spans {
        return compile_verdict(verdict);
    }
    let (lower, upper) = spans.split_at(spans.len() / 2);
    let lower = compile_search(lower);
    [vec![skip_if(BPF_JGE, upper[0].0, lower.len())], lower, compile_search(upper)].concat()
}

fn compile(groups: &[&Group]) -> Vec<Instruction> {
    let mut verdicts = BTreeMap::from([(0, NEVER)]);
    for call in groups.iter().flat_map(|group| group.calls()) {
        let (number, condition) = match call {
            Call::Any(number) => (number, None),
            Call::If(number, index, mask, value) => {
                (number, Some(Condition { index, mask, value }))
            }
            Call::OnSelf(number) => {
                (number, Some(Condition { index: 0, mask: !0, value: std::process::id() }))
            }
        };
        verdicts.entry(number as u32 + 1).or_insert(NEVER);
        match (verdicts.entry(number as u32).or_insert(NEVER), condition) {
            (Verdict::IfAny(conditions), Some(condition)) => conditions.push(condition),
            (verdict, _) => *verdict = Verdict::Always,
        }
    }
    let mut spans = Vec::from_iter(verdicts);
    spans.dedup_by(|next, span| next.1 == span.1);
    let prologue = vec![load(ARCHITECTURE), skip_if(BPF_JEQ, AUDIT_ARCH, 1), DENY, load(NUMBER)];
    [prologue, compile_search(&spans)].concat()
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
