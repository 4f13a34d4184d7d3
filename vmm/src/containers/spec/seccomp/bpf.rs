//! Classic BPF for a seccomp filter. seccompiler's filters have one action and one ABI each.

use std::collections::BTreeMap;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, BPF_W,
    SECCOMP_RET_KILL_THREAD,
};

/// The bytes of a `struct sock_filter`.
pub type Instruction = [u8; 8];

// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;
/// An x32 program's calls have this bit in their numbers.
const X32_BIT: u32 = 1 << 30;

/// The values are Linux's `AUDIT_ARCH_*`.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum Abi {
    X86_64 = 0xc000_003e,
    X86 = 0x4000_0003,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operator {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    /// In the bits of `value`, the argument equals `value_two`.
    MaskedEqual,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Condition {
    pub index: u8,
    pub operator: Operator,
    pub value: u64,
    pub value_two: u64,
}

/// An action, for the calls that meet all of the conditions. There are six at most.
#[derive(Clone, PartialEq)]
pub struct Rule {
    pub conditions: Vec<Condition>,
    pub action: u32,
}

/// What happens to the calls of one ABI.
pub struct Table {
    /// By number. The first rule that matches decides.
    pub calls: BTreeMap<u32, Vec<Rule>>,
    pub default: u32,
    /// The action for numbers above all of those.
    pub newer: u32,
}

fn encode(code: u32, if_true: u8, if_false: u8, operand: u32) -> Instruction {
    let [a, b, c, d] = operand.to_le_bytes();
    [code as u8, 0, if_true, if_false, a, b, c, d]
}

fn load(offset: u32) -> Instruction {
    encode(BPF_LD | BPF_W | BPF_ABS, 0, 0, offset)
}

fn finish(action: u32) -> Instruction {
    encode(BPF_RET, 0, 0, action)
}

/// Runs `body`, which must end the filter, if comparing with `operand` gives `outcome`.
fn when(test: u32, operand: u32, outcome: bool, body: Vec<Instruction>) -> Vec<Instruction> {
    let branch = |enter, skip| match outcome {
        true => encode(BPF_JMP | test, enter, skip, operand),
        false => encode(BPF_JMP | test, skip, enter, operand),
    };
    // A conditional jump has only eight bits.
    let head = match u8::try_from(body.len()) {
        Ok(len) => vec![branch(0, len)],
        Err(_) => vec![branch(1, 0), encode(BPF_JMP | BPF_JA, 0, 0, body.len() as u32)],
    };
    [head, body].concat()
}

impl Condition {
    /// Goes on if the condition holds, and otherwise skips `rest` instructions more.
    fn assemble(&self, abi: Abi, rest: u8) -> Vec<Instruction> {
        let (test, is_negated) = match self.operator {
            Operator::Equal | Operator::MaskedEqual => (BPF_JEQ, false),
            Operator::NotEqual => (BPF_JEQ, true),
            Operator::Greater => (BPF_JGT, false),
            Operator::LessOrEqual => (BPF_JGT, true),
            Operator::GreaterOrEqual => (BPF_JGE, false),
            Operator::Less => (BPF_JGE, true),
        };
        let (yes, no) = if is_negated { (rest, 0) } else { (0, rest) };
        let is_masked = self.operator == Operator::MaskedEqual;
        let wanted = if is_masked { self.value_two & self.value } else { self.value };
        let load_half = |half: u32| {
            let mask = encode(BPF_ALU | BPF_AND, 0, 0, (self.value >> (32 * half)) as u32);
            let word = load(ARGUMENTS + 8 * u32::from(self.index) + 4 * half);
            if is_masked { vec![word, mask] } else { vec![word] }
        };

        let mut lower = load_half(0);
        lower.push(encode(BPF_JMP | test, yes, no, wanted as u32));
        if abi == Abi::X86 {
            return lower;
        }
        // The upper half decides, unless it is equal.
        let (mut upper, high, len) = (load_half(1), (wanted >> 32) as u32, lower.len() as u8);
        if test != BPF_JEQ {
            upper.push(encode(BPF_JMP | BPF_JGT, 1 + len + yes, 0, high));
        }
        upper.push(encode(BPF_JMP | BPF_JEQ, 0, len + no, high));
        [upper, lower].concat()
    }
}

impl Table {
    fn decide(&self, abi: Abi, rules: &[Rule]) -> Vec<Instruction> {
        let mut program = Vec::new();
        for Rule { conditions, action } in rules {
            let mut rest = vec![finish(*action)];
            for condition in conditions.iter().rev() {
                rest = [condition.assemble(abi, rest.len() as u8), rest].concat();
            }
            program.extend(rest);
        }
        if rules.last().is_none_or(|rule| !rule.conditions.is_empty()) {
            program.push(finish(self.default));
        }
        program
    }

    /// The call's number must be loaded.
    fn assemble(&self, abi: Abi) -> Vec<Instruction> {
        // Runs of numbers that have the same rules, each by its last number.
        let mut runs = Vec::<(u32, &[Rule])>::new();
        for number in self.calls.keys().last().into_iter().flat_map(|&last| 0..=last) {
            let rules = self.calls.get(&number).map_or(&[][..], Vec::as_slice);
            runs.pop_if(|(_, earlier)| *earlier == rules);
            runs.push((number, rules));
        }
        let check = |(last, rules)| when(BPF_JGT, last, false, self.decide(abi, rules));
        runs.into_iter().flat_map(check).chain([finish(self.newer)]).collect()
    }
}

/// A call through an ABI that has no table kills its thread. `x32` is the action for all of that ABI's.
pub fn assemble(native: &Table, x86: Option<&Table>, x32: u32) -> Vec<Instruction> {
    // A tracer skips a call by making its number -1.
    let x32 = [when(BPF_JEQ, !0, true, vec![finish(native.newer)]), vec![finish(x32)]].concat();
    let body =
        [vec![load(NUMBER)], when(BPF_JGE, X32_BIT, true, x32), native.assemble(Abi::X86_64)];
    let mut program = vec![load(ARCHITECTURE)];
    program.extend(when(BPF_JEQ, Abi::X86_64 as u32, true, body.concat()));
    if let Some(table) = x86 {
        let body = [vec![load(NUMBER)], table.assemble(Abi::X86)];
        program.extend(when(BPF_JEQ, Abi::X86 as u32, true, body.concat()));
    }
    program.push(finish(SECCOMP_RET_KILL_THREAD));
    program
}
