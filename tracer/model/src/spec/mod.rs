//! POD and TARGET, as people type and paste them.

mod pattern;
mod pod;
mod target;

pub use pattern::NamePattern;
pub use pod::PodSpec;
pub use target::TargetSpec;

/// Far more than any name, path or URL needs.
const MAX_LENGTH: usize = 8192;

/// An argument that makes no sense, or names nothing. The text says what to give instead.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SpecError(String);

/// Takes off the spaces, line ends and quotes that pasting brings along.
fn tidy(text: &str) -> Result<&str, SpecError> {
    if text.len() > MAX_LENGTH {
        return Err(SpecError(format!("it is longer than {MAX_LENGTH} bytes")));
    }
    Ok(text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '`' | ',')))
}

/// The rest, if the text starts with one of these words in any case.
fn after<'a>(text: &'a str, prefixes: &[&str]) -> Option<&'a str> {
    prefixes.iter().find_map(|prefix| {
        let (head, rest) = text.split_at_checked(prefix.len())?;
        head.eq_ignore_ascii_case(prefix).then_some(rest)
    })
}
