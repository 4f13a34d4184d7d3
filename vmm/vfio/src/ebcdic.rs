//! IBM's code page 037, as far as it is printable ASCII.

/// Each run of characters, by its first code.
const RUNS: [(u8, &str); 16] = [
    (0x40, " "),
    (0x4b, ".<(+|&"),
    (0x5a, "!$*);"),
    (0x60, "-/"),
    (0x6b, ",%_>?"),
    (0x79, "`:#@'=\""),
    (0x81, "abcdefghi"),
    (0x91, "jklmnopqr"),
    (0xa1, "~stuvwxyz"),
    (0xb0, "^"),
    (0xba, "[]"),
    (0xc0, "{ABCDEFGHI"),
    (0xd0, "}JKLMNOPQR"),
    (0xe0, "\\"),
    (0xe2, "STUVWXYZ"),
    (0xf0, "0123456789"),
];

/// A zero is padding, like a space, and is left out at the end.
pub(crate) fn decode(bytes: &[u8]) -> String {
    let character = |&code: &u8| {
        let in_run = |(first, run): &(u8, &str)| run.chars().nth(code.checked_sub(*first)?.into());
        let other = if code == 0 { ' ' } else { char::REPLACEMENT_CHARACTER };
        RUNS.iter().find_map(in_run).unwrap_or(other)
    };
    bytes.iter().map(character).collect::<String>().trim_end().into()
}
