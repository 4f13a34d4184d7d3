//! Signal names on the command line.

/// In the order of their numbers, from 1.
const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD \
    CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
const MAX_NUMBER: i32 = 64;

/// Takes a number, or a name in any case, with or without `SIG`.
pub fn parse(text: &str) -> Result<i32, &'static str> {
    let name = text.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    if let Some(index) = NAMES.split(' ').position(|known| known == name) {
        return Ok(index as i32 + 1);
    }
    match text.parse() {
        Ok(number @ 0..=MAX_NUMBER) => Ok(number),
        _ => Err("write a name like TERM, or a number up to 64"),
    }
}
