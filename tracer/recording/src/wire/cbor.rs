//! CBOR items, with what the format adds: fields by position, and skipping what is unknown.

use std::convert::Infallible;

use minicbor::{Decoder, Encoder, data::Type, encode};

use super::{Fault, Wire};
use crate::memory::Meter;

/// The bytes that are being written.
#[derive(Default)]
pub struct Out(pub Vec<u8>);

/// minicbor has this for `Vec` only with its `alloc` feature, with which skipping an item can take unlimited memory.
impl encode::Write for Out {
    type Error = Infallible;

    fn write_all(&mut self, bytes: &[u8]) -> Result<(), Infallible> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }
}

impl Out {
    /// For minicbor's own types.
    pub fn put(&mut self, item: impl encode::Encode<()>) {
        Encoder::new(self).encode(item).expect("a vector takes any length");
    }

    pub fn array(&mut self, length: usize) {
        Encoder::new(self).array(length as u64).expect("a vector takes any length");
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        Encoder::new(self).bytes(bytes).expect("a vector takes any length");
    }

    pub fn null(&mut self) {
        Encoder::new(self).null().expect("a vector takes any length");
    }

    pub fn undefined(&mut self) {
        Encoder::new(self).undefined().expect("a vector takes any length");
    }

    /// Starts a variant, whose fields must follow. One without fields is just its number.
    pub fn variant(&mut self, number: u32, fields: usize) {
        if fields > 0 {
            self.array(1 + fields);
        }
        self.put(number);
    }
}

/// The bytes that are being read.
pub struct Input<'a> {
    pub cbor: Decoder<'a>,
    pub meter: &'a mut Meter,
    /// How many entries, fields and variants were not understood.
    pub skipped: u64,
}

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8], meter: &'a mut Meter) -> Self {
        Self { cbor: Decoder::new(bytes), meter, skipped: 0 }
    }

    /// Starts an array, and returns its length.
    pub fn array(&mut self) -> Result<u64, Fault> {
        self.cbor.array()?.ok_or(Fault::Damaged)
    }

    /// Starts a struct.
    pub fn fields(&mut self) -> Result<Fields, Fault> {
        self.array().map(|left| Fields { left })
    }

    /// Starts a variant, and returns its number.
    pub fn variant(&mut self) -> Result<(u32, Fields), Fault> {
        let left = match self.cbor.datatype()? {
            Type::Array => self.array()?.checked_sub(1).ok_or(Fault::Damaged)?,
            _ => 0,
        };
        Ok((self.cbor.u32()?, Fields { left }))
    }

    /// Takes the next item if it is of this type, which must be null or undefined.
    pub fn take_if(&mut self, mark: Type) -> Result<bool, Fault> {
        let is_next = self.cbor.datatype()? == mark;
        if is_next {
            self.cbor.set_position(self.cbor.position() + 1);
        }
        Ok(is_next)
    }

    /// Reads the next item, or skips it if it holds an unknown variant.
    pub fn or_skip<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T, Fault>) -> Result<Option<T>, Fault> {
        let start = self.cbor.position();
        match read(self) {
            Ok(value) => Ok(Some(value)),
            Err(Fault::Unknown) => {
                self.cbor.set_position(start);
                self.skip().map(|()| None)
            }
            Err(fault) => Err(fault),
        }
    }

    fn skip(&mut self) -> Result<(), Fault> {
        self.skipped += 1;
        Ok(self.cbor.skip()?)
    }
}

/// The fields of a struct or variant that have not been read yet.
pub struct Fields {
    left: u64,
}

impl Fields {
    /// Whether the writer had the next field. If so, it must be read now.
    pub fn advance(&mut self) -> bool {
        let has_next = self.left > 0;
        self.left -= u64::from(has_next);
        has_next
    }

    pub fn next<T: Wire>(&mut self, input: &mut Input) -> Result<T, Fault> {
        if self.advance() { T::read(input) } else { T::absent().ok_or(Fault::Damaged) }
    }

    /// Skips the fields that a newer podpath added.
    pub fn finish(self, input: &mut Input) -> Result<(), Fault> {
        (0..self.left).try_for_each(|_| input.skip())
    }
}
