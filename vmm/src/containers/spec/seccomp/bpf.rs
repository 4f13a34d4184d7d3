//! Assembles a seccomp filter in classic BPF. The seccompiler crate can't, since each of its filters
//! has one action and one ABI.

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
/// The x32 ABI sets this bit in its system call numbers.
const X32_BIT: u32 = 1 << 30;
/// 32-bit Arm has a few system calls of its own from this number on, far above the ordinary ones.
pub const FIRST_PRIVATE_CALL: u32 = 0xf_0001;

/// The values are Linux's `AUDIT_ARCH_*`.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum Abi {
    X86_64 = 0xc000_003e,
    X86 = 0x4000_0003,
    Aarch64 = 0xc000_00b7,
    Arm = 0x4000_0028,
}

impl Abi {
    /// The 64-bit and the 32-bit ABI of this host's guests.
    pub const OF_GUESTS: [Self; 2] = if cfg!(target_arch = "aarch64") {
        [Self::Aarch64, Self::Arm]
    } else {
        [Self::X86_64, Self::X86]
    };

    /// As in a profile.
    pub const fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "SCMP_ARCH_X86_64",
            Self::X86 => "SCMP_ARCH_X86",
            Self::Aarch64 => "SCMP_ARCH_AARCH64",
            Self::Arm => "SCMP_ARCH_ARM",
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operator {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    /// The argument equals `value_two` in the bits of the mask `value`.
    MaskedEqual,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Condition {
    pub index: u8,
    pub operator: Operator,
    pub value: u64,
    pub value_two: u64,
}

/// The action for system calls that meet all the conditions, of which there are at most six.
#[derive(Clone, PartialEq)]
pub struct Rule {
    pub conditions: Vec<Condition>,
    pub action: u32,
}

/// The rules for one ABI.
pub struct Table {
    pub abi: Abi,
    /// The rules by system call number. The first rule that matches decides.
    pub syscalls: BTreeMap<u32, Vec<Rule>>,
    pub default: u32,
    /// The action for numbers above the highest ordinary call in `syscalls`.
    pub newer_syscalls: u32,
}

fn encode(code: u32, if_true: u8, if_false: u8, operand: u32) -> Instruction {
    let [a, b, c, d] = operand.to_le_bytes();
    [code as u8, 0, if_true, if_false, a, b, c, d]
}

fn load(offset: u32) -> Instruction {
    encode(BPF_LD | BPF_W | BPF_ABS, 0, 0, offset)
}

fn ret(action: u32) -> Instruction {
    encode(BPF_RET, 0, 0, action)
}

/// Runs `body` if the `test` of the accumulator against `operand` gives `outcome`, and skips it otherwise.
/// Every path through `body` must return.
fn when(test: u32, operand: u32, outcome: bool, body: Vec<Instruction>) -> Vec<Instruction> {
    let branch = |enter, skip| {
        let (if_true, if_false) = if outcome { (enter, skip) } else { (skip, enter) };
        encode(BPF_JMP | test, if_true, if_false, operand)
    };
    // The offset of a conditional jump has only eight bits.
    let head = match u8::try_from(body.len()) {
        Ok(len) => vec![branch(0, len)],
        Err(_) => vec![branch(1, 0), encode(BPF_JMP | BPF_JA, 0, 0, body.len() as u32)],
    };
    [head, body].concat()
}

impl Condition {
    /// The code falls through if the condition holds, and otherwise skips the next `rest` instructions.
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
        if matches!(abi, Abi::X86 | Abi::Arm) {
            return lower;
        }
        // The upper half decides, unless it is equal.
        let mut upper = load_half(1);
        let high = (wanted >> 32) as u32;
        let len = lower.len() as u8;
        if test != BPF_JEQ {
            upper.push(encode(BPF_JMP | BPF_JGT, 1 + len + yes, 0, high));
        }
        upper.push(encode(BPF_JMP | BPF_JEQ, 0, len + no, high));
        [upper, lower].concat()
    }
}

impl Table {
    fn assemble_rules(&self, rules: &[Rule]) -> Vec<Instruction> {
        let mut program = Vec::new();
        for Rule { conditions, action } in rules {
            let mut rest = vec![ret(*action)];
            for condition in conditions.iter().rev() {
                rest = [condition.assemble(self.abi, rest.len() as u8), rest].concat();
            }
            program.extend(rest);
        }
        if rules.last().is_none_or(|rule| !rule.conditions.is_empty()) {
            program.push(ret(self.default));
        }
        program
    }

    /// The code expects the system call number in the accumulator.
    fn assemble(&self) -> Vec<Instruction> {
        // Consecutive numbers with the same rules share one check, for the last number of their run.
        let mut runs = Vec::<(u32, &[Rule])>::new();
        let end = self.syscalls.range(..FIRST_PRIVATE_CALL).last().map_or(0, |(last, _)| last + 1);
        for number in 0..end {
            let rules = self.syscalls.get(&number).map_or(&[][..], Vec::as_slice);
            runs.pop_if(|(_, earlier)| *earlier == rules);
            runs.push((number, rules));
        }
        let mut program = Vec::new();
        for (last, rules) in runs {
            program.extend(when(BPF_JGT, last, false, self.assemble_rules(rules)));
        }
        for (&number, rules) in self.syscalls.range(FIRST_PRIVATE_CALL..) {
            program.extend(when(BPF_JEQ, number, true, self.assemble_rules(rules)));
        }
        program.push(ret(self.newer_syscalls));
        program
    }
}

/// `x32` is the action for every system call of the x32 ABI. A call through any other ABI that has no
/// table kills its thread.
pub fn assemble(native: &Table, compat: Option<&Table>, x32: u32) -> Vec<Instruction> {
    // A tracer skips a system call by setting its number to -1, which has the x32 bit too.
    let x32 = [when(BPF_JEQ, !0, true, vec![ret(native.newer_syscalls)]), vec![ret(x32)]].concat();
    let x32 =
        if native.abi == Abi::X86_64 { when(BPF_JGE, X32_BIT, true, x32) } else { Vec::new() };
    let body = [vec![load(NUMBER)], x32, native.assemble()];
    let mut program = vec![load(ARCHITECTURE)];
    program.extend(when(BPF_JEQ, native.abi as u32, true, body.concat()));
    if let Some(table) = compat {
        let body = [vec![load(NUMBER)], table.assemble()];
        program.extend(when(BPF_JEQ, table.abi as u32, true, body.concat()));
    }
    program.push(ret(SECCOMP_RET_KILL_THREAD));
    // For the fuzzer. The guest's kernel makes the same check.
    debug_assert!(jumps_are_in_bounds(&program));
    program
}

fn jumps_are_in_bounds(program: &[Instruction]) -> bool {
    program.iter().enumerate().all(|(index, &[code, _, if_true, if_false, operand @ ..])| {
        let skipped = match u32::from(code) {
            BPF_RET => return true,
            code if code == BPF_JMP | BPF_JA => u32::from_le_bytes(operand) as usize,
            _ => if_true.max(if_false).into(),
        };
        index + 1 + skipped < program.len()
    })
}
