//! A route or rule that takes a packet off its expected way.

use podpath_model::{Netns, RuleAction, TableId};

use super::{look_up, namespaces::apply};
use crate::{
    Edit, RouteDecision,
    datapaths::aws,
    route::{Query, Router},
};

pub struct Detour {
    /// Where the packet would go without it.
    pub otherwise: RouteDecision,
    /// What removes it.
    pub edit: Edit,
}

impl Detour {
    /// Finds the one route or rule without which the lookup would be right. The kernel's own rules and the CNI's are
    /// never it: if the packet should not have met them, something before them is missing.
    pub fn find(
        netns: &Netns,
        query: Query,
        taken: &RouteDecision,
        is_right: impl Fn(&RouteDecision) -> bool,
    ) -> Option<Self> {
        let winner = taken.winner().filter(|_| !is_right(taken))?;
        let router = Router { netns, query, exit: None };
        let route =
            winner.table.and_then(|table| router.best_route(table)).filter(|route| route.table != TableId::LOCAL);
        let delete_route = route.map(|route| Edit::DeleteRoute {
            prefix: route.dst,
            table: route.table,
            metric: route.metric,
            kind: route.kind,
            device: taken.device.clone().filter(|_| route.next_hops.len() == 1),
        });
        let rule = netns.rules.iter().find(|rule| Some(rule.priority) == winner.rule && router.matches(rule));
        let is_kernels = |priority| matches!(priority, 0 | 32766 | 32767);
        let removable = rule.filter(|rule| {
            !is_kernels(rule.priority) && !aws::is_own_rule(rule) && !matches!(rule.action, RuleAction::Goto(_))
        });
        let delete_rule = removable.cloned().map(Edit::DeleteRule);
        // Behind a rule that can go, the table is that rule's business. Deleting a default route would break much else.
        let delete_route = delete_route.filter(|_| route.is_some_and(|route| route.dst.prefix_len() > 0));
        [delete_rule, delete_route].into_iter().flatten().find_map(|edit| {
            let mut without = netns.clone();
            apply(&mut without, &edit);
            let otherwise = look_up(&without, query);
            is_right(&otherwise).then_some(Self { otherwise, edit })
        })
    }
}
