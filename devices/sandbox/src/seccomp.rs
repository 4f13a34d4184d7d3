//! Compiles a list of system calls for seccomp.
//!
//! Linux runs each new filter once for every call that exists, to learn which it always allows. With
//! the usual chain of comparisons that takes milliseconds a thread, so this is a binary search.

use std::collections::BTreeMap;
use std::io;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, ENOSYS,
    SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, c_long,
};
use seccompiler::sock_filter as Instruction;

const X86_64: u32 = 0xc000_003e;
// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

const ALLOW: Instruction = step(BPF_RET, SECCOMP_RET_ALLOW);
/// This error makes the C library try an older call, such as `clone` with its flags in sight.
const DENY: Instruction = step(BPF_RET, SECCOMP_RET_ERRNO | ENOSYS as u32);

#[derive(Clone, Copy)]
pub(super) enum Call {
    Any(c_long),
    /// Only if the low half of an argument, by its index, has a value under a mask.
    If(c_long, u8, u32, u32),
    /// Only with this process's id as the first argument.
    OnSelf(c_long),
}

#[derive(Clone, PartialEq)]
enum Verdict {
    Always,
    /// If any argument has its value under its mask, and so never if there is none.
    If(Vec<(u8, u32, u32)>),
}

const NEVER: Verdict = Verdict::If(Vec::new());

const fn step(code: u32, k: u32) -> Instruction {
    Instruction { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: u32) -> Instruction {
    step(BPF_LD | BPF_ABS, offset)
}

fn skip_if(comparison: u32, value: u32, count: usize) -> Instruction {
    Instruction {
        jt: count.try_into().expect("the lists are short"),
        ..step(BPF_JMP | comparison, value)
    }
}

fn judge(verdict: &Verdict) -> Vec<Instruction> {
    let Verdict::If(conditions) = verdict else { return vec![ALLOW] };
    let mut program = Vec::new();
    for alike in conditions.chunk_by(|one, next| (one.0, one.1) == (next.0, next.1)) {
        let (argument, mask, _) = alike[0];
        program.extend([load(ARGUMENTS + 8 * u32::from(argument)), step(BPF_ALU | BPF_AND, mask)]);
        program.extend(
            alike.iter().zip((0..alike.len()).rev()).map(|(it, left)| skip_if(BPF_JEQ, it.2, left)),
        );
        // The last comparison falls into the permission, or skips it.
        program.last_mut().expect("it has one").jf = 1;
        program.push(ALLOW);
    }
    program.push(DENY);
    program
}

/// Each verdict holds from its number up to the next.
fn search(spans: &[(u32, Verdict)]) -> Vec<Instruction> {
    let (lower @ [_, ..], upper) = spans.split_at(spans.len() / 2) else {
        return judge(&spans[0].1);
    };
    let lower = search(lower);
    [vec![skip_if(BPF_JGE, upper[0].0, lower.len())], lower, search(upper)].concat()
}

fn compile(lists: &[&[Call]]) -> Vec<Instruction> {
    let mut verdicts = BTreeMap::from([(0, NEVER)]);
    for &call in lists.iter().copied().flatten() {
        let (number, condition) = match call {
            Call::Any(number) => (number, None),
            Call::If(number, argument, mask, value) => (number, Some((argument, mask, value))),
            Call::OnSelf(number) => (number, Some((0, !0, std::process::id()))),
        };
        verdicts.entry(number as u32 + 1).or_insert(NEVER);
        match (verdicts.entry(number as u32).or_insert(NEVER), condition) {
            (Verdict::If(conditions), Some(condition)) => conditions.push(condition),
            (verdict, _) => *verdict = Verdict::Always,
        }
    }
    let mut spans = Vec::from_iter(verdicts);
    spans.dedup_by(|next, span| next.1 == span.1);
    [vec![load(ARCHITECTURE), skip_if(BPF_JEQ, X86_64, 1), DENY, load(NUMBER)], search(&spans)]
        .concat()
}

/// Denies the calling thread all other calls.
pub(super) fn restrict(lists: &[&[Call]]) -> io::Result<()> {
    seccompiler::apply_filter(&compile(lists)).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sandbox::Role;

    fn allows(program: &[Instruction], data: [u32; 10]) -> bool {
        let (mut next, mut value) = (0, 0);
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

    #[test]
    fn each_role_gets_its_list_and_nothing_else() {
        use Role::*;
        let (own_id, x32_read) = (std::process::id(), 1 << 30);
        for role in [Plain, Vcpu, Storage, Network, Sockets, Files(Vec::new()), Windows, Control] {
            let (program, calls) = (compile(role.calls()), role.calls().concat());
            let values = calls
                .iter()
                .filter_map(|it| if let Call::If(.., value) = it { Some(*value) } else { None });
            let values: Vec<_> = values.chain([own_id, !0, 4, 0x5412]).collect();
            for (number, argument) in (0..500)
                .chain([x32_read])
                .flat_map(|it| values.iter().map(move |&value| (it, value)))
            {
                let is_listed = calls.iter().any(|call| match *call {
                    Call::Any(it) => it == number,
                    Call::If(it, _, mask, value) => it == number && argument & mask == value,
                    Call::OnSelf(it) => it == number && argument == own_id,
                });
                let mut data = [argument; 10];
                (data[0], data[1]) = (number as u32, X86_64);
                assert_eq!(
                    allows(&program, data),
                    is_listed,
                    "{role:?}: {number} with {argument:#x}"
                );
                data[1] = libc::EM_386.into();
                assert!(!allows(&program, data));
            }
        }
    }
}
