//! The names of signals.

/// In the order of their numbers, from 1.
const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD \
    CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
/// As the C libraries of guests have it.
const RTMIN: i32 = 34;
const MAX_NUMBER: i32 = 64;

/// Takes a number, or a name in any case, with or without `SIG`.
pub fn parse(text: &str) -> Result<i32, &'static str> {
    let name = text.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    if let Some(index) = NAMES.split(' ').position(|known| known == name) {
        return Ok(index as i32 + 1);
    }
    let number = match name.strip_prefix("RTMIN+") {
        Some(offset) => offset.parse().map(|offset: u8| RTMIN + i32::from(offset)),
        None => text.parse(),
    };
    match number {
        Ok(number @ 0..=MAX_NUMBER) => Ok(number),
        _ => Err("write a name like TERM, or a number up to 64"),
    }
}
