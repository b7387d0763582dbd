//! What the far node made of the encrypted packets that an unanswered one went into.

use podpath_model::{Packet, Time};

use super::{Cluster, join};
use crate::{
    Finding, HopStep,
    case::{Case, FarNode},
    datapaths::encryption,
    flow::{Failure, Flow},
};

impl Cluster {
    pub(super) fn follow_ciphertext(
        &self,
        node: usize,
        flow: &Flow,
        failure: &Failure,
        finding: &mut Finding,
    ) -> Option<()> {
        let from = Some(&self.members[node]).filter(|_| finding.culprit.is_off_node())?;
        let case = Case::new(&from.analysis.state, &from.analysis.flows, flow, failure);
        let outer = encryption::outer_packet(&case)?;
        let far_node = self.members.iter().position(|member| member.analysis.state.node.owns(outer.dst.address))?;
        let (to, clocks) = (&self.members[far_node], from.offset.ties.get(far_node).copied().flatten()?);
        let (state, flows) = (&to.analysis.state, &to.analysis.flows);
        let sent = to.offset.own(from.offset.common(failure.path.first().time));
        let since = Time(sent.0.saturating_sub(clocks.margin().as_nanos() as u64));
        if !to.offset.span.contains(&sent) {
            return None;
        }
        if let Some(hops) =
            encryption::blame_dropped_ciphertext(finding, (state, flows), (outer, failure.direction), since)
        {
            if hops.first()?.direction == failure.direction {
                finding.hops.retain(|hop| !matches!(hop.step, HopStep::Network { arrived: false, .. }));
                finding.hops.push(join::crossing(failure.direction, from, to, true));
            }
            finding.hops.extend(hops);
            return Some(());
        }
        let packet = Packet { tunnel: Some(outer), ..case.last().packet };
        let would_see_plaintext = state.blind_spot([packet.tuple, outer.tuple()], since, &[]).is_none()
            && state.selected_since(packet.tuple).is_some();
        let decrypts_any = to.arrivals.largest_since(since, node, &packet).is_some();
        if encryption::was_seen(flows, outer, since) && would_see_plaintext && !decrypts_any {
            join::reconsider(finding, case, FarNode::DecryptedNothing(&state.name));
        }
        Some(())
    }
}
