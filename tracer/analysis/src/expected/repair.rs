//! Finds the first condition that fails, and tries its advice before giving it.

use podpath_model::NodeState;

use super::{End, Leg, Namespaces};
use crate::{
    Command, QuickFix, RuledOut,
    causes::{self, Diagnosed},
};

/// A device that goes down takes its addresses, routes and neighbours along, and no fault takes more than these.
const MAX_FOLLOW_UPS: usize = 6;

/// The advice also mends whatever else would then stop the packet, as far as the legs' conditions tell.
pub fn first_fault(state: &NodeState, ends: &[End]) -> Option<Diagnosed> {
    let mut namespaces = Namespaces::of(state);
    let (cause, mut diagnosis) = first_failing(&namespaces, ends)?;
    let mut steps = std::mem::take(&mut diagnosis.advice.quick);
    let mut culprits = vec![diagnosis.culprit.clone()];
    let mut is_mended = false;
    while culprits.len() <= MAX_FOLLOW_UPS {
        let commands: Vec<&Command> = steps.iter().filter_map(QuickFix::command).collect();
        if commands.is_empty() {
            break;
        }
        commands.into_iter().for_each(|command| namespaces.run(command));
        let Some((_, next)) = first_failing(&namespaces, ends) else {
            is_mended = true;
            break;
        };
        // A command that does not get past its own fault is not given.
        if culprits.contains(&next.culprit) {
            steps = vec![crate::Task::RecreateOrRestart.into()];
            break;
        }
        culprits.push(next.culprit);
        diagnosis.advice.quick.append(&mut steps);
        steps = next.advice.quick;
    }
    diagnosis.advice.quick.append(&mut steps);
    if !is_mended {
        diagnosis.advice.mark_as_partial();
    }
    Some((cause, diagnosis))
}

fn first_failing(namespaces: &Namespaces, ends: &[End]) -> Option<Diagnosed> {
    let on_leg = |&end: &End| causes::of_leg(&Leg::of(namespaces, end)?);
    let test = |end| {
        let leg = Leg::of(namespaces, end)?;
        causes::of_leg(&leg).or_else(|| {
            // The kernel answers ARP by proxy only for an address that it has a route to.
            let Leg::Pod(pod) = &leg else { return None };
            let fault = on_leg(&End::between(pod.proxied_gateway()?, end.address))?;
            // If the packet's own path has the same fault, report it there, so that the finding names the packet's address.
            ends.iter().filter_map(on_leg).find(|(_, other)| other.culprit == fault.1.culprit).or(Some(fault))
        })
    };
    ends.iter().copied().find_map(test)
}

/// The legs that these ends have on the node. Call it once [`first_fault`] has found nothing.
pub fn ruled_out(state: &NodeState, ends: &[End]) -> Vec<RuledOut> {
    let namespaces = Namespaces::of(state);
    let describe = |leg| match leg {
        Leg::Pod(leg) => RuledOut::Wiring { pod: leg.pod.label() },
        Leg::Remote(leg) => {
            RuledOut::WayOut { node: state.name.clone(), to: leg.end.address, has_tunnel: leg.tunnel_hop().is_some() }
        }
    };
    ends.iter().filter_map(|&end| Leg::of(&namespaces, end)).map(describe).collect()
}
