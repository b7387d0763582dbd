//! `podpath redact`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use podpath_recording::{Chunker, Ending, Output, create_folder, end_mark, preamble, redact::Redactor};

use super::{
    Exit,
    files::{Files, OpenFile},
    notice,
    saving::say_written,
};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    files: Files,
    /// The file to write, once for each FILE; or one folder for all, such as public/, which is made if need be
    #[arg(short, long, required = true, value_name = "OUT")]
    output: Vec<PathBuf>,
    /// Replace files that exist
    #[arg(long)]
    force: bool,
}

impl Options {
    /// Without a slash at its end, a new name is a folder only if one file would not do and it looks like none.
    fn output_folder(&self, inputs: &[OpenFile]) -> Option<&Path> {
        let [output] = &self.output[..] else { return None };
        let needs_folder = inputs.len() > 1 || self.files.has_folder();
        let looks_like_file = output == "-" || output.extension().is_some() || output.exists();
        (Output::names_folder(output) || needs_folder && !looks_like_file).then_some(output)
    }

    /// Checks every output before any is written.
    fn outputs(&self, inputs: &[OpenFile]) -> Result<Vec<Output>> {
        let folder = self.output_folder(inputs);
        let paths = match folder {
            Some(folder) => inputs.iter().map(|input| folder.join(name_of_copy(&input.path))).collect(),
            None => self.output.clone(),
        };
        ensure!(paths.len() == inputs.len(), "give -o once for each recording, or once with a folder, such as public/");
        let originals: Vec<_> = inputs.iter().filter_map(|input| input.path.canonicalize().ok()).collect();
        for (index, path) in paths.iter().enumerate() {
            let name = path.display();
            let is_original = path.canonicalize().is_ok_and(|path| originals.contains(&path));
            ensure!(
                !is_original,
                "{name} is one of the recordings, and redacting cannot be undone. Write somewhere else"
            );
            ensure!(!paths[..index].contains(path), "two recordings would go to {name}. Give -o once for each");
        }
        if let Some(folder) = folder {
            create_folder(folder)?;
        }
        paths.iter().map(|path| Output::new(path, self.force)).collect()
    }
}

fn name_of_copy(input: &Path) -> &Path {
    match input.file_name() {
        Some(name) if input != "-" => Path::new(name),
        _ => Path::new("stdin.gz"),
    }
}

pub fn run(options: &Options) -> Result<Exit> {
    let inputs = options.files.open()?;
    let outputs = options.outputs(&inputs)?;
    let mut redactor = Redactor::default();
    for node in inputs.iter().flat_map(|input| &input.nodes) {
        let mut reader = node.read()?;
        reader.by_ref().for_each(|record| redactor.learn(&record));
        reader.check()?;
    }
    for (input, mut output) in inputs.iter().zip(outputs) {
        write_copy(input, &mut redactor, &mut output)?;
        say_written(&output, &format!("{} redacted", input.path.display()));
        warn_of_node_name(input, &output);
    }
    Ok(Exit::Healthy)
}

fn write_copy(input: &OpenFile, redactor: &mut Redactor, output: &mut Output) -> Result<()> {
    let headers: Vec<_> = input.nodes.iter().map(|node| redactor.header(node.header.clone())).collect();
    output.append(&preamble(&headers))?;
    let mut ending = None;
    let mut stop_reason = None;
    let mut skipped = 0;
    for (number, node) in input.nodes.iter().enumerate() {
        let mut reader = node.read()?;
        let mut chunker = Chunker::of_part(number);
        for record in &mut reader {
            if let Some(block) = chunker.push(&redactor.record(record)) {
                output.append(&block)?;
            }
        }
        output.append(&chunker.flush().unwrap_or_default())?;
        reader.check()?;
        ending = reader.ending;
        stop_reason = reader.stop_reason();
        skipped += reader.skipped();
    }
    if skipped > 0 {
        notice(format_args!(
            "a newer podpath wrote {}, and its copy lacks what this one cannot read",
            input.path.display()
        ));
    }
    match ending {
        Some(Ending::Whole) => output.append(&end_mark(stop_reason))?,
        _ => notice(format_args!("{} is cut off or damaged, so its copy ends early too", input.path.display())),
    }
    Ok(())
}

/// The TUI names the files that it saves after their node, and a copy in a folder keeps its original's name.
fn warn_of_node_name(input: &OpenFile, output: &Output) {
    /// A shorter name, such as `n1`, reveals nothing.
    const MIN_LENGTH: usize = 4;
    let path = output.name();
    let file_name = name_of_copy(Path::new(&path)).to_string_lossy();
    let mut hosts = input.nodes.iter().filter_map(|node| node.header.node.split('.').next());
    if !output.is_stream && hosts.any(|host| host.len() >= MIN_LENGTH && file_name.contains(host)) {
        notice(format_args!("{path} is named after its node. Rename it before you share it"));
    }
}
