//! The simple filters of tcpdump, such as `host 10.0.0.1 and port 80`.

use std::{iter::Peekable, net::IpAddr, str::SplitWhitespace};

use ipnet::IpNet;

use super::{FilterSpec, SpecError, suggest::did_you_mean, tidy};
use crate::Protocol;

/// Those that an expression can start with.
const KEYWORDS: [&str; 12] = ["host", "net", "port", "src", "dst", "tcp", "udp", "icmp", "icmp6", "ip", "ip6", "not"];
const FORMS: &str = "A filter has host, net, port, tcp, udp and icmp, joined by and, or and not";
const MAX_DEPTH: usize = 16;

pub fn parse_range(text: &str) -> Result<IpNet, SpecError> {
    let text = text.trim();
    let single = || text.trim_matches(['[', ']']).parse::<IpAddr>().map(|address| address.to_canonical().into());
    let range = text.parse().map(|range: IpNet| range.trunc()).or_else(|_| single());
    range.map_err(|_| SpecError("give an address, or a range such as 10.0.0.0/16".to_owned()))
}

pub fn parse_port(text: &str) -> Result<u16, SpecError> {
    let number = match &*text.trim().to_lowercase() {
        "ssh" => Some(22),
        "domain" | "dns" => Some(53),
        "http" => Some(80),
        "https" => Some(443),
        number => number.parse().ok().filter(|&port| port != 0),
    };
    number.ok_or_else(|| SpecError("give a number from 1 to 65535".to_owned()))
}

pub fn parse_protocol(text: &str) -> Result<Protocol, SpecError> {
    match text.trim().to_lowercase().as_str() {
        "tcp" => Ok(Protocol::Tcp),
        "udp" => Ok(Protocol::Udp),
        "icmp" | "icmp6" | "icmpv6" => Ok(Protocol::Icmp),
        _ => Err(SpecError("give tcp, udp or icmp".to_owned())),
    }
}

/// Whether the text is meant as an expression, and not as a command.
pub fn starts_expression(text: &str) -> bool {
    let first = text.split_whitespace().next().unwrap_or_default().to_lowercase();
    first.starts_with(['(', '!']) || KEYWORDS.contains(&&*first)
}

/// A flow must have one of the values, or none of them.
enum Condition {
    Hosts(Vec<IpNet>),
    Ports(Vec<u16>),
    Protocols(Vec<Protocol>),
    NotHosts(Vec<IpNet>),
    NotPorts(Vec<u16>),
}

struct Parser<'a> {
    words: Peekable<SplitWhitespace<'a>>,
    /// In `port 80 or 443`, the second number is a port too.
    last_keyword: Option<&'a str>,
}

impl<'a> Parser<'a> {
    /// All of the conditions must hold. As in tcpdump, `and` and `or` are equally strong, and go from left to right.
    fn expression(&mut self, depth: usize) -> Result<Vec<Condition>, SpecError> {
        let mut conditions = self.operand(depth)?;
        while let Some(word) = self.words.next_if(|word| *word != ")") {
            match word {
                "and" => conditions.extend(self.operand(depth)?),
                "or" => conditions = vec![either(conditions, self.operand(depth)?)?],
                _ => return Err(unexpected(word, &["and", "or"])),
            }
        }
        Ok(conditions)
    }

    fn operand(&mut self, depth: usize) -> Result<Vec<Condition>, SpecError> {
        let word = self.next_word()?;
        if depth > MAX_DEPTH {
            return Err(SpecError("it is nested too deeply".to_owned()));
        }
        let is_qualifier = self.words.peek().is_some_and(|next| KEYWORDS.contains(next));
        match word {
            "(" => {
                let inner = self.expression(depth + 1)?;
                self.next_word().map(|_| inner)
            }
            "not" => match <[_; 1]>::try_from(self.operand(depth + 1)?) {
                Ok([Condition::Hosts(hosts)]) => Ok(vec![Condition::NotHosts(hosts)]),
                Ok([Condition::Ports(ports)]) => Ok(vec![Condition::NotPorts(ports)]),
                _ => Err(SpecError("`not` takes only hosts or only ports, as in `not port 22`".to_owned())),
            },
            // A flow has both directions, and an address has its family.
            "src" | "dst" | "ip" | "ip6" if is_qualifier => self.operand(depth + 1),
            "ip" => value("net", "0.0.0.0/0"),
            "ip6" => value("net", "::/0"),
            "host" | "net" | "port" | "src" | "dst" => {
                self.last_keyword = Some(word);
                // `port (80 or 443)`.
                if self.words.peek() == Some(&"(") { self.operand(depth + 1) } else { value(word, self.next_word()?) }
            }
            _ if let Ok(protocol) = parse_protocol(word) => {
                let mut conditions = vec![Condition::Protocols(vec![protocol])];
                if is_qualifier {
                    conditions.extend(self.operand(depth + 1)?);
                }
                Ok(conditions)
            }
            _ => self.last_keyword.and_then(|last| value(last, word).ok()).ok_or_else(|| unexpected(word, &KEYWORDS)),
        }
    }

    fn next_word(&mut self) -> Result<&'a str, SpecError> {
        self.words.next().ok_or_else(|| SpecError(format!("it ends too early. {FORMS}")))
    }
}

