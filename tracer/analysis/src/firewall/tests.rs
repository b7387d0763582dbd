//! The search on small rulesets, without a kernel. `tests/firewall` compares it with a real one.

use std::sync::Arc;

use podpath_model::{
    Condition, Content, Field, FirewallBackend, IfIndex, NamedSet, Netns, PacketEvent, Protocol, connection_state,
    testing::{self, NODE, POD_VETH, RECEIVE, UPLINK},
};

use super::*;

const FORWARD: u8 = NetfilterHook::FORWARD;
const PREROUTING: u8 = NetfilterHook::PREROUTING;

/// Tests tell rules apart by their comments.
fn rule<const N: usize>(comment: &str, conditions: [Condition; N], action: Action) -> FirewallRule {
    let comment = Some(comment.to_owned());
    FirewallRule { handle: None, conditions: conditions.into(), actions: vec![action], comment }
}

fn chain<const N: usize>(name: &str, rules: [FirewallRule; N]) -> Chain {
    Chain { name: name.to_owned(), rules: rules.into(), ..Chain::default() }
}

fn base<const N: usize>(hook: u8, priority: i32, rules: [FirewallRule; N]) -> Chain {
    let base = Some(BaseChain { hook, priority, is_nat: false, policy_drops: false });
    Chain { base, ..chain(&format!("base{priority}"), rules) }
}

fn with_drop_policy(chain: Chain) -> Chain {
    Chain { base: chain.base.map(|base| BaseChain { policy_drops: true, ..base }), ..chain }
}

fn ruleset(chains: impl IntoIterator<Item = Chain>) -> Ruleset {
    let mut chains: Vec<_> = chains.into_iter().map(Arc::new).collect();
    chains.sort_by(|a, b| a.name.cmp(&b.name));
    let table = FirewallTable {
        backend: FirewallBackend::Nftables,
        family: TableFamily::Inet,
        name: "test".to_owned(),
        chains,
        sets: Vec::new(),
    };
    Ruleset { tables: vec![table] }
}

fn with_set(mut ruleset: Ruleset, has_intervals: bool, elements: Vec<SetElement>) -> Ruleset {
    ruleset.tables[0]
        .sets
        .push(NamedSet { name: "set".to_owned(), has_intervals, elements, is_volatile: false }.into());
    ruleset
}

fn port(port: u16) -> Condition {
    Condition::equals(Field::DST_PORT, &port.to_be_bytes(), None, false)
}

fn has_mark(bits: u32) -> Condition {
    Condition::equals(Field::Mark, &bits.to_ne_bytes(), Some(&bits.to_ne_bytes()), false)
}

fn lacks_mark(bits: u32) -> Condition {
    Condition::equals(Field::Mark, &[0; 4], Some(&bits.to_ne_bytes()), false)
}

fn add_mark(bits: u32) -> Action {
    Action::SetMark { keep: !bits, flip: bits }
}

fn state(state: u32) -> Condition {
    Condition::equals(Field::ConnectionState, &[0; 4], Some(&state.to_ne_bytes()), true)
}

fn ipset() -> Condition {
    Condition::Unknown("set".to_owned())
}

fn jump(name: &str) -> Action {
    Action::Jump(name.to_owned())
}

/// A SYN that came in by `eni1` and is routed to `eth0`.
fn syn_to(destination: &str) -> PacketEvent {
    let packet = testing::syn(testing::tuple(Protocol::Tcp, "10.0.1.21:40000", destination));
    let event = testing::event(NODE, POD_VETH, RECEIVE, packet);
    PacketEvent { ingress: IfIndex::new(POD_VETH), routed_to: IfIndex::new(UPLINK), ..event }
}

fn syn() -> PacketEvent {
    syn_to("10.96.0.20:80")
}

fn dropped_with_mark(mark: u32) -> PacketEvent {
    PacketEvent { point: testing::dropped(Some("NETFILTER_DROP"), None), mark, ..syn() }
}

