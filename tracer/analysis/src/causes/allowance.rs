//! Packets that vanish while an AWS network card reports going over an allowance.

use std::net::IpAddr;

use podpath_model::EnaAllowanceRise;

use crate::{Cause, Verdict, case::Case, finding::Explanation};

const ALLOWANCE_EXCEEDED: Cause = Cause("ena-allowance-exceeded");

pub fn explain(case: &Case) -> Option<Explanation> {
    let last = Some(case.last()).filter(|_| case.vanished())?;
    let dst = last.packet.tunnel.map_or(last.packet.tuple.dst, |outer| outer.dst);
    // The VPC's own DNS is counted with the link-local services.
    let is_link_local = dst.port == 53 || matches!(dst.address, IpAddr::V4(v4) if v4.is_link_local());
    let is_new = last.packet.segment().is_none_or(|segment| segment.syn);
    // Those that only count drops come first. The others count packets that were queued too.
    let suspects: [(&[&str], _, _); 3] = [
        (
            &["linklocal_"],
            is_link_local,
            "Cache DNS on the node (NodeLocal DNSCache), or spread the DNS pods over more nodes.",
        ),
        (
            &["conntrack_"],
            is_new,
            "Use a larger instance, or security group rules that allow all both ways, which are not tracked.",
        ),
        (&["bw_", "pps_"], true, "Use a larger instance, or move traffic off this node."),
    ];
    let is_for =
        |excess: &EnaAllowanceRise, starts: &[&str]| starts.iter().any(|start| excess.counter.starts_with(start));
    let rose_meanwhile = |excess: &&EnaAllowanceRise| Some(excess.device) == last.device && excess.time > last.time;
    let (excess, advice) =
        suspects.into_iter().filter(|(_, applies, _)| *applies).find_map(|(starts, _, advice)| {
            Some((
                case.state.allowance_rises.iter().filter(rose_meanwhile).find(|excess| is_for(excess, starts))?,
                advice,
            ))
        })?;
    let (device, EnaAllowanceRise { counter, packets, .. }) = (case.device()?, excess);
    let summary = format!(
        "The {} left by {device} and nothing came back, while that card's {counter} was rising. The first suspect is the \
         instance's allowance, over which AWS drops packets; the next is a security group on the way to {dst}.",
        case.packet()
    );
    let explanation = Explanation::new(Verdict::Lost, ALLOWANCE_EXCEEDED, summary).now(advice);
    Some(explanation.inferred(format!("{counter} of {device} rose by {packets} between its last two readings")))
}
