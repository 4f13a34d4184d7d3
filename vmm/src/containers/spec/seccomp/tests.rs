use serde_json::{Value, json};

use super::*;

const X86: &str = Abi::X86.name();
const DENIED: u32 = SECCOMP_RET_ERRNO | libc::EPERM as u32;

fn compile(profile: Value) -> Result<Vec<Instruction>> {
    Ok(Profile::deserialize(profile)?.compile_for([Abi::X86_64, Abi::X86])?.unwrap().0)
}

/// Interprets a filter as Linux would. `argument` is both the first and the sixth argument of the call.
fn run(program: &[Instruction], abi: Abi, number: u32, argument: u64) -> u32 {
    let mut words = [0; 16];
    words[..2].copy_from_slice(&[number, abi as u32]);
    for index in [4, 14] {
        words[index..][..2].copy_from_slice(&[argument as u32, (argument >> 32) as u32]);
    }
    let mut next = 0;
    let mut accumulator = 0;
    loop {
        let [code, _, if_true, if_false, operand @ ..] = program[next];
        let operand = u32::from_le_bytes(operand);
        let skip = |holds| usize::from(if holds { if_true } else { if_false });
        next += 1;
        match code {
            0x20 => accumulator = words[operand as usize / 4],
            0x54 => accumulator &= operand,
            0x05 => next += operand as usize,
            0x15 => next += skip(accumulator == operand),
            0x25 => next += skip(accumulator > operand),
            0x35 => next += skip(accumulator >= operand),
            0x06 => return operand,
            other => panic!("the opcode {other:#x}"),
        }
    }
}

#[test]
fn each_operator_compares_all_the_bits_that_its_abi_has() {
    let edges = [0, 1, 0xffff_ffff, 1 << 32, (1 << 32) + 1, 2 << 32, u64::MAX - 1, u64::MAX];
    let pairs = edges.into_iter().flat_map(|value| edges.map(|argument| (value, argument)));
    for ((value, argument), (op, _)) in pairs.flat_map(|pair| OPERATORS.map(|op| (pair, op))) {
        let args = json!([
            { "index": 5, "op": op, "value": value, "valueTwo": 1 },
            { "index": 1, "op": "SCMP_CMP_EQ" },
        ]);
        let entry = json!({ "names": ["kill"], "action": "SCMP_ACT_ERRNO", "args": args });
        let profile = json!({ "defaultAction": "SCMP_ACT_ALLOW", "architectures": [X86], "syscalls": [entry] });
        let program = compile(profile).unwrap();
        for (abi, number, bits) in [(Abi::X86_64, 62, u64::MAX), (Abi::X86, 37, 0xffff_ffff)] {
            let left = argument & bits;
            let right = value & bits;
            let holds = match &op["SCMP_CMP_".len()..] {
                "EQ" => left == right,
                "NE" => left != right,
                "LT" => left < right,
                "LE" => left <= right,
                "GT" => left > right,
                "GE" => left >= right,
                _ => left & right == 1 & right,
            };
            let expected = if holds { DENIED } else { SECCOMP_RET_ALLOW };
            assert_eq!(run(&program, abi, number, argument), expected, "{argument} {op} {value}");
            assert_eq!(run(&program, abi, number - 1, argument), SECCOMP_RET_ALLOW);
        }
    }
}

#[test]
fn no_other_abi_is_a_way_around_a_rule() {
    let inet = json!([{ "index": 0, "op": "SCMP_CMP_EQ", "value": 2 }]);
    let entries = json!([
        { "names": ["mkdir", "shmget", "of_another_architecture"], "action": "SCMP_ACT_ERRNO" },
        { "names": ["socket"], "action": "SCMP_ACT_ERRNO", "args": inet },
    ]);
    let mut profile = json!({ "defaultAction": "SCMP_ACT_ALLOW", "syscalls": entries });
    let program = compile(profile.clone()).unwrap();
    assert_eq!(run(&program, Abi::X86, 39, 0), SECCOMP_RET_KILL_THREAD);
    assert_eq!(run(&program, Abi::X86_64, 83 | 1 << 30, 0), SECCOMP_RET_KILL_THREAD);

    profile["architectures"] = json!([X86, X32]);
    let program = compile(profile).unwrap();
    assert_eq!(run(&program, Abi::X86_64, 83 | 1 << 30, 0), RETURN_ENOSYS);
    // mkdir, socketcall for socket and for bind, and ipc for shmget and for shmat.
    let calls = [(39, 0), (102, 1), (102, 2), (117, 23 | 1 << 16), (117, 21)];
    let is_denied = calls.map(|(number, first)| run(&program, Abi::X86, number, first) == DENIED);
    assert_eq!(is_denied, [true, true, false, true, false]);
}

#[test]
fn overlapping_rules_and_newer_calls_get_the_right_action() {
    let is = |value| json!({ "index": 0, "op": "SCMP_CMP_EQ", "value": value });
    // Every second system call, so that the jump over their rules needs more than eight bits.
    let many = syscalls::x86_64::Sysno::iter().filter(|call| call.id() % 2 == 1 && call.id() < 330);
    let entries = json!([
        { "names": Vec::from_iter(many.map(|call| call.name())), "action": "SCMP_ACT_ALLOW" },
        { "names": ["write"], "action": "SCMP_ACT_KILL" },
        { "names": ["write"], "action": "SCMP_ACT_TRAP", "args": [is(7), is(8)] },
    ]);
    let profile =
        json!({ "defaultAction": "SCMP_ACT_ERRNO", "architectures": [X86], "syscalls": entries });
    let program = compile(profile).unwrap();
    for (abi, number, first, expected) in [
        (Abi::X86_64, 1, 6, SECCOMP_RET_ALLOW),
        (Abi::X86_64, 1, 7, SECCOMP_RET_TRAP),
        (Abi::X86, 4, 8, SECCOMP_RET_TRAP),
        (Abi::X86_64, 328, 0, DENIED),
        (Abi::X86_64, 329, 0, SECCOMP_RET_ALLOW),
        (Abi::X86_64, 330, 0, RETURN_ENOSYS),
    ] {
        assert_eq!(run(&program, abi, number, first), expected, "{number}({first})");
    }
}

#[test]
fn calls_on_arm_have_the_names_that_the_engines_use() {
    let profile = json!({
        "defaultAction": "SCMP_ACT_ERRNO",
        "architectures": [Abi::Arm.name()],
        "syscalls": [{ "names": ["newfstatat", "set_tls", "write"], "action": "SCMP_ACT_ALLOW" }],
    });
    let compiled = Profile::deserialize(profile).unwrap().compile_for([Abi::Aarch64, Abi::Arm]);
    let (program, _) = compiled.unwrap().unwrap();
    for (abi, number, expected) in [
        (Abi::Aarch64, 78, DENIED),
        (Abi::Aarch64, 79, SECCOMP_RET_ALLOW),
        (Abi::Arm, 3, DENIED),
        (Abi::Arm, 4, SECCOMP_RET_ALLOW),
        (Abi::Arm, 5, RETURN_ENOSYS),
        (Abi::Arm, 0xf_0002, RETURN_ENOSYS),
        (Abi::Arm, 0xf_0005, SECCOMP_RET_ALLOW),
    ] {
        assert_eq!(run(&program, abi, number, 0), expected, "{number}");
    }
}
