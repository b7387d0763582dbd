//! Runs one seed, and compares what the kernel did to each packet with what podpath says.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use podpath_analysis::firewall::{self, CandidateRule, PacketFields};
use podpath_model::{Action, DropSite, HookCall, NetfilterHook, NetnsId, Point, connection_state};
use podpath_node::kernel::{Firewall, Routing, with_ipsets};

use crate::{
    counters::{self, Counters},
    network::{self, Network},
    packets::TestPacket,
    ruleset::{Effect, Mix, RandomRuleset, Site},
};

const PACKETS_PER_SEED: u16 = 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub passed: u64,
    pub dropped_by_rule: u64,
    pub dropped_by_policy: u64,
}

/// Moves the calling thread into a new network namespace.
pub fn run(seed: u64, mix: Mix, totals: &mut Totals) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    let site = Site { hook: (seed % 5) as u8, is_ipv6: seed % 2 == 1 };
    let network = Network::create(site)?;
    let packets: Vec<_> = (0..PACKETS_PER_SEED).map(|number| TestPacket::random(&mut random, site, number)).collect();
    for packet in packets.iter().filter(|packet| packet.state == connection_state::ESTABLISHED) {
        network.send(&packet.earlier_request())?;
    }
    let rules = RandomRuleset::load(&mut random, site, mix)?;

    let netns = Routing::open()?.read(NetnsId::default())?;
    let ruleset = with_ipsets(Firewall::open()?.read(None)?.into());
    let hook = NetfilterHook::ip(site.hook);
    let mut before = counters::read(site, mix)?;
    for packet in &packets {
        network.send(packet)?;
        let after = counters::read(site, mix)?;
        let hits = counters::increase(&before, &after);
        before = after;

        let candidates = |point, mark| {
            let fields = PacketFields::of(&packet.event(&netns, site, point, mark), &netns);
            firewall::droppers(&ruleset, hook, &fields).iter().map(label).collect::<Vec<_>>()
        };
        let situation = || format!("{packet:?}\nraised the counters {hits:?} of\n{}", rules.text);
        let verdict = KernelVerdict::from_counters(&rules, &hits).with_context(situation)?;
        verdict.count_in(totals);

        let is_exact = !mix.has_opaque_matches;
        let on_entry = candidates(Point::Netfilter { hook, call: HookCall(0) }, packet.mark);
        verdict.check(&on_entry, is_exact).context("from the packet as it entered the hook").with_context(situation)?;

        // Without kprobes podpath sees only the drop, and by then the rules may have changed the mark.
        if let Some(mark) = mark_afterwards(packet.mark, &rules, &hits) {
            let at_drop = candidates(Point::Drop(DropSite::default()), mark);
            let outcome = verdict.check(&at_drop, is_exact && mark == 0);
            outcome.with_context(|| format!("from the dropped packet, with mark {mark:#x}")).with_context(situation)?;
        }
    }
    Ok(())
}

#[derive(Debug)]
enum KernelVerdict<'a> {
    Passed,
    DroppedByRule(&'a str),
    /// Counters do not show the order of chains that share a priority, so there can be several.
    DroppedByPolicy(BTreeSet<&'a str>),
}

impl<'a> KernelVerdict<'a> {
    fn from_counters(rules: &'a RandomRuleset, hits: &'a Counters) -> Result<Self> {
        if hits.contains_key(network::SURVIVORS) {
            return Ok(Self::Passed);
        }
        let mut entered = Vec::new();
        for label in hits.keys() {
            match rules.effects.get(label) {
                Some(Effect::Drops) => return Ok(Self::DroppedByRule(label)),
                Some(&Effect::Enters { priority, policy_drops }) => entered.push((priority, policy_drops, &**label)),
                _ => {}
            }
        }
        let last = entered.iter().map(|&(priority, ..)| priority).max().context("it never reached the rules")?;
        entered.retain(|&(priority, policy_drops, _)| priority == last && policy_drops);
        ensure!(!entered.is_empty(), "it vanished, and no rule or policy dropped it");
        Ok(Self::DroppedByPolicy(entered.into_iter().map(|(.., label)| label).collect()))
    }

    fn count_in(&self, totals: &mut Totals) {
        match self {
            Self::Passed => totals.passed += 1,
            Self::DroppedByRule(_) => totals.dropped_by_rule += 1,
            Self::DroppedByPolicy(_) => totals.dropped_by_policy += 1,
        }
    }

    /// podpath must always name the culprit. If it has all the facts, it must name nothing else.
    fn check(&self, candidates: &[String], is_exact: bool) -> Result<()> {
        let is_culprit = |candidate: &String| match self {
            Self::Passed => false,
            Self::DroppedByRule(label) => candidate == label,
            Self::DroppedByPolicy(labels) => labels.contains(&**candidate),
        };
        let names_culprit = matches!(self, Self::Passed) || candidates.iter().any(is_culprit);
        let names_another = !candidates.iter().all(is_culprit);
        ensure!(names_culprit && !(is_exact && names_another), "the kernel says {self:?}, podpath {candidates:?}");
        Ok(())
    }
}

/// The comment of the rule or map element. A policy has that of its chain's first rule, which only counts packets.
fn label(candidate: &CandidateRule) -> String {
    let comment = match candidate.rule {
        None => &candidate.chains[0].rules[0].comment,
        Some((_, rule)) if matches!(rule.actions[..], [Action::VerdictMap { .. }]) => {
            &candidate.element.expect("a map's verdict comes from an element").comment
        }
        Some((_, rule)) => &rule.comment,
    };
    comment.clone().unwrap_or_default()
}

/// `None` if a rule cleared bits. The result then depends on the order of the rules, which counters do not show.
fn mark_afterwards(mut mark: u32, rules: &RandomRuleset, hits: &Counters) -> Option<u32> {
    for label in hits.keys() {
        match rules.effects.get(label) {
            Some(Effect::AddsMarkBits(bits)) => mark |= bits,
            Some(Effect::ClearsMarkBits) => return None,
            _ => {}
        }
    }
    Some(mark)
}
