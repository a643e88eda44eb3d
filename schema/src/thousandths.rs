//! Decimal numbers with up to three places, which are kept as whole thousandths.

use std::fmt;

/// `None` unless the text has only digits, with at most one point and three places that aren't 0.
pub(crate) fn parse(text: &str) -> Option<u64> {
    let (whole, places) = text.split_once('.').unwrap_or((text, ""));
    let has_digits = !whole.is_empty() || !places.is_empty();
    let places = places.trim_end_matches('0');
    let digits = format!("{whole}{places:0<3}");
    let is_valid = has_digits && places.len() <= 3 && digits.bytes().all(|byte| byte.is_ascii_digit());
    digits.parse().ok().filter(|_| is_valid)
}

/// With no more places than it needs.
pub(crate) fn write(thousandths: u64, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    let text = format!("{}.{:03}", thousandths / 1000, thousandths % 1000);
    out.write_str(text.trim_end_matches('0').trim_end_matches('.'))
}
