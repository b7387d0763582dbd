//! Drops by tc programs and in devices' queues.

use podpath_model::{NetnsSnapshot, Point};

use super::netfilter::NETWORK_POLICY;
use crate::{
    Cause, Verdict,
    case::Case,
    finding::Explanation,
    words::{host_label, shell_word},
};

pub const TC_PROGRAM_DROP: Cause = Cause("tc-program-drop");
const QUEUE_DROP: Cause = Cause("queue-drop");

pub fn explain(case: &Case) -> Option<Explanation> {
    let (site, snapshot) = (case.drop_site()?, case.state.snapshot(case.last().netns?)?);
    let was_queued = || {
        let before = case.failure.path.events().rev().nth(1);
        before.is_some_and(|before| matches!(before.point, Point::Transmit(_)) && before.device == case.last().device)
    };
    match case.reason().map(|reason| reason.name) {
        Some(reason @ ("TC_INGRESS" | "TC_EGRESS")) => program(case, snapshot, reason == "TC_INGRESS", site.tc_code),
        Some(reason) if ["QDISC_", "FQ_", "CAKE_"].iter().any(|start| reason.starts_with(start)) => {
            queue(case, snapshot)
        }
        None if was_queued() && matches!(site.function.as_deref(), Some("__dev_queue_xmit" | "kfree_skb_list")) => {
            queue(case, snapshot)
        }
        _ => None,
    }
}

fn queue(case: &Case, snapshot: &NetnsSnapshot) -> Option<Explanation> {
    // A parent comes before its children, and counts their drops too.
    let queue = snapshot.queues.items().find(|queue| Some(queue.device) == case.last().device)?;
    let (device, qdisc) = (case.device()?, &queue.description);
    let summary = format!(
        "{} dropped the {} in the queue of {device}, whose qdisc is `{qdisc}`: it was full, or over its rate.",
        case.place(),
        case.packet()
    );
    let advice = if qdisc.starts_with("tbf") {
        "Raise or remove the pod's kubernetes.io/ingress-bandwidth or egress-bandwidth annotation, if it has one."
            .to_owned()
    } else {
        format!("Lengthen the queue or send less (`tc -s qdisc show dev {}`).", shell_word(&device))
    };
    let explanation = Explanation::new(Verdict::Dropped, QUEUE_DROP, summary).now(advice);
    Some(explanation.inferred(format!("`{qdisc}` on {device} has dropped {} packets", queue.drops)))
}

fn program(case: &Case, snapshot: &NetnsSnapshot, on_ingress: bool, code: u8) -> Option<Explanation> {
    const POLICY_CODES: [u8; 2] = [133, 181];
    let names = Some(snapshot.programs_at(case.last().device?, on_ingress)).filter(|names| !names.is_empty())?;
    let direction = if on_ingress { "ingress" } else { "egress" };
    let attached = format!("attached at tc {direction} of {}: {}", case.device()?, names.join(", "));
    let dropped = format!("{} dropped the {} in a program {attached}.", case.place(), case.packet());
    let tuple = case.last().packet.tuple;
    let [from, to] = [tuple.src, tuple.dst].map(|end| host_label(case.state, end.address));
    let explanation = match cilium_reason(code).filter(|_| names.iter().any(|name| name.starts_with("cil_"))) {
        Some(meaning) => {
            let (cause, advice) = if POLICY_CODES.contains(&code) {
                (
                    NETWORK_POLICY,
                    format!("If it should pass, allow it in the policies for egress of {from} and ingress of {to}."),
                )
            } else {
                (
                    TC_PROGRAM_DROP,
                    "Read the log of Cilium's agent on this node, and `cilium-dbg status` there.".to_owned(),
                )
            };
            Explanation::new(Verdict::Dropped, cause, format!("{dropped} Cilium's reason is {code}: {meaning}."))
                .now(advice)
                .observed(format!("the program left the reason {code} in the packet's control block"))
        }
        None => {
            let summary = format!("{dropped} That is how eBPF CNIs and policy agents enforce network policy.");
            Explanation::new(Verdict::Dropped, TC_PROGRAM_DROP, summary)
                .now(format!("Check the network policies for egress of {from} and ingress of {to}, and the log of the program's owner."))
        }
    };
    Some(explanation.inferred(attached))
}

fn cilium_reason(code: u8) -> Option<&'static str> {
    Some(match code {
        132 => "the source address is not the pod's",
        133 => "no network policy allows it",
        136 => "it is too large, and may not be fragmented",
        140 => "a part of its datapath is not loaded",
        151 => "the destination cannot be routed to",
        155 => "its own conntrack table took no new entry",
        158 => "the Service has no backend",
        160 => "it knows no node for the destination",
        167 => "it has no NAT entry for the packet",
        169 => "the route lookup failed",
        177 => "the source is outside the Service's source ranges",
        181 => "a network policy denies it",
        196 => "the TTL ran out",
        203 => "the pod's endpoint is not ready",
        130..=220 => "`cilium-dbg monitor --type drop` spells it out",
        _ => return None,
    })
}
