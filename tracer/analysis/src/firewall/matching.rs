//! Evaluates a rule's conditions and set lookups against a packet.

use podpath_model::{Condition, Field, FirewallTable, NamedSet, SetElement};

use super::PacketFields;

/// Ordered so that the least of several answers is their conjunction.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answer {
    No,
    /// It depends on something that podpath does not know.
    Maybe,
    Yes,
}

impl From<bool> for Answer {
    fn from(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }
}

pub enum Lookup<'a> {
    Missed,
    Found(&'a SetElement),
    /// Part of the key is unknown. It may be any of these elements, or none.
    Undecided(Vec<&'a SetElement>),
}

pub fn all_hold(conditions: &[Condition], table: &FirewallTable, packet: &PacketFields) -> Answer {
    let mut answer = Answer::Yes;
    for condition in conditions {
        answer = answer.min(holds(condition, table, packet));
        if answer == Answer::No {
            break;
        }
    }
    answer
}

fn holds(condition: &Condition, table: &FirewallTable, packet: &PacketFields) -> Answer {
    match condition {
        Condition::Compare { field, mask, ranges, negated } => {
            let Some(value) = packet.masked_value(field, mask.as_deref()) else { return Answer::Maybe };
            // A range can be shorter than the field, as for a prefix or a device wildcard.
            let is_within = |(from, to): &(Vec<u8>, Vec<u8>)| {
                value.get(..from.len()).is_some_and(|start| (&from[..]..=to).contains(&start))
            };
            (ranges.iter().any(is_within) != *negated).into()
        }
        Condition::InSet { fields, set, negated } => match look_up(fields, set, table, packet) {
            Lookup::Missed => (*negated).into(),
            Lookup::Found(_) => (!negated).into(),
            Lookup::Undecided(_) => Answer::Maybe,
        },
        Condition::Unknown(_) => Answer::Maybe,
    }
}

pub fn look_up<'a>(fields: &[Field], set_name: &str, table: &'a FirewallTable, packet: &PacketFields) -> Lookup<'a> {
    let Some(set) = table.set(set_name) else { return Lookup::Undecided(Vec::new()) };
    let mut known_parts: Vec<_> = fields.iter().map_while(|field| packet.masked_value(field, None)).collect();
    if fields.len() > 1 {
        known_parts.iter_mut().for_each(|part| part.resize(part.len().next_multiple_of(4), 0));
    }
    let is_catch_all = |element: &&SetElement| element.key.is_empty();
    let mut fitting = set.elements.iter().filter(|element| is_catch_all(element) || begins_with(element, &known_parts));

    // A ping has no port, but its protocol alone rules out every element of kube-proxy's maps.
    if known_parts.len() < fields.len() {
        let fitting: Vec<_> = fitting.collect();
        return if fitting.is_empty() { Lookup::Missed } else { Lookup::Undecided(fitting) };
    }
    let element = match &known_parts[..] {
        [key] if set.has_intervals => interval_around(key, set),
        _ => fitting.find(|element| !is_catch_all(element)),
    };
    element.or_else(|| set.elements.iter().find(is_catch_all)).map_or(Lookup::Missed, Lookup::Found)
}

/// With a single field, the kernel stores an interval as two elements: its start, and the first value past its end.
fn interval_around<'a>(key: &[u8], set: &'a NamedSet) -> Option<&'a SetElement> {
    let at_or_below = set.elements.iter().filter(|element| !element.key.is_empty() && *element.key <= *key);
    // Where one interval ends and the next starts, the start counts.
    let nearest = at_or_below.max_by_key(|element| (&element.key, !element.ends_interval))?;
    (!nearest.ends_interval).then_some(nearest)
}

/// Whether each of the element's first fields equals its part of the key, or has it in its range.
fn begins_with(element: &SetElement, parts: &[Vec<u8>]) -> bool {
    let mut starts = &element.key[..];
    let mut ends = element.key_end.as_deref().unwrap_or(&element.key);
    parts.iter().all(|part| match (starts.split_off(..part.len()), ends.split_off(..part.len())) {
        (Some(start), Some(end)) => (start..=end).contains(&&part[..]),
        _ => false,
    })
}
