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

/// As a score is read. One that is too large or small for a double is refused.
pub fn double(text: &[u8]) -> Option<f64> {
    let number =
        bound(text).filter(|_| text.first().is_some_and(|first| !first.is_ascii_whitespace()))?;
    let digits = text.iter().take_while(|byte| !matches!(byte, b'e' | b'E'));
    let has_digit = digits.clone().any(|byte| matches!(byte, b'1'..=b'9'));
    (!has_digit || (number.is_finite() && number != 0.0)).then_some(number)
}

pub fn double_argument(text: &[u8]) -> Answer<f64> {
    double(text).ok_or_else(|| error("value is not a valid float"))
}

/// As the end of a range of scores is read, which is less strict.
pub fn bound(text: &[u8]) -> Option<f64> {
    if text.is_empty() {
        return Some(0.0);
    }
    let number = str::from_utf8(text.trim_ascii_start()).ok()?.parse::<f64>().ok();
    number.filter(|number| !number.is_nan())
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

/// The fewest digits that read back as the same number, with an exponent where Valkey has one.
pub fn shortest(number: f64) -> String {
    const MAX_EXACT_INTEGER: f64 = (i64::MAX / 2) as f64;
    if number == 0.0 || !number.is_finite() {
        return number.to_string().to_lowercase();
    }
    if number.fract() == 0.0 && number.abs() <= MAX_EXACT_INTEGER {
        return (number as i64).to_string();
    }
    let text = format!("{number:e}");
    let (digits, exponent) = text.split_once('e').expect("it has an exponent");
    let exponent: i32 = exponent.parse().expect("it is a number");
    // That of its last digit.
    let last = exponent + 1 - digits.bytes().filter(u8::is_ascii_digit).count() as i32;
    match (-6..8).contains(&last) || (last < 0 && exponent.abs() < 4) {
        true => number.to_string(),
        false => format!("{digits}e{exponent:+}"),
    }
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
        let mut sums = 0;
        for seed in crate::seeds(20_000) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let text: Vec<u8> =
                (0..rng.usize(..9)).map(|_| *rng.choice(b"00199x.ep-+f").unwrap()).collect();
            if let Some(Ok(sum)) = parse(&text).map(|number| add(None, number)) {
                assert!(parse(sum.as_bytes()).is_some(), "{}", text.escape_ascii());
                sums += 1;
            }
        }
        assert!(sums > 500, "only {sums} texts were numbers");
    }
}
