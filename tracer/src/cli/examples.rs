//! The examples at the end of each command's help.

use clap::Command;

const EXIT_STATUS: &str =
    "Exit status: 0 nothing fails, 1 a failure was found, 2 podpath could not run or could not tell.";

/// The command whose help has it, its arguments, and what it does. Those with `from:` are the plugin's.
const EXAMPLES: [(&str, &str, &str); 24] = [
    ("", "check", "Test everything, and name the causes"),
    ("", "why shop/cart orders", "Test a pod's connection to a Service"),
    ("", "-n shop", "Show the live flows of a namespace"),
    ("", "-l app=cart -o json", "Print the failures of some pods as JSON"),
    ("", "host 10.0.2.7 and port 80", "Filter as tcpdump does"),
    ("", "doctor", "Look for faults without sending anything"),
    ("check", "check", "Test from a pod on each node and ENI"),
    ("check", "check example.com:443 -o all.gz", "Test the outside too, and keep a recording"),
    ("check", "check -o junit", "Answer for a CI system"),
    ("why", "why shop/cart", "Check a pod's gateway, DNS and the API server"),
    ("why", "why shop/cart orders:http", "Connect to a Service's port, in the pod's namespace"),
    ("why", "why shop/cart https://example.com/health", "Look a name up, and GET the URL"),
    ("why", "why -n shop -l app=cart deploy/orders:8080", "Connect from a pod with a label to a workload's"),
    ("why", "why shop/cart node/n2 -o json", "Ping a node, and answer in JSON"),
    ("why", "why from:apiserver shop/webhook", "Have the API server dial a Service"),
    ("why", "why from:here shop/web:30080", "Dial a NodePort from this machine"),
    ("doctor", "doctor -o json", "List the faults as JSON"),
    ("record", "record -n shop --duration 1m -o shop.gz", "Record a namespace for a minute"),
    ("record", "record --ring 2m --until-finding -o rare.gz", "Wait for a rare failure"),
    ("report", "report n1.gz n2.gz", "Join the recordings of two nodes"),
    ("report", "report shop.gz -o markdown", "Print a report to paste into an issue"),
    ("replay", "replay shop.gz", "Browse a recording"),
    ("diff", "diff before.gz after.gz", "Compare a run that works with one that fails"),
    ("redact", "redact shop.gz -o public.gz", "Make a copy that can be shared"),
];

pub fn add(command: Command, is_plugin: bool) -> Command {
    let program = if is_plugin { "kubectl podpath" } else { "podpath" };
    let text = |name: &str| {
        let own =
            || EXAMPLES.iter().filter(|(of, arguments, _)| *of == name && (is_plugin || !arguments.contains("from:")));
        let width = own().map(|(_, arguments, _)| arguments.len()).max()?;
        let lines: String =
            own().map(|(_, arguments, about)| format!("  {program} {arguments:width$}  # {about}\n")).collect();
        Some(format!("Examples:\n{lines}"))
    };
    let with_own = |command: Command| match text(command.get_name()) {
        Some(text) => command.after_help(text),
        None => command,
    };
    command.mut_subcommands(with_own).after_help(format!("{}\n{EXIT_STATUS}", text("").unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::{arguments, command};

    #[test]
    fn every_example_parses() {
        for (_, line, _) in EXAMPLES {
            let words = arguments::with_format_option(["podpath"].into_iter().chain(line.split(' ')).map(Into::into));
            arguments::check_command(&command(), &words).expect(line);
            command().try_get_matches_from(words).expect(line);
        }
    }

    #[test]
    fn every_command_has_examples_and_only_filters_under_that_heading() {
        let mut top = command();
        top.build();
        let shown = top.get_subcommands().filter(|command| command.get_name() != "help" && !command.is_hide_set());
        for command in shown.chain([&top]) {
            assert!(command.get_after_help().is_some(), "{}", command.get_name());
            for option in command.get_arguments() {
                let is_under_filter = option.get_help_heading().is_some_and(|heading| heading.starts_with("Filter"));
                assert!(!is_under_filter || !option.is_global_set(), "{option} of {}", command.get_name());
            }
        }
    }
}
