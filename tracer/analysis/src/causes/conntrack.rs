//! What conntrack does to packets by itself, with no rule at fault.

use podpath_model::{Action, Endpoint, NetfilterHook, NetnsSnapshot, Point, Protocol, connection_state};

use crate::{
    Cause, Verdict,
    actors::Entry,
    case::Case,
    finding::Explanation,
    flow,
    flow::Direction,
    words::{backend_label, destination_label},
};

const CONNTRACK_INVALID: Cause = Cause("conntrack-invalid");
pub const CONNTRACK_FULL: Cause = Cause("conntrack-full");
const CONNTRACK_INSERT_FAILED: Cause = Cause("conntrack-insert-failed");
const STALE_ENTRY: Cause = Cause("stale-conntrack-entry");

const MAX_LISTED_BACKENDS: usize = 3;

pub fn explain(case: &Case) -> Option<Explanation> {
    stale_entry(case).or_else(|| untranslated_reply(case))
}

/// A UDP sender that never pauses keeps the translation of its first datagram.
fn stale_entry(case: &Case) -> Option<Explanation> {
    let (state, flow, path) = (case.state, case.flow, &case.failure.path);
    let (asked, used) = (flow.tuple.dst, flow.destination());
    let is_tracked = path.events().any(|seen| seen.netns == Some(state.node.id) && seen.conntrack.is_some());
    if flow.tuple.protocol != Protocol::Udp || case.failure.direction != Direction::Request || !is_tracked {
        return None;
    }
    if state.snapshot(state.node.id)?.virtual_service(Protocol::Udp, asked).is_some() {
        return None;
    }
    let entry = Entry::of(state, path, state.node.id)?;
    let translators = entry.translators();
    let is_translated_now = translators.iter().any(|translator| translator.is_certain);
    let has_lost_endpoints = flow.backend.is_some() && flow.parties.service.is_some();
    if translators.iter().any(|translator| entry.fits(translator)) || !(is_translated_now || has_lost_endpoints) {
        return None;
    }
    let backends = translators.iter().filter_map(|translator| match *translator.action {
        Action::Dnat { address, port } => {
            Some(Endpoint { address: address?, port: port.unwrap_or(asked.port) }.to_string())
        }
        _ => None,
    });
    let backends: Vec<_> = backends.take(MAX_LISTED_BACKENDS).collect();
    let now = if backends.is_empty() { "no backend".to_owned() } else { backends.join(" or ") };
    let old = if used == asked {
        "leaves it untranslated".to_owned()
    } else {
        format!("sends it to {}", backend_label(flow))
    };
    let summary = format!(
        "An old conntrack entry for UDP {} {old}, although the rules for {} now give {now}. The entry never expires \
         while the sender keeps using that port.",
        flow.tuple,
        destination_label(flow),
    );
    let verdict = if case.vanished() { Verdict::Lost } else { super::general::explain(case).verdict };
    let explanation = Explanation::new(verdict, STALE_ENTRY, summary)
        .now(format!("conntrack -D -p udp --orig-dst {} --reply-src {}", asked.address, used.address))
        .for_good(
            "kube-proxy deletes these entries when endpoints change: read its log, and upgrade it if it missed one.",
        );
    Some(explanation.observed(format!("conntrack's entry expects the replies from {used}")))
}

/// A reply in mid-connection that reached a socket layer as the backend sent it.
fn untranslated_reply(case: &Case) -> Option<Explanation> {
    let (flow, last) = (case.flow, case.last());
    let is_untranslated = case.failure.direction == Direction::Reply && last.packet.tuple != flow.tuple.reversed();
    let mut past_conntrack = case
        .failure
        .path
        .events()
        .filter(|seen| seen.netns == Some(case.state.node.id) && !matches!(seen.point, Point::Receive(_)));
    let was_invalid = past_conntrack.any(|seen| seen.connection_state == connection_state::INVALID);
    (is_untranslated && was_invalid && flow::found_no_tcp_socket(last)).then(|| {
        let summary = format!(
            "Conntrack on {} held the {} INVALID, as it does outside the TCP window, so it was not translated back. It \
             reached {} as {}, where no socket knows it, and the reset for that can end the connection.",
            case.state.name,
            case.packet(),
            case.place(),
            last.packet.tuple,
        );
        invalid(Verdict::Dropped, summary).observed("the packet passed conntrack and got no entry".to_owned())
    })
}

pub fn invalid(verdict: Verdict, summary: String) -> Explanation {
    Explanation::new(verdict, CONNTRACK_INVALID, summary)
        .now("sysctl -w net.netfilter.nf_conntrack_tcp_be_liberal=1")
        .for_good("Make both directions of the connection cross this node; if they do, keep the sysctl.")
}

/// The count and the limit.
pub fn conntrack_use(snapshot: &NetnsSnapshot) -> Option<(i64, i64)> {
    snapshot
        .sysctl("netfilter/nf_conntrack_count")
        .zip(snapshot.sysctl("netfilter/nf_conntrack_max"))
        .filter(|(_, limit)| *limit > 0)
}

pub fn conntrack_fix(explanation: Explanation, limit: i64) -> Explanation {
    explanation
        .now(format!("sysctl -w net.netfilter.nf_conntrack_max={}", limit * 2))
        .for_good("Raise kube-proxy's conntrack.maxPerCore, which sets this limit, or find what opens so many connections (`conntrack -L`).")
}

pub fn table_full(case: &Case, snapshot: &NetnsSnapshot) -> Option<Explanation> {
    // Entries come and go, so the count that is read a moment later can be a little below the limit.
    let (count, limit) = conntrack_use(snapshot).filter(|(count, limit)| count * 100 >= limit * 99)?;
    (case.last().connection_state == connection_state::INVALID && case.last().packet.tunnel.is_none()).then(|| {
        let summary = format!(
            "{} dropped the {} because its conntrack table is full: {count} entries, and nf_conntrack_max is {limit}.",
            case.place(),
            case.packet()
        );
        conntrack_fix(Explanation::new(Verdict::Dropped, CONNTRACK_FULL, summary), limit)
            .inferred(format!("the packet has no conntrack entry, and {count} of {limit} are in use"))
    })
}

/// A new connection that no rule drops, lost at the hook where its entry is confirmed.
pub fn insert_failed(case: &Case, hooks: &[NetfilterHook]) -> Option<Explanation> {
    let last = case.last();
    let entry = last
        .conntrack
        .filter(|entry| last.connection_state == connection_state::NEW && entry.reply != entry.original.reversed())?;
    hooks.iter().find(|hook| hook.number == NetfilterHook::POSTROUTING).filter(|_| last.device == last.routed_to)?;
    let summary = format!(
        "{} dropped the {} when conntrack could not insert its entry: no rule drops it, and its translation {} must be taken. \
         Either the SNAT ports are used up, or two packets raced for one.",
        case.place(),
        case.packet(),
        entry.reply.reversed(),
    );
    let explanation = Explanation::new(Verdict::Dropped, CONNTRACK_INSERT_FAILED, summary).now(
        "Confirm with insert_failed in `conntrack -S`. Give the SNAT rule more ports or addresses, and --random-fully.",
    );
    Some(explanation.inferred("no rule or policy of the remaining hooks matches the packet".to_owned()))
}
