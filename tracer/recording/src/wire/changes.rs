//! Writes state as its differences from the state that the file already has, in linear time.
//!
//! A field that has not changed is CBOR's `undefined`. A list is a series of edits that build it from the old list.

use std::{collections::BTreeMap, hash::BuildHasher, sync::Arc};

use foldhash::{HashMap, quality::RandomState};
use podpath_model::{FirewallRule, Reading};

use super::{
    Fault, Input, Measure, Out, Wire,
    input::{Fields, Simple},
};
use crate::memory::{allocation, arc_allocation, tree_allocation};

/// A type that can be written as changes. By default it is written whole.
pub trait Changes: Wire + Clone + PartialEq {
    fn write_changes(&self, _old: Option<&Self>, out: &mut Out) {
        self.write(out);
    }

    /// `gaps` describes `old` on the way in, and the new value on the way out.
    fn read_changes(input: &mut Input, _old: Option<&Self>, _gaps: &mut Gaps) -> Result<Self, Fault> {
        Self::read(input)
    }
}

/// The list items that the reader has skipped. Edits count positions as the writer does, skipped items included.
#[derive(Clone, Default)]
pub struct Gaps {
    /// Positions in this list, in order.
    skipped: Vec<usize>,
    /// The gaps inside this list's items or this struct's fields, by position.
    inner: BTreeMap<usize, Gaps>,
}

impl Gaps {
    pub fn is_empty(&self) -> bool {
        self.skipped.is_empty() && self.inner.is_empty()
    }

    pub fn heap_bytes(&self) -> usize {
        let inner: usize = self.inner.values().map(Self::heap_bytes).sum();
        self.skipped.heap_bytes(Measure::All) + tree_allocation::<(usize, Self)>(self.inner.len()) + inner
    }

    fn take_inner(&mut self, position: usize) -> Self {
        self.inner.remove(&position).unwrap_or_default()
    }

    fn put_inner(&mut self, position: usize, inner: Self, input: &mut Input) -> Result<(), Fault> {
        if !inner.is_empty() {
            input.meter.charge(tree_allocation::<(usize, Self)>(1))?;
            self.inner.insert(position, inner);
        }
        Ok(())
    }
}

pub fn write_field<T: Changes>(new: &T, old: Option<&T>, out: &mut Out) {
    if old == Some(new) { out.undefined() } else { new.write_changes(old, out) }
}

pub fn read_field<T: Changes>(
    input: &mut Input,
    fields: &mut Fields,
    old: Option<&T>,
    gaps: &mut Gaps,
    number: usize,
) -> Result<T, Fault> {
    if !fields.advance() {
        return T::absent().ok_or(Fault::Damaged);
    }
    if input.take_if(Simple::Undefined) {
        return copy(old.ok_or(Fault::Damaged)?, input);
    }
    let mut inner = gaps.take_inner(number);
    let new = T::read_changes(input, old, &mut inner)?;
    gaps.put_inner(number, inner, input)?;
    Ok(new)
}

fn copy<T: Changes>(old: &T, input: &mut Input) -> Result<T, Fault> {
    input.meter.charge(old.heap_bytes(Measure::Clone))?;
    Ok(old.clone())
}

impl<T: Wire + Clone + PartialEq> Changes for Option<T> {}

impl<T: Changes> Changes for Arc<T> {
    fn write_changes(&self, old: Option<&Self>, out: &mut Out) {
        T::write_changes(self, old.map(Arc::as_ref), out);
    }

    fn read_changes(input: &mut Input, old: Option<&Self>, gaps: &mut Gaps) -> Result<Self, Fault> {
        input.meter.charge(arc_allocation(size_of::<T>()))?;
        T::read_changes(input, old.map(Arc::as_ref), gaps).map(Self::new)
    }
}

impl<T: Changes> Wire for Reading<T> {
    fn write(&self, out: &mut Out) {
        self.write_changes(None, out);
    }

    fn read(input: &mut Input) -> Result<Self, Fault> {
        Self::read_changes(input, None, &mut Gaps::default())
    }

    fn absent() -> Option<Self> {
        Some(Self::NotAsked)
    }

    fn heap_bytes(&self, measure: Measure) -> usize {
        match self {
            Self::NotAsked => 0,
            Self::Failed { error } => error.heap_bytes(measure),
            Self::Value(value) => value.heap_bytes(measure),
        }
    }
}

impl<T: Changes> Changes for Reading<T> {
    fn write_changes(&self, old: Option<&Self>, out: &mut Out) {
        match self {
            Self::NotAsked => out.variant(0, 0),
            Self::Failed { error } => {
                out.variant(1, 1);
                error.write(out);
            }
            Self::Value(value) => {
                out.variant(2, 1);
                value.write_changes(old.and_then(Self::value), out);
            }
        }
    }

