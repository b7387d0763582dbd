//! Reads CBOR items, with what the format adds: fields by position, and skipping what is unknown.
//!
//! An event has some forty items, nearly all of one byte, so their heads are read inline. Calling minicbor for
//! each would take a third of the decoder's time.

use super::{Fault, Wire};
use crate::memory::Meter;

/// The top three bits of an item's first byte.
#[derive(Clone, Copy)]
enum Major {
    Unsigned = 0x00,
    Negative = 0x20,
    Bytes = 0x40,
    Text = 0x60,
    Array = 0x80,
}

/// The items that are one fixed byte.
#[derive(Clone, Copy)]
pub enum Simple {
    False = 0xf4,
    True = 0xf5,
    Null = 0xf6,
    Undefined = 0xf7,
}

/// A head's low five bits are its argument if they are below this, and else say how many bytes that takes.
const LONG_ARGUMENT: u8 = 24;

/// The bytes that are being read.
pub struct Input<'a> {
    pub rest: &'a [u8],
    pub meter: &'a mut Meter,
    /// How many entries, fields and variants were not understood.
    pub skipped: u64,
}

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8], meter: &'a mut Meter) -> Self {
        Self { rest: bytes, meter, skipped: 0 }
    }

    #[inline(always)]
    fn is_next(&self, major: Major) -> bool {
        self.rest.first().is_some_and(|first| first & 0xe0 == major as u8)
    }

    /// Takes the head of an item of this type, and returns its value or its length.
    #[inline(always)]
    fn head(&mut self, major: Major) -> Result<u64, Fault> {
        let low_bits = self.rest.split_off_first().ok_or(Fault::Damaged)? ^ major as u8;
        if low_bits < LONG_ARGUMENT {
            return Ok(low_bits.into());
        }
        let (argument, length) = long_argument(low_bits, self.rest);
        self.rest = self.rest.get(length..).ok_or(Fault::Damaged)?;
        Ok(argument)
    }

    #[inline(always)]
    fn string(&mut self, major: Major) -> Result<&'a [u8], Fault> {
        let length = narrow(self.head(major)?)?;
        self.rest.split_off(..length).ok_or(Fault::Damaged)
    }

    #[inline(always)]
    pub fn unsigned<T: TryFrom<u64>>(&mut self) -> Result<T, Fault> {
        narrow(self.head(Major::Unsigned)?)
    }

    #[inline(always)]
    pub fn signed<T: TryFrom<i64>>(&mut self) -> Result<T, Fault> {
        let is_negative = self.is_next(Major::Negative);
        let argument: i64 = narrow(self.head(if is_negative { Major::Negative } else { Major::Unsigned })?)?;
        narrow(if is_negative { -1 - argument } else { argument })
    }

    #[inline(always)]
    pub fn bool(&mut self) -> Result<bool, Fault> {
        let is_true = self.take_if(Simple::True);
        if is_true || self.take_if(Simple::False) { Ok(is_true) } else { Err(Fault::Damaged) }
    }

    #[inline(always)]
    pub fn bytes(&mut self) -> Result<&'a [u8], Fault> {
        self.string(Major::Bytes)
    }

    pub fn text(&mut self) -> Result<&'a str, Fault> {
        str::from_utf8(self.string(Major::Text)?).map_err(|_| Fault::Damaged)
    }

    /// Starts an array, and returns its length.
    #[inline(always)]
    pub fn array(&mut self) -> Result<u64, Fault> {
        self.head(Major::Array)
    }

    /// Starts a struct.
    #[inline(always)]
    pub fn fields(&mut self) -> Result<Fields, Fault> {
        Ok(Fields { left: self.array()? })
    }

    /// Starts a variant, and returns its number.
    #[inline(always)]
    pub fn variant(&mut self) -> Result<(u32, Fields), Fault> {
        let left = if self.is_next(Major::Array) { self.array()?.checked_sub(1).ok_or(Fault::Damaged)? } else { 0 };
        Ok((self.unsigned()?, Fields { left }))
    }

    /// Takes the next item if it is this one.
    #[inline(always)]
    pub fn take_if(&mut self, item: Simple) -> bool {
        self.rest.strip_prefix(&[item as u8]).map(|rest| self.rest = rest).is_some()
    }

    /// Reads the next item, or skips it if it holds an unknown variant.
    #[inline(always)]
    pub fn or_skip<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T, Fault>) -> Result<Option<T>, Fault> {
        let start = self.rest;
        match read(self) {
            Ok(value) => Ok(Some(value)),
            Err(Fault::Unknown) => {
                self.rest = start;
                self.skip(1).map(|()| None)
            }
            Err(fault) => Err(fault),
        }
    }

    #[inline(always)]
    fn skip(&mut self, items: u64) -> Result<(), Fault> {
        self.rest = after(items, self.rest).ok_or(Fault::Damaged)?;
        self.skipped += items;
        Ok(())
    }
}

