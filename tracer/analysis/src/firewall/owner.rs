//! Recognises the program that manages a rule. It would undo a change that is made behind its back.

use podpath_model::{Chain, FirewallRule, FirewallTable};

use super::CandidateRule;
use crate::RuleOwner::{self, *};

/// The starts of the names of nftables tables.
const TABLES: [(&str, RuleOwner); 9] = [
    ("kube-proxy", KubeProxy),
    ("kube-router", KubeRouter),
    ("calico", Calico),
    ("flannel", Flannel),
    ("aws-cni", AwsCni),
    ("firewalld", Firewalld),
    ("docker-bridges", Docker),
    ("kube-network-policies", PolicyAgent),
    ("multi_networkpolicy", PolicyAgent),
];

/// The starts of the names of iptables chains. The first that fits counts.
const CHAINS: [(&str, RuleOwner); 17] = [
    ("KUBE-ROUTER-", KubeRouter),
    ("KUBE-POD-FW-", KubeRouter),
    ("KUBE-NWPLCY-", KubeRouter),
    ("KUBE-", KubeProxy),
    ("cali-", Calico),
    ("FLANNEL-", Flannel),
    ("AWS-", AwsCni),
    ("CILIUM_", Cilium),
    ("OLD_CILIUM_", Cilium),
    ("ufw-", Ufw),
    ("ufw6-", Ufw),
    ("DOCKER", Docker),
    ("AZURE-NPM", PolicyAgent),
    ("WEAVE-NPC", PolicyAgent),
    ("ANTREA-POL", PolicyAgent),
    ("MULTI-INGRESS", PolicyAgent),
    ("MULTI-EGRESS", PolicyAgent),
];

/// The starts of the comments on rules that these programs put into the built-in chains.
const COMMENTS: [(&str, RuleOwner); 8] = [
    ("kubernetes service ", KubeProxy),
    ("kubernetes forwarding ", KubeProxy),
    ("kube-router ", KubeRouter),
    ("cali:", Calico),
    ("flanneld ", Flannel),
    ("AWS, ", AwsCni),
    ("cilium: ", Cilium),
    ("cilium-feeder: ", Cilium),
];

/// Docker makes this chain for other people's rules.
const DOCKER_USER: &str = "DOCKER-USER";

impl CandidateRule<'_> {
    /// `None` if no program that podpath knows manages it.
    pub fn owner(&self) -> Option<RuleOwner> {
        let (&base, &chain) = (self.chains.first()?, self.chains.last()?);
        if let Some(owner) = by_start(&TABLES, &self.table.name) {
            return Some(owner);
        }
        let Some((position, rule)) = self.rule else { return owner_of_policy(self.table, base) };
        let by_comment = || owner_by_comment(rule.comment.as_deref()?);
        of_chain(self.table, chain).or_else(by_comment).or_else(|| self.is_firewallds(position).then_some(Firewalld))
    }

    /// With its iptables back end, firewalld jumps from the built-in chains to its zones, and then ends those chains.
    fn is_firewallds(&self, position: usize) -> bool {
        let is_dispatch = |name: &str| name.contains("_ZONES") || name.contains("_POLICIES");
        match self.chains[..] {
            [base] => position + 1 == base.rules.len() && base.rules.iter().filter_map(target).any(is_dispatch),
            _ => self.chains.iter().any(|chain| is_dispatch(&chain.name)),
        }
    }
}

/// `None` for a built-in chain, whose rules can be anybody's.
pub fn of_chain(table: &FirewallTable, chain: &Chain) -> Option<RuleOwner> {
    by_start(&TABLES, &table.name).or_else(|| by_start(&CHAINS, &chain.name).filter(|_| chain.name != DOCKER_USER))
}

/// Whether any of the table is this owner's.
pub fn has_rules_of(table: &FirewallTable, owner: RuleOwner) -> bool {
    by_start(&TABLES, &table.name) == Some(owner)
        || table.chains.iter().any(|chain| by_start(&CHAINS, &chain.name) == Some(owner))
}

/// The chain that a rule jumps or goes to.
pub fn target(rule: &FirewallRule) -> Option<&str> {
    rule.actions.last().and_then(super::target)
}

/// ufw and Docker set the policies of the built-in chains that they hook into.
fn owner_of_policy(table: &FirewallTable, base: &Chain) -> Option<RuleOwner> {
    let called = || base.rules.iter().filter_map(|rule| table.chain(target(rule)?));
    // `ufw disable` leaves its chains behind, empty.
    if called().any(|chain| by_start(&CHAINS, &chain.name) == Some(Ufw) && !chain.rules.is_empty()) {
        return Some(Ufw);
    }
    called().any(|chain| chain.name == DOCKER_USER).then_some(Docker)
}

fn owner_by_comment(comment: &str) -> Option<RuleOwner> {
    let is_about_service = comment.ends_with("has no endpoints") || comment.ends_with("has no local endpoints");
    if is_about_service { Some(KubeProxy) } else { by_start(&COMMENTS, comment) }
}

fn by_start(starts: &[(&str, RuleOwner)], text: &str) -> Option<RuleOwner> {
    starts.iter().find(|(start, _)| text.starts_with(start)).map(|&(_, owner)| owner)
}
