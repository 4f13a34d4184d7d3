//! Parses sizes and durations as users write them.

use std::time::Duration;

/// Parses a number of bytes, with an optional K, M, G or T for powers of 1024.
pub fn size(text: &str) -> Result<u64, String> {
    let unit = text.trim_start_matches(|character: char| character.is_ascii_digit());
    let number = &text[..text.len() - unit.len()];
    let shift = match unit.to_ascii_uppercase().as_str() {
        "" | "B" => Some(0),
        "K" | "KB" | "KIB" => Some(10),
        "M" | "MB" | "MIB" => Some(20),
        "G" | "GB" | "GIB" => Some(30),
        "T" | "TB" | "TIB" => Some(40),
        _ => None,
    };
    (shift.zip(number.parse::<u64>().ok()))
        .and_then(|(shift, number)| number.checked_mul(1 << shift))
        .ok_or_else(|| {
            format!("`{text}` is not a size; write a whole number and a unit, like 512M or 2G")
        })
}

/// Parses a number of seconds, which may have a fraction.
pub fn seconds(text: &str) -> Result<Duration, String> {
    (text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
        .ok_or_else(|| format!("`{text}` is not a number of seconds, like 5 or 0.1"))
}

/// Parses seconds, or a number with the unit ms, s, m, h or d.
pub fn duration(text: &str) -> Result<Duration, String> {
    let units = [("ms", 1), ("s", 1000), ("m", 60_000), ("h", 3_600_000), ("d", 86_400_000)];
    let split = units.iter().find_map(|&(unit, factor)| Some((text.strip_suffix(unit)?, factor)));
    let (number, milliseconds) = split.unwrap_or((text, 1000));
    (seconds(number).ok().and_then(|seconds| seconds.checked_mul(milliseconds)))
        .map(|product| product / 1000)
        .ok_or_else(|| format!("`{text}` is not a duration, like 90, 0.5 or 10m"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for text in ["2G", "2g", "2GiB", "2gb", "2048M", "2097152K", "2147483648"] {
            assert_eq!(size(text), Ok(2 << 30), "{text}");
        }
        for text in ["", "G", "1.5G", "-1G", "512 M", "512Q", "5l2M", "99999999999T", "５M"] {
            assert!(size(text).unwrap_err().contains("like 512M"), "{text}");
        }
    }
}
