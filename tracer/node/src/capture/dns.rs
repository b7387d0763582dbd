//! Reads a DNS message's header and question from its first bytes. DNS libraries want the whole message.

use std::hash::BuildHasher;

use bytes::Buf;
use podpath_model::{DnsCode, DnsMessage, RecordType};

const IS_REPLY: u16 = 0x8000;
const OPCODE: u16 = 0x7800;
const LONGEST_LABEL: u8 = 63;

/// `None` for anything but a standard query with one question, or a reply to one. `hasher` holds a secret.
pub fn parse(mut bytes: &[u8], hasher: &impl BuildHasher) -> Option<DnsMessage> {
    let mut field = || bytes.try_get_u16().ok();
    let (id, flags, questions, answers) = (field()?, field()?, field()?, field()?);
    let (_authorities, _additional) = (field()?, field()?);
    if flags & OPCODE != 0 || questions > 1 {
        return None;
    }
    if flags & IS_REPLY != 0 {
        return Some(DnsMessage { id, code: Some(DnsCode(flags as u8 & 0xf)), record_type: None, stem: 0, name: None });
    }
    if questions == 0 || answers > 0 {
        return None;
    }
    let (mut labels, mut record_type) = (Vec::new(), None);
    while let Ok(length) = bytes.try_get_u8() {
        if length == 0 {
            record_type = bytes.try_get_u16().ok().map(RecordType);
            break;
        }
        let (label, rest) = bytes.split_at(bytes.len().min((length <= LONGEST_LABEL).then_some(length)?.into()));
        labels.push(String::from_utf8_lossy(label).to_ascii_lowercase());
        bytes = rest;
    }
    let stem = hasher.hash_one(labels.first()) as u16;
    let name = if labels.is_empty() { ".".to_owned() } else { labels.join(".") };
    Some(DnsMessage { id, code: None, record_type, stem, name: Some(name) })
}

#[cfg(test)]
mod tests {
    use std::hash::RandomState;

    use proptest::prelude::*;

    use super::*;
    use crate::probe::dns::Question;

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn a_query_gives_as_much_as_was_captured(name in "[a-z]{1,20}(\\.[a-z]{1,20}){0,5}", cut in 0..150usize) {
            let query = Question::new(name.clone(), true).query().unwrap();
            let whole = parse(&query, &RandomState::new()).unwrap();
            prop_assert_eq!((whole.name.as_ref(), whole.record_type), (Some(&name), Some(RecordType(28))));
            if let Some(part) = parse(&query[..cut.min(query.len())], &RandomState::new()) {
                prop_assert_eq!(part.id, whole.id);
                prop_assert!(name.starts_with(part.name.unwrap().trim_end_matches('.')));
            }
        }

        #[test]
        fn other_bytes_give_no_longer_name_than_they_can_hold(rest in prop::collection::vec(0..70u8, 0..150)) {
            let bytes = [&[0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0], &rest[..]].concat();
            let name = parse(&bytes, &RandomState::new()).and_then(|message| message.name);
            prop_assert!(name.is_none_or(|name| name.len() <= rest.len().max(1)));
        }
    }
}
