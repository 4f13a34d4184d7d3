//! Compiles `linux.seccomp` into a filter for the guest's kernel.

mod bpf;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
pub use bpf::Instruction;
use bpf::{Abi, Condition, FIRST_PRIVATE_CALL, Rule, Table};
use libc::{
    SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS,
    SECCOMP_RET_KILL_THREAD, SECCOMP_RET_LOG, SECCOMP_RET_TRACE, SECCOMP_RET_TRAP,
};
use serde::{Deserialize, Serialize};

/// In the order of their numbers. The `syscalls` crate lacks them, but no 32-bit program runs without `set_tls`.
const ARM_PRIVATE_CALLS: [&str; 6] =
    ["breakpoint", "cacheflush", "usr26", "usr32", "set_tls", "get_tls"];

pub const ACTIONS: [(&str, u32); 8] = [
    ("SCMP_ACT_KILL_PROCESS", SECCOMP_RET_KILL_PROCESS),
    ("SCMP_ACT_KILL_THREAD", SECCOMP_RET_KILL_THREAD),
    ("SCMP_ACT_KILL", SECCOMP_RET_KILL_THREAD),
    ("SCMP_ACT_TRAP", SECCOMP_RET_TRAP),
    ("SCMP_ACT_ERRNO", SECCOMP_RET_ERRNO),
    ("SCMP_ACT_TRACE", SECCOMP_RET_TRACE),
    ("SCMP_ACT_LOG", SECCOMP_RET_LOG),
    ("SCMP_ACT_ALLOW", SECCOMP_RET_ALLOW),
];
pub const OPERATORS: [(&str, bpf::Operator); 7] = [
    ("SCMP_CMP_EQ", bpf::Operator::Equal),
    ("SCMP_CMP_NE", bpf::Operator::NotEqual),
    ("SCMP_CMP_LT", bpf::Operator::Less),
    ("SCMP_CMP_LE", bpf::Operator::LessOrEqual),
    ("SCMP_CMP_GT", bpf::Operator::Greater),
    ("SCMP_CMP_GE", bpf::Operator::GreaterOrEqual),
    ("SCMP_CMP_MASKED_EQ", bpf::Operator::MaskedEqual),
];
pub const FLAGS: [(&str, u32); 3] = [
    ("SECCOMP_FILTER_FLAG_TSYNC", libc::SECCOMP_FILTER_FLAG_TSYNC as u32),
    ("SECCOMP_FILTER_FLAG_LOG", libc::SECCOMP_FILTER_FLAG_LOG as u32),
    ("SECCOMP_FILTER_FLAG_SPEC_ALLOW", libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW as u32),
];
pub const ARCHITECTURES: [&str; 2] = [Abi::OF_GUESTS[0].name(), Abi::OF_GUESTS[1].name()];
const X32: &str = "SCMP_ARCH_X32";
const RETURN_ENOSYS: u32 = SECCOMP_RET_ERRNO | libc::ENOSYS as u32;

