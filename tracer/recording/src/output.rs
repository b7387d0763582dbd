//! Where a recording goes: a file that only its owner can read, or standard output.

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Write},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};

use crate::owner;

enum Destination {
    Stdout,
    /// The file is made at the first write, so that a run that cannot start leaves things as they were.
    NewFile,
    /// The same, in place of a file that exists.
    Replacement,
    Open(File),
}

pub struct Output {
    path: PathBuf,
    destination: Destination,
    /// It is stdout, a pipe or a device, which podpath can neither rewrite nor give to a user.
    pub is_stream: bool,
    /// podpath runs under sudo, and the file could not be given to the user who ran it.
    pub stays_with_root: bool,
    /// The size of the file so far.
    pub written: u64,
}

impl Output {
    pub fn new(path: &Path, may_replace: bool) -> Result<Self> {
        let destination = Self::choose_destination(path, may_replace)?;
        let is_stream = matches!(destination, Destination::Stdout | Destination::Open(_));
        Ok(Self { path: path.to_owned(), destination, is_stream, stays_with_root: false, written: 0 })
    }

    fn choose_destination(path: &Path, may_replace: bool) -> Result<Destination> {
        let name = path.display();
        if path == "-" || path == "/dev/stdout" {
            ensure!(
                !io::stdout().is_terminal(),
                "a recording is binary, and stdout is a terminal. Give -o a file, or run ssh and kubectl without -t"
            );
            return Ok(Destination::Stdout);
        }
        if Self::names_folder(path) {
            bail!("{name} is a folder. Give -o a file's name");
        }
        if let Ok(existing) = fs::metadata(path)
            && !existing.is_file()
        {
            #[cfg(unix)]
            ensure!(
                !std::os::unix::fs::FileTypeExt::is_block_device(&existing.file_type()),
                "{name} is a disk, and a recording would overwrite it. Give -o a file's name"
            );
            let stream = File::options().write(true).open(path).with_context(|| format!("cannot write to {name}"))?;
            return Ok(Destination::Open(stream));
        }
        if fs::symlink_metadata(path).is_ok() {
            ensure!(may_replace, "{name} exists. Give another name, or --force to replace it");
            return Ok(Destination::Replacement);
        }
        let folder = folder_of(path);
        ensure!(folder.is_dir(), "cannot write {name}: there is no folder {}", folder.display());
        Ok(Destination::NewFile)
    }

    /// Whether the path is a folder that exists, or ends in a slash.
    pub fn names_folder(path: &Path) -> bool {
        path.is_dir() || path.to_string_lossy().ends_with(path::is_separator)
    }

    pub fn is_stdout(&self) -> bool {
        matches!(self.destination, Destination::Stdout)
    }

    pub fn name(&self) -> String {
        if self.is_stdout() { "stdout".to_owned() } else { self.path.display().to_string() }
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let written = match &mut self.destination {
            Destination::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            Destination::NewFile => self.create(bytes),
            Destination::Replacement => return self.replace(|file| file.write_all(bytes)),
            Destination::Open(file) => file.write_all(bytes),
        };
        written.with_context(|| format!("cannot write to {}", self.name()))?;
        self.written += bytes.len() as u64;
        Ok(())
    }

    fn create(&mut self, bytes: &[u8]) -> io::Result<()> {
        // `create_new` fails on a file or a symlink that has appeared since the check.
        let mut file = owner::private_file_options().write(true).create_new(true).open(&self.path)?;
        self.stays_with_root = !owner::hand_over_file(&file, None, folder_of(&self.path));
        let written = file.write_all(bytes);
        self.destination = Destination::Open(file);
        written
    }

    /// Writes a new file and renames it, so the old content stays until the new is whole. A symlink is replaced itself,
    /// and the file that it points to is left alone.
    pub fn replace(&mut self, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        self.write_and_rename(fill).with_context(|| format!("cannot write to {}", self.name()))
    }

    fn write_and_rename(&mut self, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        let folder = folder_of(&self.path);
        // A temporary file is private to its owner from the start.
        let mut temporary = tempfile::Builder::new().prefix(".podpath-").tempfile_in(folder)?;
        fill(temporary.as_file_mut())?;
        self.stays_with_root = !owner::hand_over_file(temporary.as_file(), Some(&self.path), folder);
        let file = temporary.persist(&self.path)?;
        self.written = file.metadata()?.len();
        self.destination = Destination::Open(file);
        Ok(())
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes a folder for recordings, and any that are missing above it. Those that exist are left as they are.
pub fn create_folder(path: &Path) -> Result<()> {
    let mut folder = PathBuf::new();
    for component in path.components() {
        folder.push(component);
        if !folder.is_dir() {
            owner::create_private_folder(&folder)
                .with_context(|| format!("cannot make the folder {}", folder.display()))?;
        }
    }
    Ok(())
}
