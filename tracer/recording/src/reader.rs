//! Reads a recording as far as it is sound, and says why a file is none.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    os::{fd::AsFd, unix::fs::FileExt},
    path::Path,
    sync::Arc,
};

use flate2::bufread::MultiGzDecoder;
use podpath_model::{Record, Time};

use super::{
    Header,
    codec::{Decoder, split_part},
    container::{Headers, MAGIC, MAX_BLOCK_BYTES, VERSION, checksum},
};

/// Its own, and those of people who pack it again.
const MAX_GZIP_LAYERS: usize = 3;
/// Each takes a thread, and each pair is compared.
pub const MAX_NODES: usize = 100;
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_PIPED_BYTES: u64 = 4 << 30;
const PCAPNG: &[u8] = b"\n\r\r\n";

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is empty")]
    Empty,
    #[error("it is {0}, not a podpath recording. {1}")]
    Foreign(&'static str, &'static str),
    #[error("it has format version {0}, and this podpath reads up to version {VERSION}. Use a newer podpath")]
    Newer(u32),
    #[error("it is cut off before its first record")]
    Cut,
    #[error(
        "it is damaged before its first record. Copy it again as a binary file; `kubectl exec -t` and `ssh -t` change the bytes"
    )]
    Damaged,
}

/// Why the records came to an end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    Whole,
    Cut,
    Damaged,
}

impl From<io::Error> for Ending {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Cut } else { Self::Damaged }
    }
}

impl From<Ending> for ReadError {
    fn from(ending: Ending) -> Self {
        if ending == Ending::Damaged { Self::Damaged } else { Self::Cut }
    }
}

/// One node's part of a file, which can be read any number of times.
pub struct Recording {
    pub header: Header,
    pub first_tick: Time,
    file: Arc<File>,
    part: usize,
}

impl Recording {
    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Vec<Self>, ReadError> {
        let mut file = if path == "-" { io::stdin().as_fd().try_clone_to_owned()?.into() } else { File::open(path)? };
        if !file.metadata()?.is_file() {
            // What is no recording is refused before any more of it is copied.
            let mut start = Vec::new();
            (&file).take(MAX_HEADER_BYTES).read_to_end(&mut start)?;
            Reader::new(io::Cursor::new(start.clone()), 0)?;
            let mut copy = tempfile::tempfile()?;
            if io::copy(&mut start.chain(file).take(MAX_PIPED_BYTES), &mut copy)? == MAX_PIPED_BYTES {
                return Err(io::Error::other("a pipe can bring 4 GiB at most; give a file").into());
            }
            file = copy;
        }
        let file = Arc::new(file);
        let open_part = |(part, header)| {
            let mut reader = Reader::new(FromStart(file.clone(), 0), part)?;
            let first_tick = reader.find_map(|record| record.tick());
            Ok(Self {
                first_tick: first_tick.ok_or(reader.ending.unwrap_or(Ending::Cut))?,
                header,
                file: file.clone(),
                part,
            })
        };
        Reader::new(FromStart(file.clone(), 0), 0)?.headers.into_iter().enumerate().map(open_part).collect()
    }

    pub fn read(&self) -> Result<Reader, ReadError> {
        Reader::new(FromStart(self.file.clone(), 0), self.part)
    }
}

/// Readers of one file each have their own position.
struct FromStart(Arc<File>, u64);

impl Read for FromStart {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&length| self.1 += length as u64)
    }
}

pub struct Reader {
    pub headers: Vec<Header>,
    /// Whose records it gives.
    part: usize,
    /// `None` while there is more.
    pub ending: Option<Ending>,
    input: Box<dyn BufRead + Send>,
    decoder: Decoder,
    block: Vec<u8>,
    position: usize,
}

