//! How numbers, text, addresses and collections are written.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;
use podpath_model::address_from;

use super::{Fault, Input, MAX_NAME_BYTES, MAX_TEXT_BYTES, Measure, Out, Wire, input::Simple};
use crate::memory::{allocation, arc_allocation, tree_allocation};

macro_rules! scalars {
    ($read:ident: $($name:ty),*) => {$(
        impl Wire for $name {
            fn write(&self, out: &mut Out) {
                out.put(self);
            }

            #[inline(always)]
            fn read(input: &mut Input) -> Result<Self, Fault> {
                input.$read()
            }

            fn absent() -> Option<Self> {
                Some(Self::default())
            }
        }
    )*};
}

scalars!(bool: bool);
scalars!(unsigned: u16, u32, u64, usize);
scalars!(signed: i32, i64);

impl Wire for u8 {
    fn write(&self, out: &mut Out) {
        out.put(self);
    }

    #[inline(always)]
    fn read(input: &mut Input) -> Result<Self, Fault> {
        input.unsigned()
    }

    fn absent() -> Option<Self> {
        Some(0)
    }

    fn write_list(items: &[Self], out: &mut Out) {
        out.bytes(items);
    }

    fn read_list(input: &mut Input) -> Result<Vec<Self>, Fault> {
        let bytes = input.bytes()?;
        input.meter.charge(allocation(bytes.len()))?;
        Ok(bytes.to_vec())
    }
}

fn write_text(text: &str, max_bytes: usize, out: &mut Out) {
    out.put(&text[..text.floor_char_boundary(max_bytes)]);
}

fn read_text<'a>(input: &mut Input<'a>, max_bytes: usize) -> Result<&'a str, Fault> {
    let text = input.text()?;
    if text.len() > max_bytes {
        return Err(Fault::Damaged);
    }
    input.meter.charge(arc_allocation(text.len()))?;
    Ok(text)
}

impl Wire for String {
    fn write(&self, out: &mut Out) {
        write_text(self, MAX_TEXT_BYTES, out);
    }

    fn read(input: &mut Input) -> Result<Self, Fault> {
        read_text(input, MAX_TEXT_BYTES).map(Self::from)
    }

    fn absent() -> Option<Self> {
        Some(Self::new())
    }

    fn heap_bytes(&self, _: Measure) -> usize {
        allocation(self.capacity())
    }
}

impl Wire for Arc<str> {
    fn write(&self, out: &mut Out) {
        write_text(self, MAX_NAME_BYTES, out);
    }

    fn read(input: &mut Input) -> Result<Self, Fault> {
        read_text(input, MAX_NAME_BYTES).map(Self::from)
    }

    fn heap_bytes(&self, measure: Measure) -> usize {
        if measure == Measure::All { arc_allocation(self.len()) } else { 0 }
    }
}

/// A MAC address.
impl Wire for [u8; 6] {
    fn write(&self, out: &mut Out) {
        out.bytes(self);
    }

    fn read(input: &mut Input) -> Result<Self, Fault> {
        input.bytes()?.try_into().map_err(|_| Fault::Damaged)
    }
}

impl Wire for IpAddr {
    fn write(&self, out: &mut Out) {
        match self {
            Self::V4(address) => out.bytes(&address.octets()),
            Self::V6(address) => out.bytes(&address.octets()),
        }
    }

    #[inline(always)]
    fn read(input: &mut Input) -> Result<Self, Fault> {
        address_from(input.bytes()?).ok_or(Fault::Damaged)
    }
}

impl Wire for IpNet {
    fn write(&self, out: &mut Out) {
        (self.addr(), self.prefix_len()).write(out);
    }

    fn read(input: &mut Input) -> Result<Self, Fault> {
        let (address, prefix) = Wire::read(input)?;
        Self::new(address, prefix).map_err(|_| Fault::Damaged)
    }
}

impl Wire for RangeInclusive<u16> {
    fn write(&self, out: &mut Out) {
        (*self.start(), *self.end()).write(out);
    }

    fn read(input: &mut Input) -> Result<Self, Fault> {
        Wire::read(input).map(|(start, end)| start..=end)
    }
}

/// Nanoseconds.
impl Wire for Duration {
    fn write(&self, out: &mut Out) {
        u64::try_from(self.as_nanos()).unwrap_or(u64::MAX).write(out);
    }

    fn read(input: &mut Input) -> Result<Self, Fault> {
        u64::read(input).map(Self::from_nanos)
    }
}

impl<T: Wire> Wire for Option<T> {
    fn write(&self, out: &mut Out) {
        match self {
            Some(value) => value.write(out),
            None => out.null(),
        }
    }