fn value(keyword: &str, text: &str) -> Result<Vec<Condition>, SpecError> {
    let condition = if keyword == "port" {
        parse_port(text).map(|port| Condition::Ports(vec![port]))
    } else {
        let with_pods = |error| SpecError(format!("{error}. --pod and --service take names"));
        parse_range(text).map(|range| Condition::Hosts(vec![range])).map_err(with_pods)
    };
    condition.map(|condition| vec![condition]).map_err(|error| SpecError(format!("after `{keyword}`, {error}")))
}

fn unexpected(word: &str, expected: &[&str]) -> SpecError {
    let hint = did_you_mean(word, expected.iter().copied()).unwrap_or(FORMS.to_owned());
    SpecError(format!("`{word:.40}` is not understood. {hint}"))
}

fn either(left: Vec<Condition>, right: Vec<Condition>) -> Result<Condition, SpecError> {
    match (&left[..], &right[..]) {
        ([Condition::Hosts(one)], [Condition::Hosts(other)]) => Ok(Condition::Hosts([&one[..], other].concat())),
        ([Condition::Ports(one)], [Condition::Ports(other)]) => Ok(Condition::Ports([&one[..], other].concat())),
        ([Condition::Protocols(one)], [Condition::Protocols(other)]) => {
            Ok(Condition::Protocols([&one[..], other].concat()))
        }
        _ => Err(SpecError("`or` joins only values of one kind, as in `host X and (port 80 or port 443)`".to_owned())),
    }
}

impl FilterSpec {
    /// Narrows the filter to the flows that the expression matches.
    pub fn narrow(&mut self, expression: &str) -> Result<(), SpecError> {
        let mut text = tidy(expression)?.to_lowercase();
        for (sign, word) in [("(", " ( "), (")", " ) "), ("&&", " and "), ("||", " or "), ("!", " not ")] {
            text = text.replace(sign, word);
        }
        let mut parser = Parser { words: text.split_whitespace().peekable(), last_keyword: None };
        let conditions = parser.expression(0)?;
        if let Some(word) = parser.words.next() {
            return Err(unexpected(word, &[]));
        }
        let more = &mut self.restrictions;
        for condition in conditions {
            match condition {
                Condition::Hosts(hosts) if self.hosts.is_empty() => self.hosts = hosts,
                Condition::Hosts(hosts) if more.other_hosts.is_empty() => more.other_hosts = hosts,
                Condition::Ports(ports) if self.ports.is_empty() => self.ports = ports,
                Condition::Protocols(protocols) if self.protocols.is_empty() => self.protocols = protocols,
                Condition::NotHosts(hosts) => more.excluded_hosts.extend(hosts),
                Condition::NotPorts(ports) => more.excluded_ports.extend(ports),
                _ => {
                    return Err(SpecError("`and` joins at most two hosts, one port and one protocol. Try `or`".into()));
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{NodeState, spec::Scope};

    fn read(text: &str) -> Result<String, String> {
        let mut spec = FilterSpec::default();
        spec.narrow(text).map_err(|error| error.0)?;
        Ok(spec.resolve(Vec::new(), &NodeState::default(), Scope::Node).unwrap().to_string())
    }

    #[test]
    fn reads_the_simple_filters_of_tcpdump() {
        let cases = [
            ("host 10.0.0.1 and port 80", "--host 10.0.0.1/32 --port 80"),
            ("TCP dst port https", "--port 443 --proto tcp"),
            ("src 10.0.0.1 && (port 80||443)", "--host 10.0.0.1/32 --port 80,443"),
            ("port 53 or port 80 and net 10.1.2.3/16", "--host 10.1.0.0/16 --port 53,80"),
            ("udp and port (53 or 5353)", "--port 53,5353 --proto udp"),
            ("icmp or udp", "--proto icmp,udp"),
            ("ip6 host fd00::1", "--host fd00::1/128"),
            ("host 10.0.0.1 and host 10.0.0.2", "--host 10.0.0.1/32 net (10.0.0.2/32)"),
            ("not port 22 and !(host 10.0.0.1 or 10.0.0.2)", "not net (10.0.0.1/32 or 10.0.0.2/32) and not port (22)"),
        ];
        for (text, expected) in cases {
            assert_eq!(read(text).as_deref(), Ok(expected), "{text}");
        }
    }

    #[test]
    fn what_it_cannot_do_is_refused_and_never_widened() {
        let cases = [
            ("host 10.0.0.1 and port 80 or port 443", "`or` joins only"),
            ("host 10.0.0.1 and prot 80", "Did you mean port?"),
            ("host 10.0.0.1 adn port 80", "Did you mean and?"),
            ("host cart", "--pod"),
            ("port 1 and port 2", "Try `or`"),
            ("not tcp", "`not` takes only"),
            ("tcp[13] & 2 != 0", "`tcp[13]` is not understood"),
            ("(port 80", "ends too early"),
            ("port 80)", "`)` is not understood"),
        ];
        for (text, expected) in cases {
            let error = read(text).unwrap_err();
            assert!(error.contains(expected), "{text}: {error}");
        }
        assert!(read(&"(".repeat(4000)).unwrap_err().contains("too deeply"));
    }

    proptest! {
        #![proptest_config(crate::seeded!())]

        #[test]
        fn any_words_give_a_filter_or_a_message(text in "((host|port|tcp|src|not|and|or|\\(|\\)|80|10.0.0.1|é) ){0,8}") {
            prop_assert_ne!(read(&text), Ok("all traffic".to_owned()));
        }
    }
}