fn fields(event: &PacketEvent) -> PacketFields {
    let loopback = testing::veth(IfIndex::LOOPBACK.0, "lo", 0);
    let links = vec![loopback, testing::veth(UPLINK, "eth0", 0), testing::veth(POD_VETH, "eni1", 1)];
    let addresses = vec![testing::address(UPLINK, "10.0.1.10/24")];
    PacketFields::of(event, &Netns { links, addresses, ..Netns::default() })
}

/// A rule that is not certain gets a question mark.
fn names(candidates: Vec<CandidateRule>) -> Vec<String> {
    let name = |candidate: CandidateRule| match candidate.rule {
        None => "policy".to_owned(),
        Some((_, rule)) => rule.comment.clone().unwrap() + if candidate.is_certain { "" } else { "?" },
    };
    candidates.into_iter().map(name).collect()
}

fn blamed(ruleset: &Ruleset, hook: u8, event: &PacketEvent) -> Vec<String> {
    names(droppers(ruleset, NetfilterHook::ip(hook), &fields(event)))
}

#[test]
fn the_first_matching_rule_decides_and_the_policy_comes_last() {
    let rules = [
        rule("allow", [port(443)], Action::Accept),
        rule("first", [port(80)], Action::Drop),
        rule("second", [port(80)], Action::Reject),
    ];
    let ruleset = ruleset([with_drop_policy(base(FORWARD, 0, rules))]);
    assert_eq!(blamed(&ruleset, FORWARD, &syn()), ["first"]);
    assert_eq!(blamed(&ruleset, FORWARD, &syn_to("10.96.0.20:81")), ["policy"]);
    assert!(blamed(&ruleset, FORWARD, &syn_to("10.96.0.20:443")).is_empty());
    assert!(blamed(&ruleset, NetfilterHook::INPUT, &syn()).is_empty());
}

#[test]
fn a_jump_comes_back_and_a_goto_does_not() {
    let blamed_after = |call| {
        let caller = base(FORWARD, 0, [rule("call", [], call), rule("after", [], Action::Drop)]);
        let callee = chain("callee", [rule("return", [], Action::Return), rule("skipped", [], Action::Drop)]);
        blamed(&ruleset([with_drop_policy(caller), callee]), FORWARD, &syn())
    };
    assert_eq!(blamed_after(jump("callee")), ["after"]);
    assert_eq!(blamed_after(Action::Goto("callee".to_owned())), ["policy"]);
}

#[test]
fn jumps_may_nest_deeper_than_nftables_allows() {
    let links = (0..20).map(|depth| chain(&depth.to_string(), [rule("link", [], jump(&(depth + 1).to_string()))]));
    let ends = [base(FORWARD, 0, [rule("start", [], jump("0"))]), chain("20", [rule("deep", [], Action::Drop)])];
    assert_eq!(blamed(&ruleset(links.chain(ends)), FORWARD, &syn()), ["deep"]);
}

#[test]
fn a_loop_of_jumps_ends() {
    let looping = chain("loop", [rule("again", [], jump("loop"))]);
    let start = base(FORWARD, 0, [rule("start", [], jump("loop")), rule("after", [], Action::Drop)]);
    assert_eq!(blamed(&ruleset([start, looping]), FORWARD, &syn()), ["after"]);
}

#[test]
fn an_unknown_match_is_followed_both_ways() {
    let rules = [
        rule("other port", [ipset(), port(81)], Action::Drop),
        rule("ipset", [ipset(), port(80)], Action::Drop),
        rule("rest", [], Action::Drop),
    ];
    assert_eq!(blamed(&ruleset([base(FORWARD, 0, rules)]), FORWARD, &syn()), ["ipset?", "rest"]);
}

#[test]
fn a_later_base_chain_is_searched_only_if_the_packet_can_reach_it() {
    let blamed_after = |accepts_if| {
        let early = with_drop_policy(base(FORWARD, 0, [rule("allow", [accepts_if], Action::Accept)]));
        blamed(&ruleset([early, base(FORWARD, 10, [rule("late", [], Action::Drop)])]), FORWARD, &syn())
    };
    assert_eq!(blamed_after(port(81)), ["policy"]);
    assert_eq!(blamed_after(port(80)), ["late"]);
    assert_eq!(blamed_after(ipset()), ["policy", "late"]);
}

