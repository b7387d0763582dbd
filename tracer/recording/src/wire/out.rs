//! Writes CBOR items.

use std::convert::Infallible;

use minicbor::{Encoder, encode};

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