impl Reader {
    pub fn new(input: impl Read + Send + 'static, part: usize) -> Result<Self, ReadError> {
        let mut input: Box<dyn BufRead + Send> = Box::new(BufReader::new(input));
        if input.fill_buf()?.is_empty() {
            return Err(ReadError::Empty);
        }
        for _ in 0..MAX_GZIP_LAYERS {
            if input.fill_buf().map_err(Ending::from)?.first() == Some(&0x1f) {
                input = Box::new(BufReader::with_capacity(64 << 10, MultiGzDecoder::new(input)));
            }
        }
        // pcapng begins with a line end.
        let is_pcapng = input.fill_buf().map_err(Ending::from)?.starts_with(PCAPNG);
        let mut line = |limit| {
            let mut line = Vec::new();
            input.by_ref().take(limit).read_until(b'\n', &mut line).map(|_| line).map_err(Ending::from)
        };
        check_version(&if is_pcapng { PCAPNG.to_vec() } else { line(512)? })?;
        let json = line(MAX_HEADER_BYTES)?;
        let header = serde_json::from_slice(&json).ok().filter(|_| json.ends_with(b"}\n"));
        let header = header.filter(|all: &Headers| all.others.len() < MAX_NODES);
        let Headers { first, others } =
            header.ok_or(if json.ends_with(b"\n") { ReadError::Damaged } else { ReadError::Cut })?;
        Ok(Self {
            headers: [vec![first], others].concat(),
            part,
            ending: None,
            input,
            decoder: Decoder::default(),
            block: Vec::new(),
            position: 0,
        })
    }

    fn read_block(&mut self) -> Result<(), Ending> {
        let mut head = [[0; 4]; 2];
        self.input.read_exact(head.as_flattened_mut())?;
        let [length, sum] = head.map(u32::from_le_bytes);
        if length > MAX_BLOCK_BYTES {
            return Err(Ending::Damaged);
        }
        (self.position, self.block) = (0, Vec::new());
        if self.input.by_ref().take(length.into()).read_to_end(&mut self.block)? < length as usize {
            return Err(Ending::Cut);
        }
        if checksum(&self.block) != sum {
            return Err(Ending::Damaged);
        }
        self.decoder.begin_block();
        let (part, records) = split_part(&self.block);
        self.position = self.block.len() - if part == self.part { records.len() } else { 0 };
        match length {
            // A crash can leave zeroes in place of a file's last blocks, and two recordings can have been joined.
            0 if self.input.fill_buf().is_ok_and(|rest| !rest.is_empty()) => Err(Ending::Damaged),
            0 => Err(Ending::Whole),
            _ => Ok(()),
        }
    }

    pub fn is_between_blocks(&self) -> bool {
        self.position == self.block.len()
    }

    fn read_record(&mut self) -> Result<Record, Ending> {
        while self.is_between_blocks() {
            self.read_block()?;
        }
        let mut rest = &self.block[self.position..];
        let record = self.decoder.next(&mut rest).ok_or(Ending::Damaged)?;
        self.position = self.block.len() - rest.len();
        Ok(record)
    }
}

impl Iterator for Reader {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        if self.ending.is_some() {
            return None;
        }
        self.read_record().inspect_err(|&ending| self.ending = Some(ending)).ok()
    }
}

fn check_version(line: &[u8]) -> Result<(), ReadError> {
    const MAKE_ONE: &str = "`podpath record -o FILE` makes one";
    let Some(version) = line.strip_prefix(MAGIC.as_bytes()) else {
        return Err(match line {
            [] => ReadError::Empty,
            _ if MAGIC.as_bytes().starts_with(line) => ReadError::Cut,
            [0xd4 | 0x4d, 0xc3 | 0x3c, 0xb2, 0xa1, ..] | [0xa1, 0xb2, ..] | PCAPNG => ReadError::Foreign(
                "a packet capture (pcap or pcapng)",
                "Those have no drops, routes or rules; `podpath record -o FILE` records them",
            ),
            [b'P', b'K', 3, 4, ..] => ReadError::Foreign("a zip archive", "Unpack it first"),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', ..] | [b'B', b'Z', b'h', ..] => {
                ReadError::Foreign("packed with zstd, xz or bzip2", "Unpack it first")
            }
            _ if line.get(257..262) == Some(b"ustar") => ReadError::Foreign("a tar archive", "Unpack it first"),
            [b'{', ..] => ReadError::Foreign("JSON", MAKE_ONE),
            [b'<', ..] => ReadError::Foreign("a web page", "Download the attachment itself"),
            _ if line.starts_with(b"tracing ") => ReadError::Foreign(
                "podpath's notices",
                "Record again, with stderr kept apart: without `2>&1`, `kubectl exec -t` or `ssh -t`",
            ),
            _ => ReadError::Foreign("some other kind of file", MAKE_ONE),
        });
    };
    match str::from_utf8(version.strip_suffix(b"\n").ok_or(ReadError::Cut)?).ok().and_then(|number| number.parse().ok())
    {
        Some(1..=VERSION) => Ok(()),
        Some(version) if version > VERSION => Err(ReadError::Newer(version)),
        _ => Err(ReadError::Damaged),
    }
}