#[test]
fn either_of_two_chains_with_one_priority_may_be_first() {
    let chains = ["one", "other"].map(|name| base(FORWARD, 0, [rule(name, [], Action::Drop)]));
    assert_eq!(blamed(&ruleset(chains), FORWARD, &syn()), ["one", "other"]);
}

#[test]
fn a_mark_carries_over_to_the_next_base_chain() {
    let mangle = base(FORWARD, -150, [rule("mark", [port(80)], add_mark(0x10))]);
    let ruleset = ruleset([mangle, base(FORWARD, 0, [rule("marked", [has_mark(0x10)], Action::Drop)])]);
    assert_eq!(blamed(&ruleset, FORWARD, &syn()), ["marked"]);
    assert!(blamed(&ruleset, FORWARD, &syn_to("10.96.0.20:81")).is_empty());
}

#[test]
fn a_dropped_packet_may_have_got_its_mark_in_the_same_hook() {
    let entry = base(FORWARD, 0, [rule("unchecked", [lacks_mark(0x10)], jump("check"))]);
    let check = chain("check", [rule("mark", [], add_mark(0x10)), rule("deny", [port(80)], Action::Drop)]);
    let ruleset = ruleset([entry, check]);
    assert_eq!(blamed(&ruleset, FORWARD, &dropped_with_mark(0x10)), ["deny"]);
    assert_eq!(blamed(&ruleset, FORWARD, &dropped_with_mark(0x4010)), ["deny"]);
    assert!(blamed(&ruleset, FORWARD, &PacketEvent { mark: 0x10, ..syn() }).is_empty());
}

#[test]
fn a_mark_that_no_rule_sets_was_there_before() {
    let rules = [rule("unmarked", [lacks_mark(0x4000)], Action::Drop), rule("marked", [], Action::Drop)];
    assert_eq!(blamed(&ruleset([base(FORWARD, 0, rules)]), FORWARD, &dropped_with_mark(0x4000)), ["marked"]);
}

#[test]
fn neither_rule_is_certain_if_an_earlier_hook_can_have_set_the_mark() {
    let rules =
        [rule("before", [has_mark(1)], Action::Drop), rule("mark", [], add_mark(1)), rule("after", [], Action::Drop)];
    let (forward, earlier) = (base(FORWARD, 0, rules), base(PREROUTING, 1, [rule("early", [], add_mark(1))]));
    assert_eq!(blamed(&ruleset([forward.clone()]), FORWARD, &dropped_with_mark(1)), ["after"]);
    assert_eq!(blamed(&ruleset([forward, earlier]), FORWARD, &dropped_with_mark(1)), ["after?", "before?"]);
}

/// The first chain stands for a client's egress policy, which allows by a set that could not be read.
#[test]
fn a_mark_in_doubt_leaves_the_later_drop_a_suspect_too() {
    let clear = Action::SetMark { keep: !1, flip: 0 };
    let verdict = |name| [rule("allowed", [has_mark(1)], Action::Return), rule(name, [], Action::Drop)];
    let [allowed, denied] = verdict("egress");
    let egress = chain("egress", [rule("policy", [Condition::Unknown("set".into())], add_mark(1)), allowed, denied]);
    let [allowed, denied] = verdict("ingress");
    let ingress = chain("ingress", [rule("clear", [], clear), allowed, denied]);
    let jumps = ["egress", "ingress"].map(|name| rule("jump", [], Action::Jump(name.into())));
    let ruleset = ruleset([base(FORWARD, 0, jumps), egress, ingress]);
    assert_eq!(blamed(&ruleset, FORWARD, &dropped_with_mark(0)), ["egress?", "ingress"]);
}

#[test]
fn the_raw_table_sees_no_connection() {
    let raw = base(PREROUTING, -300, [rule("raw", [state(connection_state::NEW)], Action::Drop)]);
    let mangle = base(PREROUTING, -150, [rule("mangle", [state(connection_state::NEW)], Action::Drop)]);
    let ruleset = ruleset([raw, mangle]);
    assert_eq!(blamed(&ruleset, PREROUTING, &syn()), ["mangle"]);
    assert_eq!(blamed(&ruleset, PREROUTING, &PacketEvent { ingress: Some(IfIndex::LOOPBACK), ..syn() }), ["raw"]);
}