    fn read_changes(input: &mut Input, old: Option<&Self>, gaps: &mut Gaps) -> Result<Self, Fault> {
        let old = old.and_then(Self::value);
        let known = input.or_skip(|input| {
            let (number, mut fields) = input.variant()?;
            let reading = match number {
                0 => Self::NotAsked,
                1 => Self::Failed { error: fields.next(input)? },
                2 if fields.advance() => Self::Value(T::read_changes(input, old, gaps)?),
                _ => return Err(Fault::Unknown),
            };
            fields.finish(input)?;
            Ok(reading)
        })?;
        let reading = known.unwrap_or_else(|| Self::Failed { error: "only a newer podpath can read it".to_owned() });
        if reading.value().is_none() {
            *gaps = Gaps::default();
        }
        Ok(reading)
    }
}

/// An item of a list that is written as edits.
pub trait ListItem: Changes {
    /// Writes what tells it from the list's other items. An old item with the same identity is its earlier version.
    fn write_identity(&self, out: &mut Out) {
        self.write(out);
    }
}

/// One step in building a list. Each old item is used at most once, so a list cannot grow faster than its file.
enum Edit {
    Copy { from: usize, count: usize },
    Insert,
    Change { from: usize },
}

const COPY: u32 = 0;
const INSERT: u32 = 1;
const CHANGE: u32 = 2;

/// Finds old items by a hash of their identity.
struct IdentityIndex {
    first: HashMap<u64, usize>,
    /// For each position, the next one that has the same hash.
    next: Vec<Option<usize>>,
}

impl IdentityIndex {
    fn new<T>(items: &[T], mut hash: impl FnMut(&T) -> u64) -> Self {
        let mut index = Self { first: HashMap::default(), next: vec![None; items.len()] };
        for (position, item) in items.iter().enumerate().rev() {
            index.next[position] = index.first.insert(hash(item), position);
        }
        index
    }

    fn take_unused(&mut self, hash: u64, is_used: &[bool]) -> Option<usize> {
        loop {
            let position = self.first.remove(&hash)?;
            if let Some(next) = self.next[position] {
                self.first.insert(hash, next);
            }
            if !is_used[position] {
                return Some(position);
            }
        }
    }
}

fn plan<T>(new: &[T], old: &[T], identity: impl Fn(&T, &mut Out), is_same: impl Fn(&T, &T) -> bool) -> Vec<Edit> {
    if old.is_empty() {
        return new.iter().map(|_| Edit::Insert).collect();
    }
    let hasher = RandomState::default();
    let mut scratch = Out::default();
    let mut hash = |item: &T| {
        scratch.0.clear();
        identity(item, &mut scratch);
        hasher.hash_one(&scratch.0)
    };
    let mut index = IdentityIndex::new(old, &mut hash);
    let mut is_used = vec![false; old.len()];
    let mut edits = Vec::new();
    for item in new {
        if let Some(Edit::Copy { from, count }) = edits.last_mut()
            && let Some(next) = old.get(*from + *count)
            && !is_used[*from + *count]
            && is_same(item, next)
        {
            is_used[*from + *count] = true;
            *count += 1;
            continue;
        }
        let Some(from) = index.take_unused(hash(item), &is_used) else {
            edits.push(Edit::Insert);
            continue;
        };
        is_used[from] = true;
        edits.push(if is_same(item, &old[from]) { Edit::Copy { from, count: 1 } } else { Edit::Change { from } });
    }
    edits
}

fn write_edits<T: Changes>(edits: &[Edit], new: &[T], old: &[T], out: &mut Out) {
    out.array(edits.len());
    let mut position = 0;
    for edit in edits {
        match *edit {
            Edit::Copy { from, count } => {
                out.variant(COPY, 2);
                from.write(out);
                count.write(out);
                position += count;
            }
            Edit::Insert => {
                out.variant(INSERT, 1);
                new[position].write_changes(None, out);
                position += 1;
            }
            Edit::Change { from } => {
                out.variant(CHANGE, 2);
                from.write(out);
                new[position].write_changes(Some(&old[from]), out);
                position += 1;
            }
        }
    }
}

/// The old list, by the writer's positions.
struct OldList<'a, T> {
    items: &'a [T],
    gaps: Gaps,
    is_used: Vec<bool>,
}

impl<'a, T> OldList<'a, T> {
    /// The item and the gaps inside it. The item is `None` if it was skipped.
    fn take(&mut self, position: usize) -> Result<(Option<&'a T>, Gaps), Fault> {
        let is_used = self.is_used.get_mut(position).filter(|is_used| !**is_used).ok_or(Fault::Damaged)?;
        *is_used = true;
        let item = match self.gaps.skipped.binary_search(&position) {
            Ok(_) => None,
            Err(skipped_before) => self.items.get(position - skipped_before),
        };
        Ok((item, self.gaps.take_inner(position)))
    }
}

