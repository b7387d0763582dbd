//! Writes random input for iptables-restore.

use podpath_model::NetfilterHook;

use crate::{
    ipsets,
    ruleset::{Effect, Generator, MARKS, USER_CHAINS, user_chain},
};

const DEVICES: [&str; 8] = ["eth0", "eth01", "eth0+", "eth+", "eth2", "cali+", "cni0", "c+"];

/// One base chain in each table that has the hook.
pub fn tables(generator: &mut Generator) -> String {
    let tables: &[(&str, i32)] = match generator.site.hook {
        NetfilterHook::PREROUTING => &[("raw", -300), ("mangle", -150)],
        NetfilterHook::OUTPUT => &[("raw", -300), ("mangle", -150), ("filter", 0)],
        NetfilterHook::POSTROUTING => &[("mangle", -150)],
        _ => &[("mangle", -150), ("filter", 0)],
    };
    tables.iter().map(|&(name, priority)| table(generator, name, priority)).collect()
}

fn table(generator: &mut Generator, name: &str, priority: i32) -> String {
    let base_chain = generator.site.hook_name();
    let policy_drops = generator.one_in(4);
    let mut lines = vec![format!("*{name}"), format!(":{base_chain} {}", if policy_drops { "DROP" } else { "ACCEPT" })];
    lines.extend((0..USER_CHAINS).map(|position| format!(":{} -", user_chain(position))));
    let label = generator.label(Effect::Enters { priority, policy_drops });
    lines.push(format!("-A {base_chain} -m comment --comment {label}"));

    for position in [None].into_iter().chain((0..USER_CHAINS).map(Some)) {
        let chain = position.map_or(base_chain.clone(), user_chain);
        for _ in 0..generator.random.usize(3..8) {
            let matches = matches(generator, position.is_none());
            let (target, effect) = target(generator, name, position);
            lines.push(format!("-A {chain} {matches} -m comment --comment {} {target}", generator.label(effect)));
        }
    }
    lines.join("\n") + "\nCOMMIT\n"
}

fn matches(generator: &mut Generator, is_base_chain: bool) -> String {
    let hook = generator.site.hook;
    // iptables refuses a device that the base chain's hook does not have.
    let can_test_in = !is_base_chain || hook <= NetfilterHook::FORWARD;
    let can_test_out = !is_base_chain || hook >= NetfilterHook::FORWARD;
    // It also refuses an option that is given twice, so the kinds are all different.
    let mut kinds: Vec<u32> = (0..11).collect();
    generator.random.shuffle(&mut kinds);
    kinds.truncate(generator.random.usize(1..=2));

    let mut matches = Vec::new();
    for kind in kinds {
        let not = if generator.one_in(4) { "! " } else { "" };
        matches.push(match kind {
            0 => format!("{not}-s {}", generator.prefix(true)),
            1 => format!("{not}-d {}", generator.prefix(false)),
            2 if can_test_in => format!("{not}-i {}", generator.pick(&DEVICES)),
            3 if can_test_out => format!("{not}-o {}", generator.pick(&DEVICES)),
            4 => protocol(generator, not),
            5 => {
                let states = generator.pick(&["NEW", "INVALID", "RELATED,ESTABLISHED", "NEW,ESTABLISHED"]);
                let (module, option) = generator.pick(&[("conntrack", "--ctstate"), ("state", "--state")]);
                format!("-m {module} {not}{option} {states}")
            }
            6 => format!("-m addrtype {not}{} LOCAL", generator.pick(&["--src-type", "--dst-type"])),
            9 | 10 => ipsets::random_match(generator, not),
            _ => {
                let (value, mask) = generator.masked_mark();
                format!("-m mark {not}--mark {value:#x}/{mask:#x}")
            }
        });
    }
    if generator.mix.has_opaque_matches && generator.one_in(4) {
        matches.push(format!("-m length --length {}", generator.pick(&["0:35", "36:55", "56:100"])));
    }
    matches.join(" ")
}

fn protocol(generator: &mut Generator, not: &str) -> String {
    let transport = generator.pick(&["tcp", "udp"]);
    let of_source = generator.one_in(3);
    let option = if of_source { "--sport" } else { "--dport" };
    let ranges = generator.port_ranges(of_source, ':');
    match generator.random.u32(..6) {
        0 => format!("{not}-p {transport}"),
        1 => format!("{not}-p {}", if generator.site.is_ipv6 { "ipv6-icmp" } else { "icmp" }),
        2 => format!("-p tcp -m tcp {not}{}", generator.pick(&["--syn", "--tcp-flags SYN,ACK SYN,ACK"])),
        3 => format!("-p {transport} -m multiport {not}{option}s {}", ranges.join(",")),
        _ => format!("-p {transport} -m {transport} {not}{option} {}", ranges[0]),
    }
}

fn target(generator: &mut Generator, table: &str, position: Option<usize>) -> (String, Effect) {
    let sets_marks = !generator.mix.has_opaque_matches;
    let bits = generator.pick(&MARKS);
    match (generator.random.u32(..12), generator.later_chain(position)) {
        (0..3, Some(chain)) => (format!("-j {chain}"), Effect::Other),
        (3, Some(chain)) => (format!("-g {chain}"), Effect::Other),
        (4, _) => ("-j DROP".to_owned(), Effect::Drops),
        (5, _) if table == "filter" && generator.site.can_reject() => ("-j REJECT".to_owned(), Effect::Drops),
        (6 | 7, _) if sets_marks => (format!("-j MARK --or-mark {bits:#x}"), Effect::AddsMarkBits(bits)),
        (8, _) if sets_marks => {
            let (value, mask) = generator.masked_mark();
            (format!("-j MARK --set-xmark {value:#x}/{mask:#x}"), Effect::ClearsMarkBits)
        }
        (9, _) => ("-j ACCEPT".to_owned(), Effect::Other),
        (10, _) => ("-j RETURN".to_owned(), Effect::Other),
        (11, _) => ("-j DROP".to_owned(), Effect::Drops),
        // A rule with no target only counts.
        _ => (String::new(), Effect::Other),
    }
}