/// What follows the first `items` in `bytes`.
#[cold]
fn after(items: u64, bytes: &[u8]) -> Option<&[u8]> {
    let mut cbor = minicbor::Decoder::new(bytes);
    (0..items).try_for_each(|_| cbor.skip()).ok()?;
    bytes.get(cbor.position()..)
}

/// The argument at the start of `bytes`, and its length. That is too large if the head is cut, or is of another type
/// and so has more than its low bits left. Two plain numbers come back in registers.
#[inline(never)]
fn long_argument(low_bits: u8, bytes: &[u8]) -> (u64, usize) {
    match (low_bits - LONG_ARGUMENT, bytes) {
        (0, &[byte, ..]) => (byte.into(), 1),
        (1, _) if let Some(&two) = bytes.first_chunk() => (u16::from_be_bytes(two).into(), 2),
        (2, _) if let Some(&four) = bytes.first_chunk() => (u32::from_be_bytes(four).into(), 4),
        (3, _) if let Some(&eight) = bytes.first_chunk() => (u64::from_be_bytes(eight), 8),
        _ => (0, usize::MAX),
    }
}

#[inline(always)]
fn narrow<Wide, Narrow: TryFrom<Wide>>(number: Wide) -> Result<Narrow, Fault> {
    number.try_into().map_err(|_| Fault::Damaged)
}

/// The fields of a struct or variant that have not been read yet.
pub struct Fields {
    left: u64,
}

impl Fields {
    /// Whether the writer had the next field. If so, it must be read now.
    #[inline(always)]
    pub fn advance(&mut self) -> bool {
        self.left.checked_sub(1).map(|left| self.left = left).is_some()
    }

    #[inline(always)]
    pub fn next<T: Wire>(&mut self, input: &mut Input) -> Result<T, Fault> {
        if self.advance() { T::read(input) } else { T::absent().ok_or(Fault::Damaged) }
    }

    /// Skips the fields that a newer podpath added.
    #[inline(always)]
    pub fn finish(self, input: &mut Input) -> Result<(), Fault> {
        if self.left == 0 { Ok(()) } else { input.skip(self.left) }
    }
}

#[cfg(test)]
mod tests {
    use minicbor::Decoder;
    use proptest::prelude::*;

    use super::*;

    /// Both must give the same value and stop at the same byte, or both must fail.
    fn assert_same<'a, T: PartialEq + std::fmt::Debug>(
        bytes: &'a [u8],
        own: impl Fn(&mut Input) -> Result<T, Fault>,
        library: impl Fn(&mut Decoder<'a>) -> Option<T>,
    ) {
        let (mut meter, mut cbor) = (Meter::default(), Decoder::new(bytes));
        let mut input = Input::new(bytes, &mut meter);
        let read = own(&mut input).ok().map(|value| (value, bytes.len() - input.rest.len()));
        assert_eq!(read, library(&mut cbor).map(|value| (value, cbor.position())), "{bytes:x?}");
    }

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn every_head_reads_as_minicbor_reads_it(
            rest in prop::collection::vec(prop_oneof![Just(0), 0..8u8, any::<u8>()], 0..14),
        ) {
            for first in 0..=u8::MAX {
                let bytes = &[&[first], &rest[..]].concat();
                assert_same(bytes, |input| input.unsigned(), |cbor| cbor.u8().ok());
                assert_same(bytes, |input| input.unsigned(), |cbor| cbor.u64().ok());
                assert_same(bytes, |input| input.signed(), |cbor| cbor.i32().ok());
                assert_same(bytes, |input| input.signed(), |cbor| cbor.i64().ok());
                assert_same(bytes, |input| input.bool(), |cbor| cbor.bool().ok());
                assert_same(bytes, |input| input.array(), |cbor| cbor.array().ok()?);
                assert_same(bytes, |input| input.bytes().map(Vec::from), |cbor| cbor.bytes().ok().map(Vec::from));
                assert_same(bytes, |input| input.text().map(String::from), |cbor| cbor.str().ok().map(String::from));
            }
        }
    }
}
