//! Writes a random table for nft.

use crate::{
    network::{HOSTS, IN_DEVICES, LOCAL_SUBNET, OUT_DEVICES},
    packets::DESTINATION_PORTS,
    ruleset::{Effect, Generator, MARKS, USER_CHAINS, user_chain},
};

const DEVICES: [&str; 8] = ["eth0", "eth01", "eth0*", "eth*", "eth2", "cali*", "cni0", "c*"];

pub fn table(generator: &mut Generator) -> String {
    let mut table = Table { generator, declarations: Vec::new() };
    let mut chains = String::new();
    // Two of these are those of iptables' tables, which gives ties when the back ends are mixed.
    let mut priorities = [-300, -160, -10, 0, 10];
    table.generator.random.shuffle(&mut priorities);
    for (number, &priority) in priorities[..table.generator.random.usize(1..=3)].iter().enumerate() {
        let hook = table.generator.site.hook_name().to_lowercase();
        let policy_drops = table.generator.one_in(4);
        let policy = if policy_drops { "drop" } else { "accept" };
        let label = table.generator.label(Effect::Enters { priority, policy_drops });
        chains += &format!("chain base{number} {{\ntype filter hook {hook} priority {priority}; policy {policy};\n");
        chains += &format!("counter comment \"{label}\"\n{}}}\n", table.rules(None));
    }
    for position in 0..USER_CHAINS {
        chains += &format!("chain {} {{\n{}}}\n", user_chain(position), table.rules(Some(position)));
    }
    format!("table inet drawn {{\n{}{chains}}}\n", table.declarations.concat())
}

struct Table<'a, 'b> {
    generator: &'a mut Generator<'b>,
    /// The named sets and maps.
    declarations: Vec<String>,
}

/// Something to look up in a set or map, and elements that do not overlap.
struct Lookup {
    key: String,
    key_type: String,
    has_intervals: bool,
    elements: Vec<String>,
}

impl Table<'_, '_> {
    fn rules(&mut self, position: Option<usize>) -> String {
        (0..self.generator.random.usize(3..8)).map(|_| self.rule(position) + "\n").collect()
    }

    fn rule(&mut self, position: Option<usize>) -> String {
        if self.generator.one_in(6) {
            return self.verdict_map(position);
        }
        // nft refuses a rule that asks for two protocols, so only one match is about the transport header.
        let mut matches = match self.generator.random.u32(..4) {
            0 => vec![self.transport_match()],
            1 => vec![self.other_match(), self.transport_match()],
            2 => vec![self.other_match()],
            _ => vec![self.other_match(), self.other_match()],
        };
        if self.generator.mix.has_opaque_matches && self.generator.one_in(4) {
            matches.push(format!("meta length {}", self.generator.pick(&["0-35", "36-55", "56-100"])));
        }
        let (statement, effect) = self.statement(position);
        format!("{} counter {statement} comment \"{}\"", matches.join(" "), self.generator.label(effect))
    }

