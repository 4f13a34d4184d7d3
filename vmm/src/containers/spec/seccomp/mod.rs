//! Compiles `linux.seccomp` into a filter for the guest's kernel.

mod bpf;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
pub use bpf::Instruction;
use bpf::{Abi, Condition, Rule, Table};
use libc::{
    SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS,
    SECCOMP_RET_KILL_THREAD, SECCOMP_RET_LOG, SECCOMP_RET_TRACE, SECCOMP_RET_TRAP,
};
use serde::{Deserialize, Serialize};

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
pub const ARCHITECTURES: [&str; 2] = ["SCMP_ARCH_X86_64", X86];
const X86: &str = "SCMP_ARCH_X86";
const X32: &str = "SCMP_ARCH_X32";
const NOT_IMPLEMENTED: u32 = SECCOMP_RET_ERRNO | libc::ENOSYS as u32;

/// The calls that a 32-bit program can also make through another, by their numbers there from 1.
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

/// Greater for the action that Linux prefers when two filters disagree.
fn strictness(action: u32) -> Reverse<i32> {
    Reverse((action & SECCOMP_RET_ACTION_FULL) as i32)
}

impl Entry {
    fn rules(&self) -> Result<Vec<Rule>> {
        let action = action(&self.action, self.errno_ret)?;
        let (mut conditions, mut repeats) = (Vec::<Condition>::new(), false);
        for &Argument { index, value, value_two, ref op } in &self.args {
            ensure!(index < 6, "a system call has the arguments 0 to 5, and no argument {index}");
            repeats |= conditions.iter().any(|earlier| earlier.index == index);
            let operator = look_up(&OPERATORS, "operator", op)?;
            conditions.push(Condition { index, operator, value, value_two });
        }
        // As in runc, an entry that names an argument twice matches if any one condition does.
        Ok(match repeats {
            true => {
                conditions.into_iter().map(|one| Rule { conditions: vec![one], action }).collect()
            }
            false => vec![Rule { conditions, action }],
        })
    }
}

/// Orders the rules for one call so that the first match decides. Of those without conditions the
/// first holds, as in runc, and only a stricter one can make an exception to it.
fn prioritize(rules: &mut Vec<Rule>) {
    let general = rules.iter().find(|rule| rule.conditions.is_empty()).cloned();
    let least = general.as_ref().map(|rule| strictness(rule.action));
    rules.retain(|rule| !rule.conditions.is_empty() && Some(strictness(rule.action)) > least);
    rules.sort_by_key(|rule| Reverse(strictness(rule.action)));
    rules.extend(general);
}

/// Extends the rules for each call to its form through a multiplexer, unless that has its own.
fn add_multiplexers(calls: &mut BTreeMap<&str, Vec<Rule>>, default: u32) {
    for (multiplexer, names) in MULTIPLEXERS {
        if calls.contains_key(multiplexer) {
            continue;
        }
        let mut derived = Vec::new();
        for (number, name) in (1..).zip(names.split(' ')) {
            let Some(rules) = calls.get(name) else { continue };
            // The arguments are in memory, where no filter sees them, so the strictest outcome holds.
            let is_total = rules.iter().any(|rule| rule.conditions.is_empty());
            let outcomes =
                rules.iter().map(|rule| rule.action).chain((!is_total).then_some(default));
            let action = outcomes.max_by_key(|&action| strictness(action)).unwrap_or(default);
            // The upper bits of ipc's first argument hold a version.
            let operator = bpf::Operator::MaskedEqual;
            let selects = Condition { index: 0, operator, value: 0xffff, value_two: number };
            derived.push(Rule { conditions: vec![selects], action });
        }
        if !derived.is_empty() {
            calls.insert(multiplexer, derived);
        }
    }
}

fn table(abi: Abi, calls: &BTreeMap<&str, Vec<Rule>>, default: u32) -> Table {
    let number = |name: &str| match abi {
        Abi::X86_64 => name.parse().ok().map(|call: syscalls::x86_64::Sysno| call.id() as u32),
        Abi::X86 => name.parse().ok().map(|call: syscalls::x86::Sysno| call.id() as u32),
    };
    // Profiles name the calls of every architecture.
    let known = calls.iter().filter_map(|(name, rules)| Some((number(name)?, rules.clone())));
    let calls = BTreeMap::from_iter(known);
    // A C library falls back from a call that is newer than the profile only after ENOSYS.
    let denies = strictness(default) > strictness(SECCOMP_RET_TRACE);
    let newer = if denies && !calls.is_empty() { NOT_IMPLEMENTED } else { default };
    Table { calls, default, newer }
}

impl Profile {
    /// Returns the filter and the flags to load it with, unless the profile is empty.
    pub fn compile(&self) -> Result<Option<(Vec<Instruction>, u32)>> {
        if self.default_action.is_empty() && self.syscalls.is_empty() {
            return Ok(None);
        }
        let default = action(&self.default_action, self.default_errno_ret)?;
        let mut flags = 0;
        for flag in &self.flags {
            flags |= look_up(&FLAGS, "flag", flag)?;
        }
        if let Some(name) = self.architectures.iter().find(|name| !name.starts_with("SCMP_ARCH_")) {
            bail!("{name:?} is no architecture; write one like {X86}");
        }

        let mut calls = BTreeMap::<&str, Vec<Rule>>::new();
        for entry in &self.syscalls {
            let rules = entry.rules()?;
            // As in runc, an entry that repeats the default says nothing.
            if rules.iter().any(|rule| rule.action != default) {
                for name in &entry.names {
                    calls.entry(name).or_default().extend(rules.iter().cloned());
                }
            }
        }
        calls.values_mut().for_each(prioritize);
        let has = |wanted| self.architectures.iter().any(|name| name == wanted);
        let native = table(Abi::X86_64, &calls, default);
        add_multiplexers(&mut calls, default);
        let x86 = has(X86).then(|| table(Abi::X86, &calls, default));
        // No guest kernel has x32 turned on, and one that did must not be a way around the filter.
        let x32 = if has(X32) { NOT_IMPLEMENTED } else { SECCOMP_RET_KILL_THREAD };
        let program = bpf::assemble(&native, x86.as_ref(), x32);
        let (len, most) = (program.len(), libc::BPF_MAXINSNS as usize);
        ensure!(len <= most, "it takes {len} instructions, and Linux allows {most}; shorten it");
        Ok(Some((program, flags)))
    }
}
