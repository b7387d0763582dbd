//! Writes the man pages and the shell completions into a folder, for `cargo xtask dist`.

use std::{env, fs, io, path::PathBuf};

use clap_complete::Shell;

fn main() -> io::Result<()> {
    let folder = PathBuf::from(env::args_os().nth(1).ok_or(io::Error::other("give a folder"))?);
    let (pages, completions) = (folder.join("man"), folder.join("completions"));
    [&pages, &completions].into_iter().try_for_each(fs::create_dir_all)?;
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        clap_complete::generate_to(shell, &mut podpath::cli::command(), "podpath", &completions)?;
    }
    clap_mangen::generate_to(podpath::cli::command(), pages)
}
