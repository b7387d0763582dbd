//! Reads the command line the way that people who know kubectl and tcpdump type it.

use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::Command;
use podpath_model::spec::{did_you_mean, starts_expression};

/// kubectl's `yaml` and `wide` are among them, so that they get an error and do not become the name of a file.
const FORMATS: [&str; 8] = ["text", "json", "markdown", "md", "junit", "pcapng", "yaml", "wide"];

/// Turns `-o json` into `--format=json`. Any other value of `-o` is a file.
pub fn with_format_option(arguments: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let is_format = |text: &str| FORMATS.iter().any(|format| format.eq_ignore_ascii_case(text));
    let mut arguments = arguments.into_iter().peekable();
    let mut rewritten = Vec::new();
    while let Some(argument) = arguments.next_if(|argument| argument != "--") {
        let text = argument.to_str().unwrap_or_default();
        let format = if text == "-o" || text == "--output" {
            arguments.next_if(|next| next.to_str().is_some_and(is_format))
        } else {
            let attached = ["--output=", "-o=", "-o"].iter().find_map(|start| text.strip_prefix(start));
            attached.filter(|value| is_format(value)).map(OsString::from)
        };
        rewritten.push(format.map_or(argument, |format| format!("--format={}", format.display()).into()));
    }
    rewritten.extend(arguments);
    rewritten
}

/// A word in the place of the command can also start a filter, so clap takes a misspelt command for one.
pub fn check_command(command: &Command, arguments: &[OsString]) -> Result<()> {
    let Ok(matches) = command.clone().ignore_errors(true).try_get_matches_from(arguments) else { return Ok(()) };
    let Some(word) = matches.get_one::<String>("expression").filter(|word| !starts_expression(word)) else {
        return Ok(());
    };
    let commands = command.get_subcommands().filter(|command| !command.is_hide_set()).map(Command::get_name);
    let hint = did_you_mean(&word.to_lowercase(), commands.chain(["help", "host", "port"]));
    let hint = hint.as_deref().unwrap_or("To test a pod, give `why POD TARGET`; --help lists the rest");
    bail!("{word:.40} is neither a command nor a filter. {hint}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(line: &str) -> Vec<OsString> {
        with_format_option(line.split(' ').map(OsString::from))
    }

    #[test]
    fn a_formats_name_is_the_format_and_any_other_a_file() {
        for line in ["-o json", "-ojson", "-o=json", "--output json", "--output=json"] {
            assert_eq!(rewritten(line), ["--format=json"], "{line}");
        }
        for line in ["-o ./json", "-o json.gz", "-o -", "-o", "-- -o json", "json"] {
            assert_eq!(rewritten(line), line.split(' ').collect::<Vec<_>>(), "{line}");
        }
        assert_eq!(rewritten("-o JSON -o a.gz"), ["--format=JSON", "-o", "a.gz"]);
    }

    #[test]
    fn a_misspelt_command_is_no_filter() {
        let check = |line| check_command(&crate::cli::command(), &rewritten(line)).map_err(|error| error.to_string());
        assert!(check("podpath -n shop wyh cart orders --udp").unwrap_err().ends_with("Did you mean why?"));
        assert!(check("podpath WHY cart").unwrap_err().contains("why"));
        assert!(check("podpath shop/cart").unwrap_err().contains("why POD TARGET"));
        for line in ["podpath", "podpath port 80", "podpath why port", "podpath --help", "podpath record -o x udp"] {
            assert_eq!(check(line), Ok(()), "{line}");
        }
    }
}
