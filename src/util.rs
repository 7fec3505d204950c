//! Small helpers for text, locks and panics.

use std::any::Any;
use std::borrow::Cow;
use std::cmp::Ordering;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks through poison: a user's panic must not take the counts with it.
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Escapes what would move the cursor, reorder a line, or be illegal in XML.
pub(crate) fn printable(text: &str) -> Cow<'_, str> {
    let unsafe_char = |c: char| {
        c.is_control()
            || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    if !text.contains(unsafe_char) {
        return Cow::Borrowed(text);
    }
    text.chars().map(|c| if unsafe_char(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Orders `blocks.2` before `blocks.10`, and a path before all that is under it.
pub(crate) fn natural_order(a: &str, b: &str) -> Ordering {
    fn runs(part: &str) -> impl Iterator<Item = (usize, &[u8])> {
        let runs = part.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run))
    }
    let differing = a.split('.').zip(b.split('.')).map(|(a, b)| runs(a).cmp(runs(b))).find(|order| order.is_ne());
    differing.unwrap_or_else(|| a.len().cmp(&b.len()))
}

/// `1 call`, `2 calls`.
pub(crate) fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number.into()), if number == 1 { "" } else { "s" })
}

/// `1,234,567`.
pub(crate) fn grouped(number: u128) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// `1.50 TFLOP/s`, for a value of `1.5e12` and a unit of `FLOP/s`.
pub(crate) fn with_prefix(value: f64, unit: &str) -> String {
    const PREFIXES: [&str; 9] = ["", "k", "M", "G", "T", "P", "E", "Z", "Y"];
    let step = (1..PREFIXES.len()).rev().find(|&step| value >= 1000f64.powi(step as i32)).unwrap_or(0);
    format!("{:.2} {}{unit}", value / 1000f64.powi(step as i32), PREFIXES[step])
}

/// A libtorch message without its C++ stack dump.
pub(crate) fn without_stack(message: &str) -> &str {
    let end = ["\nException raised from", "\\nException raised from", "\nframe #0", "\\nframe #0"]
        .iter()
        .filter_map(|mark| message.find(mark))
        .min();
    message[..end.unwrap_or(message.len())].trim()
}

/// What a panic said.
pub(crate) fn panic_message(payload: &(dyn Any + Send)) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str).or_else(|| payload.downcast_ref::<&str>().copied());
    without_stack(text.unwrap_or("a panic with no message"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_sort_by_value_and_parents_come_first() {
        let mut paths = ["b.10", "b.2.x", "b-1", "b.2", "b", "a9", "a10"];
        paths.sort_by(|a, b| natural_order(a, b));
        assert_eq!(paths, ["a9", "a10", "b", "b.2", "b.2.x", "b.10", "b-1"]);
    }
}
