//! Opens a file, so that each of its nodes can be read any number of times.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::Path,
    sync::{Arc, LazyLock, Mutex},
};

use podpath_model::{Header, Time};

use super::{ReadError, Reader, blocks::MAX_HEADER_BYTES, error::Halt};
use crate::{Budget, Ending};

const MAX_PIPED_BYTES: u64 = 4 << 30;

/// Memory is the process's, so all the files that it opens share one limit.
static PROCESS_BUDGET: LazyLock<Arc<Budget>> = LazyLock::new(Arc::default);

/// One node's part of a file.
pub struct Recording {
    pub header: Header,
    pub first_tick: Time,
    file: Arc<OpenFile>,
    part: usize,
}

struct OpenFile {
    file: Mutex<File>,
    bytes: u64,
    budget: Arc<Budget>,
}

impl Recording {
    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Vec<Self>, ReadError> {
        Self::open_within(path, &PROCESS_BUDGET)
    }

    pub fn open_within(path: &Path, budget: &Arc<Budget>) -> Result<Vec<Self>, ReadError> {
        let mut file = if path == "-" { copy_of(io::stdin())? } else { File::open(path)? };
        if !file.metadata()?.is_file() {
            file = copy_of(file)?;
        }
        let bytes = file.metadata()?.len();
        budget.allow_for_file(bytes);
        let file = Arc::new(OpenFile { file: file.into(), bytes, budget: budget.clone() });
        let open_part = |(part, header)| {
            let mut reader = file.read(part)?;
            let first_tick = reader.find_map(|record| record.tick());
            reader.check()?;
            let first_tick = first_tick.ok_or(Halt::Ended(reader.ending.unwrap_or(Ending::Cut)))?;
            Ok(Self { header, first_tick, file: file.clone(), part })
        };
        file.read(0)?.headers.into_iter().enumerate().map(open_part).collect()
    }

    pub fn read(&self) -> Result<Reader, ReadError> {
        self.file.read(self.part)
    }

    pub fn shares_file_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file)
    }
}

impl OpenFile {
    fn read(self: &Arc<Self>, part: usize) -> Result<Reader, ReadError> {
        Reader::within(Cursor { file: self.clone(), position: 0 }, Some(self.bytes), part, &self.budget)
    }
}

/// A pipe can be read only once, so it is copied to a temporary file.
fn copy_of(mut pipe: impl Read) -> Result<File, ReadError> {
    // What is no recording is refused before any more of it is copied.
    let mut start = Vec::new();
    pipe.by_ref().take(MAX_HEADER_BYTES).read_to_end(&mut start)?;
    Reader::within(io::Cursor::new(start.clone()), Some(start.len() as u64), 0, &Arc::default())?;
    let mut copy = tempfile::tempfile()?;
    if io::copy(&mut start.chain(pipe).take(MAX_PIPED_BYTES), &mut copy)? == MAX_PIPED_BYTES {
        return Err(io::Error::other("a pipe can bring 4 GiB at most; give a file").into());
    }
    Ok(copy)
}

/// One reader's own position in a file that others read too.
struct Cursor {
    file: Arc<OpenFile>,
    position: u64,
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut file = self.file.file.lock().expect("no holder panics");
        file.seek(SeekFrom::Start(self.position))?;
        let length = file.read(buffer)?;
        self.position += length as u64;
        Ok(length)
    }
}
