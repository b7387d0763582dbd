//! Keeps text from outside, such as names and comments, from acting on a terminal.

use std::borrow::Cow;

/// Control characters, and those that reorder or hide the text around them.
pub(super) fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells such characters out, line ends included.
pub fn clean(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.chars()
        .map(
            |character| {
                if is_unsafe(character) { character.escape_default().collect() } else { String::from(character) }
            },
        )
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_stay_visible_and_inert() {
        assert_eq!(clean("a\x1b[2J\n\u{9b}\u{202e}é"), r"a\u{1b}[2J\n\u{9b}\u{202e}é");
    }
}
