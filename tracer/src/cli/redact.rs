//! `podpath redact`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Args;

use super::{Exit, notice, report::Files, session::say_written};
use crate::{
    recording::{Chunker, Ending, Output, end_mark, preamble},
    redact::Redactor,
};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    files: Files,
    /// The file to write, once for each FILE; or one folder for all
    #[arg(short, long, required = true, value_name = "OUT")]
    output: Vec<PathBuf>,
    /// Replace files that exist
    #[arg(long)]
    force: bool,
}

impl Options {
    fn outputs(&self) -> Result<Vec<Output>> {
        let inputs = &self.files.paths;
        let paths = match &self.output[..] {
            [folder] if folder.is_dir() => {
                inputs.iter().map(|input| folder.join(input.file_name().unwrap_or_default())).collect()
            }
            paths if paths.len() == inputs.len() => paths.to_vec(),
            _ => bail!("give -o once for each recording, or once with a folder that exists"),
        };
        for (index, path) in paths.iter().enumerate() {
            let is_input = inputs.iter().any(|input| {
                input.canonicalize().is_ok_and(|input| path.canonicalize().is_ok_and(|path| path == input))
            });
            ensure!(
                !is_input,
                "{} is one of the recordings, and redacting cannot be undone. Write somewhere else",
                path.display()
            );
            ensure!(
                !paths[..index].contains(path),
                "two recordings would go to {}. Give -o once for each",
                path.display()
            );
        }
        paths.iter().map(|path| Output::new(path, self.force)).collect()
    }
}

pub fn run(options: &Options) -> Result<Exit> {
    let (recordings, outputs, mut redactor) = (options.files.open()?, options.outputs()?, Redactor::default());
    for recording in &recordings {
        recording.read()?.for_each(|record| redactor.learn(&record));
    }
    for ((recording, mut output), path) in recordings.iter().zip(outputs).zip(&options.files.paths) {
        let (mut reader, mut chunker) = (recording.read()?, Chunker::default());
        output.append(&preamble(&redactor.header(recording.header.clone())))?;
        for record in &mut reader {
            chunker.push(&redactor.record(record)).iter().try_for_each(|sealed| output.append(sealed))?;
        }
        output.append(&chunker.flush().unwrap_or_default())?;
        match reader.ending {
            Some(Ending::Whole) => output.append(&end_mark())?,
            _ => notice(format_args!("{} is cut off or damaged, so its copy ends early too", path.display())),
        }
        say_written(&output, &format!("{} redacted", path.display()));
    }
    Ok(Exit::Healthy)
}