#[test]
fn a_device_matches_by_its_whole_name_or_a_prefix() {
    let drops = |name: &[u8]| {
        let rules = [rule("device", [Condition::equals(Field::InName, name, None, false)], Action::Drop)];
        !blamed(&ruleset([base(FORWARD, 0, rules)]), FORWARD, &syn()).is_empty()
    };
    assert!(drops(b"eni1\0") && drops(b"eni"));
    assert!(!drops(b"eni\0") && !drops(b"eth0\0"));
}

#[test]
fn all_of_the_loopback_network_is_local() {
    let is_local = Condition::equals(Field::AddressType { of_source: false }, &2u32.to_ne_bytes(), None, false);
    let ruleset = ruleset([base(PREROUTING, 0, [rule("local", [is_local], Action::Drop)])]);
    let drops = |destination| !blamed(&ruleset, PREROUTING, &syn_to(destination)).is_empty();
    assert!(drops("10.0.1.10:80") && drops("127.0.0.53:80"));
    assert!(!drops("10.0.1.11:80"));
}

#[test]
fn an_interval_holds_its_start_and_not_its_end() {
    let boundary =
        |port: u16, ends_interval| SetElement { key: port.to_be_bytes().into(), ends_interval, ..Default::default() };
    let intervals = vec![boundary(80, false), boundary(90, false), boundary(90, true), boundary(256, true)];
    let in_set = Condition::InSet { fields: vec![Field::DST_PORT], set: "set".to_owned(), negated: false };
    let ruleset = with_set(ruleset([base(FORWARD, 0, [rule("listed", [in_set], Action::Drop)])]), true, intervals);
    let drops = |port| !blamed(&ruleset, FORWARD, &syn_to(&format!("10.96.0.20:{port}"))).is_empty();
    assert_eq!([79, 80, 90, 255, 256].map(drops), [false, true, true, true, false]);
}

#[test]
fn a_ping_matches_no_service_in_a_verdict_map() {
    let key = vec![10, 96, 0, 20, 6, 0, 0, 0, 0, 80, 0, 0];
    let service = SetElement { key, verdict: Some(Action::Reject), ..Default::default() };
    let fields = vec![Field::dst(false), Field::Protocol, Field::DST_PORT];
    let rules = [rule("no endpoints", [], Action::VerdictMap { fields, set: "set".to_owned() })];
    let ruleset = with_set(ruleset([with_drop_policy(base(FORWARD, 0, rules))]), false, vec![service]);
    assert_eq!(blamed(&ruleset, FORWARD, &syn()), ["no endpoints"]);
    assert_eq!(blamed(&ruleset, FORWARD, &syn_to("10.96.0.20:81")), ["policy"]);

    let mut ping = syn();
    ping.packet.tuple.protocol = Protocol::Icmp;
    ping.packet.content = Content::EchoRequest { seq: 1 };
    assert_eq!(blamed(&ruleset, FORWARD, &ping), ["policy"]);
}

#[test]
fn only_requests_pass_the_nat_chains() {
    let dnat = Action::Dnat { address: Some(testing::ip("10.0.2.20")), port: None };
    let mut nat = base(PREROUTING, -100, [rule("mark", [], add_mark(0x4000)), rule("dnat", [port(80)], dnat)]);
    nat.base.as_mut().unwrap().is_nat = true;
    let ruleset = ruleset([nat]);
    let hook = NetfilterHook::ip(PREROUTING);
    assert_eq!(names(translators(&ruleset, hook, &fields(&syn()))), ["dnat"]);
    assert!(translators(&ruleset, hook, &fields(&syn_to("10.96.0.20:81"))).is_empty());
    assert_eq!(names(markers(&ruleset, hook, &fields(&syn()), false)), ["mark"]);
    assert!(markers(&ruleset, hook, &fields(&syn()), true).is_empty());
}
