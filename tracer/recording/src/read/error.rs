//! Why a file cannot be read.

use std::io;

use crate::{
    Ending,
    container::{MAGIC, VERSION},
    memory::OverLimit,
    wire::Fault,
};

pub const PCAPNG: &[u8] = b"\n\r\r\n";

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
    #[error(transparent)]
    Refused(#[from] Refusal),
}

/// A limit that a file is past.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Memory(#[from] OverLimit),
    #[error("the file unpacks to over a thousand times its size, which no real recording does")]
    Unpacking,
}

/// Why there is no next record.
pub enum Halt {
    Ended(Ending),
    Refused(Refusal),
}

impl From<io::Error> for Halt {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Ended(Ending::Cut),
            io::ErrorKind::FileTooLarge => Self::Refused(Refusal::Unpacking),
            _ => Self::Ended(Ending::Damaged),
        }
    }
}

impl From<OverLimit> for Halt {
    fn from(refusal: OverLimit) -> Self {
        Self::Refused(refusal.into())
    }
}

impl From<Fault> for Halt {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::OverLimit(refusal) => refusal.into(),
            Fault::Damaged | Fault::Unknown => Self::Ended(Ending::Damaged),
        }
    }
}

/// For a file that halts before its first record.
impl From<Halt> for ReadError {
    fn from(halt: Halt) -> Self {
        match halt {
            Halt::Ended(Ending::Damaged) => Self::Damaged,
            Halt::Ended(Ending::Cut | Ending::Whole) => Self::Cut,
            Halt::Refused(refusal) => refusal.into(),
        }
    }
}

/// Names the files that people give by mistake, by their first line.
pub fn identify_foreign(line: &[u8]) -> ReadError {
    const MAKE_ONE: &str = "`podpath record -o FILE` makes one";
    match line {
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
    }
}
