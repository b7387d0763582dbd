//! The recent past, kept in memory as sealed blocks.

use std::{
    collections::VecDeque,
    io::{self, Read, Write},
    time::Duration,
};

use flate2::bufread::GzDecoder;
use podpath_model::{NodeState, Time};

use super::{
    Chunker,
    codec::{Decoder, split_part},
};

pub struct Ring {
    window: Duration,
    max_bytes: u64,
    /// Each with the time at which it was sealed.
    blocks: VecDeque<(Time, Vec<u8>)>,
    bytes: u64,
    /// What the blocks that are gone added up to, once there are any.
    before: Option<NodeState>,
    decoder: Decoder,
}

impl Ring {
    pub fn new(window: Duration, max_bytes: u64) -> Self {
        Self { window, max_bytes, blocks: VecDeque::new(), bytes: 0, before: None, decoder: Decoder::default() }
    }

    pub fn push(&mut self, now: Time, sealed: Vec<u8>) {
        self.bytes += sealed.len() as u64;
        self.blocks.push_back((now, sealed));
        while let Some((_, oldest)) =
            self.blocks.pop_front_if(|(time, _)| self.bytes > self.max_bytes || now.since(*time) > self.window)
        {
            self.bytes -= oldest.len() as u64;
            let mut block = Vec::new();
            GzDecoder::new(&oldest[..]).read_to_end(&mut block).expect("this process packed it");
            let (state, mut rest) = (self.before.get_or_insert_default(), split_part(&block[8..]).1);
            self.decoder.begin_block();
            std::iter::from_fn(|| self.decoder.next(&mut rest)).for_each(|record| state.apply(&record));
        }
    }

    /// Its blocks, after the state that they start from.
    pub fn write(&self, part: usize, out: &mut impl Write) -> io::Result<()> {
        out.write_all(&Chunker::encode(part, self.before.iter().flat_map(NodeState::records)))?;
        self.blocks.iter().try_for_each(|(_, sealed)| out.write_all(sealed))
    }
}