    #[inline(always)]
    fn read(input: &mut Input) -> Result<Self, Fault> {
        if input.take_if(Simple::Null) { Ok(None) } else { input.or_skip(T::read) }
    }

    fn absent() -> Option<Self> {
        Some(None)
    }

    fn heap_bytes(&self, measure: Measure) -> usize {
        self.as_ref().map_or(0, |value| value.heap_bytes(measure))
    }
}

fn write_pair(first: &impl Wire, second: &impl Wire, out: &mut Out) {
    out.array(2);
    first.write(out);
    second.write(out);
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn write(&self, out: &mut Out) {
        write_pair(&self.0, &self.1, out);
    }

    fn read(input: &mut Input) -> Result<Self, Fault> {
        let mut fields = input.fields()?;
        let pair = (fields.next(input)?, fields.next(input)?);
        fields.finish(input)?;
        Ok(pair)
    }

    fn heap_bytes(&self, measure: Measure) -> usize {
        self.0.heap_bytes(measure) + self.1.heap_bytes(measure)
    }
}

impl<T: Wire> Wire for [T; 2] {
    fn write(&self, out: &mut Out) {
        write_pair(&self[0], &self[1], out);
    }

    fn read(input: &mut Input) -> Result<Self, Fault> {
        <(T, T)>::read(input).map(Self::from)
    }

    fn heap_bytes(&self, measure: Measure) -> usize {
        bytes_of_items(self, measure)
    }
}

fn bytes_of_items<'a, T: Wire + 'a>(items: impl IntoIterator<Item = &'a T>, measure: Measure) -> usize {
    items.into_iter().map(|item| item.heap_bytes(measure)).sum()
}

impl<T: Wire> Wire for Vec<T> {
    fn write(&self, out: &mut Out) {
        T::write_list(self, out);
    }

    fn read(input: &mut Input) -> Result<Self, Fault> {
        T::read_list(input)
    }

    fn absent() -> Option<Self> {
        Some(Self::new())
    }

    fn heap_bytes(&self, measure: Measure) -> usize {
        allocation(self.capacity() * size_of::<T>()) + bytes_of_items(self, measure)
    }
}

impl<T: Wire> Wire for Arc<[T]> {
    fn write(&self, out: &mut Out) {
        T::write_list(self, out);
    }

    fn read(input: &mut Input) -> Result<Self, Fault> {
        let items = T::read_list(input)?;
        input.meter.charge(arc_allocation(size_of_val(&items[..])))?;
        Ok(items.into())
    }

    fn heap_bytes(&self, measure: Measure) -> usize {
        match measure {
            Measure::All => arc_allocation(size_of_val(&self[..])) + bytes_of_items(&self[..], measure),
            Measure::Clone => 0,
        }
    }
}

impl<T: Wire> Wire for Arc<T> {
    fn write(&self, out: &mut Out) {
        T::write(self, out);
    }

    fn read(input: &mut Input) -> Result<Self, Fault> {
        input.meter.charge(arc_allocation(size_of::<T>()))?;
        T::read(input).map(Self::new)
    }

    fn heap_bytes(&self, measure: Measure) -> usize {
        if measure == Measure::All { arc_allocation(size_of::<T>()) + T::heap_bytes(self, measure) } else { 0 }
    }
}

impl<T: Wire + Ord> Wire for BTreeSet<T> {
    fn write(&self, out: &mut Out) {
        out.array(self.len());
        self.iter().for_each(|item| item.write(out));
    }

    fn read(input: &mut Input) -> Result<Self, Fault> {
        let items = T::read_list(input)?;
        input.meter.charge(tree_allocation::<T>(items.len()))?;
        Ok(Self::from_iter(items))
    }

    fn absent() -> Option<Self> {
        Some(Self::new())
    }

    fn heap_bytes(&self, measure: Measure) -> usize {
        tree_allocation::<T>(self.len()) + bytes_of_items(self, measure)
    }
}

/// A list of pairs.
impl<K: Wire + Ord, V: Wire> Wire for BTreeMap<K, V> {
    fn write(&self, out: &mut Out) {
        out.array(self.len());
        self.iter().for_each(|(key, value)| write_pair(key, value, out));
    }

    fn read(input: &mut Input) -> Result<Self, Fault> {
        let pairs = <(K, V)>::read_list(input)?;
        input.meter.charge(tree_allocation::<(K, V)>(pairs.len()))?;
        Ok(Self::from_iter(pairs))
    }

    fn absent() -> Option<Self> {
        Some(Self::new())
    }

    fn heap_bytes(&self, measure: Measure) -> usize {
        let contents = bytes_of_items(self.keys(), measure) + bytes_of_items(self.values(), measure);
        tree_allocation::<(K, V)>(self.len()) + contents
    }
}
