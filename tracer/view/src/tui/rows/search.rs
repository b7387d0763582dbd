//! The search that `/` starts.

use super::FlowEntry;

#[derive(Default)]
pub struct Search {
    /// As it was typed.
    text: String,
    wanted: Vec<String>,
    /// The words that were typed with a `!` in front.
    unwanted: Vec<String>,
}

impl Search {
    pub fn new(text: String) -> Self {
        let mut search = Self::default();
        for word in text.to_lowercase().split_whitespace() {
            match word.strip_prefix('!') {
                Some("") => {}
                Some(unwanted) => search.unwanted.push(unwanted.to_owned()),
                None => search.wanted.push(word.to_owned()),
            }
        }
        Self { text, ..search }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn matches(&self, flow: &FlowEntry) -> bool {
        if self.wanted.is_empty() && self.unwanted.is_empty() {
            return true;
        }
        let labels = &flow.labels;
        let [source, destination, translated] = &labels.addresses;
        let searched = format!(
            "{} {} {} {} {} {} {} {source} {destination} {translated}",
            flow.state.label(),
            if flow.state.is_failing() { "failing" } else { "" },
            labels.source,
            labels.destination,
            labels.backend.as_deref().unwrap_or_default(),
            labels.cause.unwrap_or_default(),
            labels.protocol,
        )
        .to_lowercase();
        let is_found = |word: &String| searched.contains(word);
        self.wanted.iter().all(is_found) && !self.unwanted.iter().any(is_found)
    }
}