    fn ip(&self) -> &'static str {
        if self.generator.site.is_ipv6 { "ip6" } else { "ip" }
    }

    fn negation(&mut self) -> &'static str {
        if self.generator.one_in(4) { "!= " } else { "" }
    }

    fn other_match(&mut self) -> String {
        let not = self.negation();
        let ip = self.ip();
        let of_source = self.generator.random.bool();
        let end = if of_source { "saddr" } else { "daddr" };
        match self.generator.random.u32(..10) {
            0 | 1 => format!("{ip} {end} {not}{}", self.generator.prefix(of_source)),
            2 => {
                let subnet = self.generator.subnet(of_source);
                let [first, last] = [HOSTS[1], HOSTS[3]].map(|host| self.generator.site.address(subnet, host));
                format!("{ip} {end} {not}{first}-{last}")
            }
            3 => format!("{} {not}\"{}\"", self.generator.pick(&["iifname", "oifname"]), self.generator.pick(&DEVICES)),
            4 => {
                let (key, device) = self.generator.pick(&[("iif", IN_DEVICES[0]), ("oif", OUT_DEVICES[0].0)]);
                format!("{key} {not}{device}")
            }
            5 => {
                let states = ["new", "invalid", "established,related", "!= new", "{ new, untracked }"];
                format!("ct state {}", self.generator.pick(&states))
            }
            6 => format!("fib {end} type {not}local"),
            7 => {
                let (value, mask) = self.generator.masked_mark();
                format!("meta mark & {mask:#x} {} {value:#x}", if not.is_empty() { "==" } else { "!=" })
            }
            8 => format!("meta mark {not}{:#x}", self.generator.pick(&MARKS)),
            _ => {
                let lookup = self.address_or_device_lookup();
                self.set_match(&lookup, not)
            }
        }
    }

    fn transport_match(&mut self) -> String {
        let not = self.negation();
        let transport = self.generator.pick(&["tcp", "udp"]);
        let of_source = self.generator.one_in(3);
        let port = if of_source { "sport" } else { "dport" };
        let ranges = self.generator.port_ranges(of_source, '-');
        match self.generator.random.u32(..7) {
            0 => format!("meta l4proto {not}{}", self.generator.pick(&["tcp", "udp", "{ icmp, ipv6-icmp }"])),
            1 => format!("tcp flags & (syn | ack) {} syn", if not.is_empty() { "==" } else { "!=" }),
            2 => {
                let operator = self.generator.pick(&["<", "<=", ">", ">="]);
                format!("{transport} dport {operator} {}", self.generator.pick(&DESTINATION_PORTS))
            }
            3 => format!("{transport} {port} {not}{{ {} }}", ranges.join(", ")),
            4 => {
                let lookup = self.concatenated_lookup();
                self.set_match(&lookup, not)
            }
            _ => format!("{transport} {port} {not}{}", ranges[0]),
        }
    }

    fn address_type(&self) -> &'static str {
        if self.generator.site.is_ipv6 { "ipv6_addr" } else { "ipv4_addr" }
    }

    fn address_or_device_lookup(&mut self) -> Lookup {
        if self.generator.one_in(3) {
            let skipped = self.generator.pick(&IN_DEVICES);
            let names = IN_DEVICES.iter().filter(|&&name| name != skipped).map(|name| format!("\"{name}\""));
            let (key, key_type) = ("iifname".to_owned(), "ifname".to_owned());
            return Lookup { key, key_type, has_intervals: false, elements: names.collect() };
        }
        let of_source = self.generator.random.bool();
        let subnet = self.generator.subnet(of_source);
        let has_intervals = self.generator.random.bool();
        let site = self.generator.site;
        let elements = if has_intervals {
            // The first two touch, so one interval ends where the next begins.
            vec![site.prefix(subnet, 0, 3), site.prefix(subnet, 8, 3), site.prefix(subnet, 128, 7)]
        } else {
            HOSTS.iter().step_by(2).map(|&host| site.address(subnet, host).to_string()).collect()
        };
        let key = format!("{} {}", self.ip(), if of_source { "saddr" } else { "daddr" });
        Lookup { key, key_type: self.address_type().to_owned(), has_intervals, elements }
    }

    fn concatenated_lookup(&mut self) -> Lookup {
        let site = self.generator.site;
        let subnets = [OUT_DEVICES[0].1, OUT_DEVICES[1].1, LOCAL_SUBNET];
        let mut elements = Vec::new();
        if self.generator.random.bool() {
            for subnet in subnets {
                let ports = self.generator.port_ranges(false, '-').remove(0);
                elements.push(format!("{} . {ports}", site.prefix(subnet, 0, 7)));
            }
            // New kernels refuse what nft 1.0.6 makes of a protocol in a key with intervals, so it is tested first.
            let key = format!("meta l4proto {{ tcp, udp }} {} daddr . th dport", self.ip());
            let key_type = format!("{} . inet_service", self.address_type());
            return Lookup { key, key_type, has_intervals: true, elements };
        }
        // This is the key by which kube-proxy finds a Service.
        for address in subnets.into_iter().flat_map(|subnet| HOSTS.map(|host| site.address(subnet, host))) {
            let transport = self.generator.pick(&["tcp", "udp"]);
            elements.push(format!("{address} . {transport} . {}", self.generator.pick(&DESTINATION_PORTS)));
        }
        let key = format!("{} daddr . meta l4proto . th dport", self.ip());
        let key_type = format!("{} . inet_proto . inet_service", self.address_type());
        Lookup { key, key_type, has_intervals: false, elements }
    }

    fn set_match(&mut self, lookup: &Lookup, not: &str) -> String {
        let name = self.declare("set", &lookup.key_type, lookup.has_intervals, &lookup.elements);
        format!("{} {not}@{name}", lookup.key)
    }

    fn verdict_map(&mut self, position: Option<usize>) -> String {
        let lookup =
            if self.generator.random.bool() { self.concatenated_lookup() } else { self.address_or_device_lookup() };
        let mut elements = Vec::new();
        for key in &lookup.elements {
            let (verdict, effect) = self.verdict(position);
            elements.push(format!("{key} comment \"{}\" : {verdict}", self.generator.label(effect)));
        }
        let name =
            self.declare("map", &format!("{} : verdict; counter", lookup.key_type), lookup.has_intervals, &elements);
        format!("{} vmap @{name}", lookup.key)
    }

    /// Returns the name of the new set or map.
    fn declare(&mut self, kind: &str, data_type: &str, has_intervals: bool, elements: &[String]) -> String {
        let name = format!("{kind}{}", self.declarations.len());
        let flags = if has_intervals { "flags interval; " } else { "" };
        let elements = elements.join(", ");
        self.declarations.push(format!("{kind} {name} {{ type {data_type}; {flags}elements = {{ {elements} }}; }}\n"));
        name
    }

    fn statement(&mut self, position: Option<usize>) -> (String, Effect) {
        let sets_marks = !self.generator.mix.has_opaque_matches;
        let bits = self.generator.pick(&MARKS);
        match self.generator.random.u32(..12) {
            0 | 1 if sets_marks => (format!("meta mark set meta mark | {bits:#x}"), Effect::AddsMarkBits(bits)),
            2 if sets_marks => (format!("meta mark set {:#x}", self.generator.masked_mark().0), Effect::ClearsMarkBits),
            3 if self.generator.site.can_reject() => ("reject".to_owned(), Effect::Drops),
            _ => self.verdict(position),
        }
    }

    fn verdict(&mut self, position: Option<usize>) -> (String, Effect) {
        match (self.generator.random.u32(..9), self.generator.later_chain(position)) {
            (0..3, Some(chain)) => (format!("jump {chain}"), Effect::Other),
            (3, Some(chain)) => (format!("goto {chain}"), Effect::Other),
            (4 | 5, _) => ("drop".to_owned(), Effect::Drops),
            (6, _) => ("accept".to_owned(), Effect::Other),
            (7, _) => ("return".to_owned(), Effect::Other),
            _ => ("continue".to_owned(), Effect::Other),
        }
    }
}
