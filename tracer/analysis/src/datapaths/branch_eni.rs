//! AWS's security groups for pods. Such a pod has a branch ENI, which is a VLAN on the trunk ENI with a route table of
//! its own. In standard mode a rule picks that table by the pod's address. In strict mode rules pick it by the device
//! that a packet comes in by, and only that table has the route to the pod.

use std::net::IpAddr;

use podpath_model::{IfIndex, Link, NodeState, Pod, Rule, RuleAction, TableId};

use super::aws;
use crate::BranchPart;

/// The table is this plus the VLAN id.
const FIRST_TABLE: u32 = 100;

pub struct BranchEni<'a> {
    pub vlan: &'a Link,
    table: TableId,
}

impl<'a> BranchEni<'a> {
    fn all(state: &'a NodeState) -> impl Iterator<Item = Self> {
        state.node.links.iter().filter_map(|vlan| {
            let id: u16 = vlan.name.strip_prefix("vlan.eth.")?.parse().ok()?;
            Some(Self { vlan, table: TableId(FIRST_TABLE + u32::from(id)) })
        })
    }

    /// The pod's, if it is in strict mode.
    pub fn strict(state: &'a NodeState, pod: &Pod) -> Option<Self> {
        Self::all(state).find(|branch| branch.routes_to(state, pod))
    }

    fn routes_to(&self, state: &NodeState, pod: &Pod) -> bool {
        let routes = state.node.routes.iter().filter(|route| route.table == self.table);
        routes.flat_map(|route| &route.next_hops).any(|hop| pod.devices.contains(&hop.device))
    }

    fn rules(&self, state: &'a NodeState) -> impl Iterator<Item = &'a Rule> {
        state.node.rules.iter().filter(move |rule| rule.action == RuleAction::Lookup(self.table))
    }

    fn has_rule_for(&self, state: &'a NodeState, address: IpAddr, veth: IfIndex) -> bool {
        let veth = state.device_name(state.node.id, veth);
        self.rules(state).any(|rule| rule.src == address.into() || rule.ingress.as_deref() == Some(&veth))
    }
}

/// What keeps the packets from this address of a pod off its branch ENI, and that ENI's VLAN if it is known.
pub fn missing_part<'a>(state: &'a NodeState, pod: &Pod, address: IpAddr) -> Option<(BranchPart, Option<&'a Link>)> {
    // The CNI's result gives every other pod an ENI.
    let veth = *pod.devices.first().filter(|_| pod.eni.is_none() && pod.addresses.contains(&address))?;
    let by_rule = || BranchEni::all(state).find(|branch| branch.has_rule_for(state, address, veth));
    let Some(branch) = BranchEni::strict(state, pod).or_else(by_rule) else {
        // In standard mode, all that a lost rule leaves is a VLAN that no rule leads to.
        let is_unused = BranchEni::all(state).any(|branch| branch.rules(state).next().is_none());
        let has_own_rule = state.node.rules.iter().any(|rule| rule.src == address.into());
        let is_lost = is_unused && !has_own_rule && aws::is_in_use(state) && !pod.assigned.is_empty();
        return is_lost.then_some((BranchPart::Rule, None));
    };
    let mut defaults = state.node.routes.iter().filter(|route| route.is_default() && route.dst.contains(&address));
    let part = if !branch.vlan.up {
        BranchPart::Link
    } else if !branch.has_rule_for(state, address, veth) {
        BranchPart::Rule
    } else if !defaults.any(|route| route.table == branch.table) {
        BranchPart::Route
    } else {
        return None;
    };
    Some((part, Some(branch.vlan)))
}