/// The i386 system calls that multiplex others. The first argument selector from the list, counting from 1.
const MULTIPLEXERS: [(&str, &str); 2] = [
    (
        "socketcall",
        "socket bind connect listen accept getsockname getpeername socketpair send recv sendto \
        recvfrom shutdown setsockopt getsockopt sendmsg recvmsg accept4 recvmmsg sendmmsg",
    ),
    (
        "ipc",
        "semop semget semctl semtimedop - - - - - - msgsnd msgrcv msgget msgctl - - - - - - shmat \
        shmdt shmget shmctl",
    ),
];

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Profile {
    default_action: String,
    default_errno_ret: Option<u16>,
    architectures: Vec<String>,
    flags: Vec<String>,
    syscalls: Vec<Entry>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    names: Vec<String>,
    action: String,
    errno_ret: Option<u16>,
    #[serde(default)]
    args: Vec<Argument>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Argument {
    index: u8,
    #[serde(default)]
    value: u64,
    #[serde(default)]
    value_two: u64,
    op: String,
}

fn look_up<T: Copy>(table: &[(&str, T)], kind: &str, wanted: &str) -> Result<T> {
    let found = table.iter().find(|(name, _)| *name == wanted).map(|(_, value)| *value);
    found.with_context(|| {
        format!(
            "the {kind} {wanted:?} is not supported; `ringlet-oci features` lists those that are"
        )
    })
}

fn action(name: &str, errno: Option<u16>) -> Result<u32> {
    match (look_up(&ACTIONS, "action", name)?, errno) {
        (action @ (SECCOMP_RET_ERRNO | SECCOMP_RET_TRACE), _) => {
            Ok(action | errno.map_or(libc::EPERM as u32, u32::from))
        }
        (action, _) => Ok(action),
    }
}

/// Orders actions by precedence: when two filters disagree, Linux takes the stricter action.
fn strictness(action: u32) -> Reverse<i32> {
    Reverse((action & SECCOMP_RET_ACTION_FULL) as i32)
}

impl Entry {
    fn rules(&self) -> Result<Vec<Rule>> {
        let action = action(&self.action, self.errno_ret)?;
        let mut conditions = Vec::<Condition>::new();
        let mut repeats_argument = false;
        for &Argument { index, value, value_two, ref op } in &self.args {
            ensure!(index < 6, "a system call has the arguments 0 to 5, and no argument {index}");
            repeats_argument |= conditions.iter().any(|earlier| earlier.index == index);
            let operator = look_up(&OPERATORS, "operator", op)?;
            conditions.push(Condition { index, operator, value, value_two });
        }
        // As in runc, an entry that names an argument twice matches if any one condition does.
        if repeats_argument {
            let rule_for = |condition| Rule { conditions: vec![condition], action };
            return Ok(conditions.into_iter().map(rule_for).collect());
        }
        Ok(vec![Rule { conditions, action }])
    }
}

/// Orders one system call's rules so that the first match decides. As in runc, the first unconditional
/// rule applies, and a conditional rule overrides it only with a stricter action.
fn prioritize(rules: &mut Vec<Rule>) {
    let unconditional = rules.iter().find(|rule| rule.conditions.is_empty()).cloned();
    let floor = unconditional.as_ref().map(|rule| strictness(rule.action));
    rules.retain(|rule| !rule.conditions.is_empty() && Some(strictness(rule.action)) > floor);
    rules.sort_by_key(|rule| Reverse(strictness(rule.action)));
    rules.extend(unconditional);
}

/// Applies each system call's rules to its multiplexed form too, unless the multiplexer has its own rules.
fn add_multiplexers(calls: &mut BTreeMap<&str, Vec<Rule>>, default: u32) {
    for (multiplexer, names) in MULTIPLEXERS {
        if calls.contains_key(multiplexer) {
            continue;
        }
        let mut derived = Vec::new();
        for (number, name) in (1..).zip(names.split(' ')) {
            let Some(rules) = calls.get(name) else { continue };
            // The real arguments are in memory, which a filter can't read, so take the strictest action.
            let always_matches = rules.iter().any(|rule| rule.conditions.is_empty());
            let outcomes =
                rules.iter().map(|rule| rule.action).chain((!always_matches).then_some(default));
            let action = outcomes.max_by_key(|&action| strictness(action)).unwrap_or(default);
            // The upper bits of ipc's first argument hold a version.
            let operator = bpf::Operator::MaskedEqual;
            let selector = Condition { index: 0, operator, value: 0xffff, value_two: number };
            derived.push(Rule { conditions: vec![selector], action });
        }
        if !derived.is_empty() {
            calls.insert(multiplexer, derived);
        }
    }
}

/// The number of the system call that profiles know by this name, which is libseccomp's.
fn number(abi: Abi, name: &str) -> Option<u32> {
    match (abi, name) {
        (Abi::X86_64, _) => name.parse().ok().map(|call: syscalls::x86_64::Sysno| call.id() as u32),
        (Abi::X86, _) => name.parse().ok().map(|call: syscalls::x86::Sysno| call.id() as u32),
        // The crate has another name for this one.
        (Abi::Aarch64, "newfstatat") => Some(syscalls::aarch64::Sysno::fstatat.id() as u32),
        (Abi::Aarch64, _) => {
            name.parse().ok().map(|call: syscalls::aarch64::Sysno| call.id() as u32)
        }
        (Abi::Arm, _) => match ARM_PRIVATE_CALLS.iter().position(|known| *known == name) {
            Some(index) => Some(FIRST_PRIVATE_CALL + index as u32),
            None => name.parse().ok().map(|call: syscalls::arm::Sysno| call.id() as u32),
        },
    }
}

fn table(abi: Abi, calls: &BTreeMap<&str, Vec<Rule>>, default: u32) -> Table {
    // Skip unknown names, since profiles list the system calls of every architecture.
    let known = calls.iter().filter_map(|(name, rules)| Some((number(abi, name)?, rules.clone())));
    let calls = BTreeMap::from_iter(known);
    // A libc falls back to an older system call only after ENOSYS, so calls that are newer than the
    // profile get that instead of the default's denial.
    let denies = strictness(default) > strictness(SECCOMP_RET_TRACE);
    let newer_syscalls = if denies && !calls.is_empty() { RETURN_ENOSYS } else { default };
    Table { abi, syscalls: calls, default, newer_syscalls }
}

impl Profile {
    /// Returns the filter and the flags to load it with, unless the profile is empty.
    pub fn compile(&self) -> Result<Option<(Vec<Instruction>, u32)>> {
        self.compile_for(Abi::OF_GUESTS)
    }

    fn compile_for(&self, [native, compat]: [Abi; 2]) -> Result<Option<(Vec<Instruction>, u32)>> {
        if self.default_action.is_empty() && self.syscalls.is_empty() {
            return Ok(None);
        }
        let default = action(&self.default_action, self.default_errno_ret)?;
        let mut flags = 0;
        for flag in &self.flags {
            flags |= look_up(&FLAGS, "flag", flag)?;
        }
        if let Some(name) = self.architectures.iter().find(|name| !name.starts_with("SCMP_ARCH_")) {
            bail!("{name:?} is no architecture; write one like {}", native.name());
        }

        let mut calls = BTreeMap::<&str, Vec<Rule>>::new();
        for entry in &self.syscalls {
            let rules = entry.rules()?;
            // As in runc, an entry with the default action is skipped.
            if rules.iter().any(|rule| rule.action != default) {
                for name in &entry.names {
                    calls.entry(name).or_default().extend(rules.iter().cloned());
                }
            }
        }
        calls.values_mut().for_each(prioritize);
        let has = |wanted| self.architectures.iter().any(|name| name == wanted);
        let native = table(native, &calls, default);
        add_multiplexers(&mut calls, default);
        let compat = has(compat.name()).then(|| table(compat, &calls, default));
        // No usual guest kernel enables x32. Where one does, x32 must not bypass the filter.
        let x32 = if has(X32) { RETURN_ENOSYS } else { SECCOMP_RET_KILL_THREAD };
        let program = bpf::assemble(&native, compat.as_ref(), x32);
        let len = program.len();
        let max = libc::BPF_MAXINSNS as usize;
        ensure!(len <= max, "it takes {len} instructions, and Linux allows {max}; shorten it");
        Ok(Some((program, flags)))
    }
}
