//! Floating-point numbers as Redis adds and writes them. Its counters are C's `long double`, which on
//! x86 has 64 bits of mantissa, so 0.1 + 0.2 is 0.3 to the 17 places that it prints.

use num_bigint::BigUint;
use rustc_apfloat::ieee::X87DoubleExtended;
use rustc_apfloat::{Float, Round, Status};

use crate::call::{Answer, error};

const MAX_TEXT_BYTES: usize = 5 << 10;
const PLACES: usize = 17;

pub type Long = X87DoubleExtended;

pub fn parse(text: &[u8]) -> Option<Long> {
    let text =
        str::from_utf8(text).ok().filter(|text| text.len() < MAX_TEXT_BYTES)?.to_ascii_lowercase();
    let digits = text.strip_prefix(['+', '-']).unwrap_or(&text);
    if matches!(digits, "inf" | "infinity") {
        return Some(Long::INFINITY);
    }
    // The library also takes some forms that C does not, such as "1e".
    let text = match digits.strip_prefix("0x") {
        Some(hex) if !hex.contains('p') => format!("{text}p0"),
        Some(_) => text,
        None => text.parse::<f64>().ok().filter(|number| !number.is_nan()).map(|_| text)?,
    };
    let parsed = Long::from_str_r(&text, Round::NearestTiesToEven).ok()?;
    let has_vanished = parsed.value.is_zero() && parsed.status.contains(Status::INEXACT);
    (!parsed.status.contains(Status::OVERFLOW) && !has_vanished).then_some(parsed.value)
}

pub fn parse_argument(text: &[u8]) -> Answer<Long> {
    parse(text).ok_or_else(|| error("value is not a valid float"))
}

/// The sum to 17 places, without trailing zeros.
pub fn add(counter: Option<Long>, step: Long) -> Answer<String> {
    let sum = (counter.unwrap_or(Long::ZERO) + step).value;
    if !sum.is_finite() {
        return Err(error("increment would produce NaN or Infinity"));
    }
    let bits = sum.to_bits();
    let exponent = ((bits >> 64) as i32 & 0x7FFF).max(1) - 16_383 - 63;
    let scaled = BigUint::from(bits as u64) * 10u64.pow(PLACES as u32);
    let rounded = match u64::try_from(-exponent - 1) {
        Err(_) => scaled << exponent,
        Ok(half) => {
            let is_tie = scaled.trailing_zeros() == Some(half);
            let rounds_up = scaled.bit(half) && (!is_tie || scaled.bit(half + 1));
            (scaled >> (half + 1)) + u8::from(rounds_up)
        }
    };
    let digits = format!("{rounded:0>width$}", width = PLACES + 1);
    let (whole, fraction) = digits.split_at(digits.len() - PLACES);
    let text = format!("{whole}.{fraction}");
    let text = text.trim_end_matches('0').trim_end_matches('.');
    Ok(if sum.is_negative() && text != "0" { format!("-{text}") } else { text.into() })
}

/// The fewest digits that read back as the same number.
pub fn shortest(number: f64) -> String {
    if number.is_nan() {
        return "nan".into();
    }
    if number == 0.0 || number.is_infinite() || (1e-6..1e19).contains(&number.abs()) {
        return number.to_string();
    }
    let text = format!("{number:e}");
    if text.contains("e-") { text } else { text.replace('e', "e+") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_are_valkeys() {
        for (counter, step, sum) in [
            ("0.1", "0.2", "0.3"),
            ("5.0e3", "2.0E2", "5200"),
            ("1000", "0.1", "1000.09999999999999998"),
            ("-1", "+.5", "-0.5"),
            ("0x10", "-1e-30", "16"),
            ("0", "-1e-30", "0"),
            ("1e20", "1", "100000000000000000000"),
        ] {
            assert_eq!(
                add(parse(counter.as_bytes()), parse(step.as_bytes()).unwrap()).unwrap(),
                sum
            );
        }
        for bad in ["", " 1", "1 ", "1e", "nan", ".", "0x", "1e5000", "1e-5000", "1\0"] {
            assert!(parse(bad.as_bytes()).is_none(), "{bad:?}");
        }
    }

    #[test]
    fn fuzzed_text_never_panics_and_sums_read_back() {
        for seed in crate::seeds(20_000) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let text: Vec<u8> =
                (0..rng.usize(..9)).map(|_| *rng.choice(b"00199x.ep-+f").unwrap()).collect();
            if let Some(Ok(sum)) = parse(&text).map(|number| add(None, number)) {
                assert!(parse(sum.as_bytes()).is_some(), "{}", text.escape_ascii());
            }
        }
    }
}