fn read_edits<T: Changes>(input: &mut Input, old: &[T], gaps: &mut Gaps) -> Result<Vec<T>, Fault> {
    let is_used = vec![false; old.len() + gaps.skipped.len()];
    let mut old = OldList { items: old, gaps: std::mem::take(gaps), is_used };
    let mut new = Vec::new();
    let mut add = |item: Option<T>, inner: Gaps, input: &mut Input| {
        let position = new.len() + gaps.skipped.len();
        let Some(item) = item else {
            input.meter.grow(&mut gaps.skipped)?;
            gaps.skipped.push(position);
            return Ok(());
        };
        input.meter.grow(&mut new)?;
        new.push(item);
        gaps.put_inner(position, inner, input)
    };
    for _ in 0..input.array()? {
        let (kind, mut fields) = input.variant()?;
        match kind {
            COPY => {
                let from: usize = fields.next(input)?;
                let count: usize = fields.next(input)?;
                for position in from..from.saturating_add(count) {
                    let (item, inner) = old.take(position)?;
                    add(item.map(|item| copy(item, input)).transpose()?, inner, input)?;
                }
            }
            INSERT if fields.advance() => {
                let mut inner = Gaps::default();
                let item = input.or_skip(|input| T::read_changes(input, None, &mut inner))?;
                add(item, inner, input)?;
            }
            CHANGE => {
                let (earlier, mut inner) = old.take(fields.next(input)?)?;
                if !fields.advance() {
                    return Err(Fault::Damaged);
                }
                let item =
                    input.or_skip(|input| T::read_changes(input, Some(earlier.ok_or(Fault::Unknown)?), &mut inner))?;
                add(item, inner, input)?;
            }
            _ => return Err(Fault::Damaged),
        }
        fields.finish(input)?;
    }
    Ok(new)
}

fn write_list<T: ListItem>(new: &[T], old: &[T], out: &mut Out) {
    write_edits(&plan(new, old, T::write_identity, T::eq), new, old, out);
}

impl<T: ListItem> Changes for Vec<T> {
    fn write_changes(&self, old: Option<&Self>, out: &mut Out) {
        write_list(self, old.map_or(&[], |old| old), out);
    }

    fn read_changes(input: &mut Input, old: Option<&Self>, gaps: &mut Gaps) -> Result<Self, Fault> {
        read_edits(input, old.map_or(&[], |old| old), gaps)
    }
}

impl<T: ListItem> Changes for Arc<[T]> {
    fn write_changes(&self, old: Option<&Self>, out: &mut Out) {
        write_list(self, old.map_or(&[], |old| old), out);
    }

    fn read_changes(input: &mut Input, old: Option<&Self>, gaps: &mut Gaps) -> Result<Self, Fault> {
        let items = read_edits(input, old.map_or(&[], |old| old), gaps)?;
        input.meter.charge(allocation(size_of_val(&items[..])))?;
        Ok(items.into())
    }
}

/// iptables-restore gives every rule of a chain a new handle, so rules are matched without theirs. The edits are
/// followed by the copied rules' new handles: for each rule null, or the step from the last new handle.
impl Changes for Vec<FirewallRule> {
    fn write_changes(&self, old: Option<&Self>, out: &mut Out) {
        let old = old.map_or(&[][..], |old| old);
        let edits = plan(self, old, write_rule_identity, is_same_but_for_handle);
        let mut steps = vec![None; self.len()];
        let mut position = 0;
        let mut last_handle = 0;
        for edit in &edits {
            let Edit::Copy { from, count } = *edit else {
                position += 1;
                continue;
            };
            for copied in &old[from..from + count] {
                if let Some(handle) = self[position].handle.filter(|&handle| Some(handle) != copied.handle) {
                    steps[position] = Some(handle.wrapping_sub(last_handle).cast_signed());
                    last_handle = handle;
                }
                position += 1;
            }
        }
        let needed = steps.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        out.array(2);
        write_edits(&edits, self, old, out);
        Wire::write_list(&steps[..needed], out);
    }

    fn read_changes(input: &mut Input, old: Option<&Self>, gaps: &mut Gaps) -> Result<Self, Fault> {
        let mut fields = input.fields()?;
        if !fields.advance() {
            return Err(Fault::Damaged);
        }
        let mut rules = read_edits(input, old.map_or(&[], |old| old), gaps)?;
        let steps: Vec<Option<i64>> = fields.next(input)?;
        fields.finish(input)?;
        let mut last_handle = 0u64;
        for (rule, step) in rules.iter_mut().zip(steps) {
            if let Some(step) = step {
                last_handle = last_handle.wrapping_add_signed(step);
                rule.handle = Some(last_handle);
            }
        }
        Ok(rules)
    }
}

fn write_rule_identity(rule: &FirewallRule, out: &mut Out) {
    rule.conditions.write(out);
    rule.actions.write(out);
    rule.comment.write(out);
}

fn is_same_but_for_handle(rule: &FirewallRule, other: &FirewallRule) -> bool {
    let FirewallRule { handle, conditions, actions, comment } = rule;
    handle.is_some() == other.handle.is_some()
        && (conditions, actions, comment) == (&other.conditions, &other.actions, &other.comment)
}
