//! `podpath redact`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Args;
use podpath_recording::{Chunker, Ending, Output, end_mark, preamble, redact::Redactor};

use super::{Exit, notice, report::Files, session::say_written};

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
    for recording in recordings.iter().flatten() {
        recording.read()?.for_each(|record| redactor.learn(&record));
    }
    for ((parts, mut output), path) in recordings.iter().zip(outputs).zip(&options.files.paths) {
        output.append(&preamble(&parts.iter().map(|part| redactor.header(part.header.clone())).collect::<Vec<_>>()))?;
        let mut ending = None;
        for (number, part) in parts.iter().enumerate() {
            let (mut reader, mut chunker) = (part.read()?, Chunker::of_part(number));
            for record in &mut reader {
                chunker.push(&redactor.record(record)).iter().try_for_each(|sealed| output.append(sealed))?;
            }
            output.append(&chunker.flush().unwrap_or_default())?;
            ending = reader.ending;
        }
        match ending {
            Some(Ending::Whole) => output.append(&end_mark())?,
            _ => notice(format_args!("{} is cut off or damaged, so its copy ends early too", path.display())),
        }
        say_written(&output, &format!("{} redacted", path.display()));
    }
    Ok(Exit::Healthy)
}
