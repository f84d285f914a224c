//! Integers in text, from programs that print every number as a float.

/// The integer that a decimal such as `7.0` or `1e+05` is. No float is used, so no digit is lost.
#[cold]
pub(crate) fn whole_number(word: &str) -> Option<i128> {
    let (mantissa, exponent) = word.split_once(['e', 'E', 'd', 'D']).unwrap_or((word, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    if !fraction.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let digits = [whole, fraction].concat();
    let zeros = digits.len() - digits.trim_end_matches('0').len();
    // The number is its digits without their last zeros, times this power of ten.
    let power = i64::from(exponent.parse::<i32>().ok()?) + zeros as i64 - fraction.len() as i64;
    match &digits[..digits.len() - zeros] {
        "" | "+" | "-" if zeros > 0 => Some(0),
        digits => {
            digits.parse::<i128>().ok()?.checked_mul(10_i128.checked_pow(power.try_into().ok()?)?)
        }
    }
}
