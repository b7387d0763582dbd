//! A Calico pod resolves its gateway by proxy ARP, and that is off on its host veth.

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Edit, Note, PermanentFix, datapaths::cni, expected::PodLeg, names::sysctl_name};

pub static CAUSE: Cause = Cause { on_pod_leg: Some(check), ..Cause::new("proxy-arp-off", Class::Root) };

fn check(leg: &PodLeg) -> Option<Diagnosis> {
    super::missing_neighbour::unanswered_gateway(leg).filter(|_| cni::uses_proxy_arp(leg.veth))?;
    let name = sysctl_name(&format!("ipv4/conf/{}/proxy_arp", leg.veth.name));
    let diagnosis = leg.blame(Culprit::Sysctl { name: name.clone(), value: 0 }).note(Note::GatewayNeedsProxyArp);
    Some(
        diagnosis
            .quick_fix(leg.on_node(Edit::SetSysctl { name, value: 1 }))
            .permanent_fix(PermanentFix::FindHardeningFile),
    )
}
