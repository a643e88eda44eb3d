//! Parsers for the values of `kaon bench`'s own flags.

use std::time::Duration;

use crate::commands::bench::runner::{OutputTarget, Tolerance};
use crate::commands::bench::template;
use crate::flags::values::count;

const MAX_RUNS: u32 = 100_000;
/// The commands of one comparison.
pub const MAX_COMMANDS: usize = 1000;
pub const ANY_FAILURE: &str = "all-non-zero";

/// A name and its values.
pub type Parameter = (String, Vec<String>);

pub fn runs(text: String) -> Result<u32, String> {
    let valid = count(text).ok().filter(|runs| (1..=MAX_RUNS).contains(runs));
    valid.ok_or_else(|| format!("give a number from 1 to {MAX_RUNS}"))
}

pub fn seconds(text: String) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("give seconds, such as 2.5")
}

/// The `%` is required, since 0.05 could mean 5% or 0.05%.
pub fn percentage(text: String) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let valid = percent.filter(|percent| percent.is_finite() && *percent >= 0.0);
    valid.map(|percent| percent / 100.0).ok_or("give a percentage with its sign, such as 5% or 2.5%")
}

pub fn tolerance(text: String) -> Result<Tolerance, &'static str> {
    if text.is_empty() || text == ANY_FAILURE {
        return Ok(Tolerance::All);
    }
    let codes = text.split(',').map(|code| code.trim().parse()).collect::<Result<_, _>>();
    codes.map(Tolerance::Codes).map_err(|_| "give exit codes up to 255, such as 1,2, or all-non-zero")
}

pub fn output(text: String) -> Result<OutputTarget, &'static str> {
    match &*text {
        "null" => Ok(OutputTarget::Null),
        "pipe" => Ok(OutputTarget::Pipe),
        "inherit" => Ok(OutputTarget::Inherit),
        path if path.contains('/') => Ok(OutputTarget::File(path.into())),
        _ => Err("give null, pipe, inherit, or a path with a slash, such as ./out"),
    }
}

pub fn parameter(text: String) -> Result<Parameter, &'static str> {
    let (name, values) = text.split_once('=').ok_or("write a name and its values, as in size=1,10,100")?;
    if name.is_empty() || name == "index" || !name.chars().all(template::is_in_name) {
        return Err("use letters, digits and underscores for the name, which can't be `index`");
    }
    if values.is_empty() {
        return Err("give at least one value, as in size=1,10,100");
    }
    Ok((name.into(), values.split(',').map(String::from).collect()))
}

/// A name, a space, and values between commas. A backslash escapes a comma or a backslash.
pub fn list(text: String) -> Result<Parameter, &'static str> {
    let parts = text.split_once(' ').filter(|(name, _)| !name.is_empty());
    let (name, list) = parts.ok_or("give a name and its values, as in: -L size 1,10,100")?;
    let (mut values, mut value, mut chars) = (Vec::new(), String::new(), list.chars().peekable());
    while let Some(char) = chars.next() {
        match char {
            ',' => values.push(std::mem::take(&mut value)),
            '\\' => value.push(chars.next_if(|next| matches!(next, ',' | '\\')).unwrap_or(char)),
            _ => value.push(char),
        }
    }
    values.push(value);
    Ok((name.into(), values))
}

/// The range of `--parameter-scan`.
#[derive(Clone, PartialEq)]
pub struct Scan {
    name: String,
    min: Decimal,
    max: Decimal,
}

impl Scan {
    pub fn parse(text: String) -> Result<Self, &'static str> {
        const HINT: &str = "give a name and two numbers, as in: -P threads 1 8";
        let [name, min, max] = Vec::from_iter(text.split_whitespace())[..] else { return Err(HINT) };
        Ok(Self {
            name: name.into(),
            min: Decimal::parse(min).ok_or(HINT)?,
            max: Decimal::parse(max).ok_or(HINT)?,
        })
    }

    /// The error says what to give instead.
    pub fn values(&self, step: Option<&str>) -> Result<Parameter, String> {
        if step.is_none() && self.min.places.max(self.max.places) > 0 {
            return Err("a range with fractions needs its step; add -D STEP".into());
        }
        let step = Decimal::parse(step.unwrap_or("1"))
            .filter(|step| step.units > 0)
            .ok_or("give -D a number above 0")?;
        let count = (self.max.units - self.min.units).div_euclid(step.units) + 1;
        if !(1..=MAX_COMMANDS as i128).contains(&count) {
            return Err(format!("give a rising range of at most {MAX_COMMANDS} values"));
        }
        let places = self.min.places.max(step.places);
        let value =
            |at| if at == 0 { self.min } else { Decimal { units: self.min.units + at * step.units, places } };
        Ok((self.name.clone(), (0..count).map(|at| value(at).to_string()).collect()))
    }
}

/// A number that adds up exactly, so that 0.1 and 0.2 make 0.3.
#[derive(Clone, Copy, PartialEq)]
struct Decimal {
    /// The number times 10 to the power of [`MAX_PLACES`](Self::MAX_PLACES).
    units: i128,
    /// How many digits it has after its point.
    places: usize,
}

impl Decimal {
    const MAX_PLACES: usize = 15;

    fn parse(text: &str) -> Option<Self> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let fits = whole.len() <= 20
            && fraction.len() <= Self::MAX_PLACES
            && text.contains(|it: char| it.is_ascii_digit());
        let units = format!("{whole}{fraction:0<0$}", Self::MAX_PLACES).parse().ok().filter(|_| fits)?;
        Some(Self { units, places: fraction.len() })
    }
}

impl std::fmt::Display for Decimal {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let digits = format!("{:01$}", self.units.abs(), Self::MAX_PLACES + 1);
        let (whole, fraction) = digits.split_at(digits.len() - Self::MAX_PLACES);
        let (sign, point) = (if self.units < 0 { "-" } else { "" }, if self.places > 0 { "." } else { "" });
        write!(out, "{sign}{whole}{point}{}", &fraction[..self.places])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scan(range: &str, step: Option<&str>) -> Result<String, String> {
        Ok(Scan::parse(format!("n {range}"))?.values(step)?.1.join(" "))
    }

    #[test]
    fn a_scan_counts_in_exact_decimals() {
        assert_eq!(scan("-1 2", None).unwrap(), "-1 0 1 2");
        assert_eq!(scan("0.1 0.35", Some("0.1")).unwrap(), "0.1 0.2 0.3");
        assert_eq!(scan("-1 0.5", Some("0.50")).unwrap(), "-1 -0.50 0.00 0.50");
        for (range, step) in
            [("0.1 1", None), ("2 1", None), ("1 2", Some("0")), ("1 9999", None), ("a 2", None), ("1", None)]
        {
            assert!(scan(range, step).is_err(), "{range}");
        }
    }

    #[test]
    fn a_list_may_have_commas_and_empty_values() {
        assert_eq!(list(r"n a\,b,,c d\\,\n".into()).unwrap().1, ["a,b", "", r"c d\", r"\n"]);
    }
}
