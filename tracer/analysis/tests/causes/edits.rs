//! Small changes to a recording, each of which takes one piece of evidence away.

use std::sync::Arc;

use podpath_analysis::testing::{address, route};
use podpath_model::*;

pub type Edit = Box<dyn Fn(Record) -> Vec<Record>>;

fn each(edit: impl Fn(&mut Record) + 'static) -> Edit {
    Box::new(move |mut record| {
        edit(&mut record);
        vec![record]
    })
}

pub fn nothing() -> Edit {
    each(|_| {})
}

pub fn netns(edit: impl Fn(&mut Netns) + 'static) -> Edit {
    each(move |record| {
        if let Record::Netns(netns) = record {
            edit(Arc::make_mut(netns));
        }
    })
}

pub fn links(edit: impl Fn(&mut Link) + 'static) -> Edit {
    netns(move |netns| netns.links.iter_mut().for_each(&edit))
}

pub fn default_routes_added() -> Edit {
    netns(|netns| {
        let device = netns.links.last().map_or(1, |link| link.index.0);
        netns.routes.extend(["0.0.0.0/0", "::/0"].map(|all| route(254, all, device, None)));
    })
}

pub fn ipv6_address_added() -> Edit {
    netns(|netns| netns.addresses.push(address(1, "fd99::1/128")))
}

pub fn snapshots(edit: impl Fn(&mut NetnsSnapshot) + 'static) -> Edit {
    each(move |record| {
        if let Record::Snapshot(snapshot) = record {
            edit(Arc::make_mut(snapshot));
        }
    })
}

pub fn failed<T>() -> Reading<T> {
    Reading::Failed { error: "Operation not permitted".to_owned() }
}

pub fn rules_unreadable() -> Edit {
    snapshots(|snapshot| snapshot.ruleset = failed())
}

/// Sets every sysctl whose path has this text.
pub fn sysctls(part: &'static str, value: i64) -> Edit {
    snapshots(move |snapshot| {
        let all = snapshot.sysctls.value_mut().into_iter().flatten();
        all.filter(|(path, _)| path.contains(part)).for_each(|(_, old)| *old = value);
    })
}

pub fn chains(edit: impl Fn(&mut Chain) + 'static) -> Edit {
    snapshots(move |snapshot| {
        let Some(ruleset) = snapshot.ruleset.value_mut() else { return };
        for table in &mut Arc::make_mut(ruleset).tables {
            table.chains.iter_mut().for_each(|chain| edit(Arc::make_mut(chain)));
            table.chains.sort_by(|a, b| a.name.cmp(&b.name));
        }
    })
}

pub fn comments_removed() -> Edit {
    chains(|chain| chain.rules.iter_mut().for_each(|rule| rule.comment = None))
}

pub fn chains_renamed(from: &'static str) -> Edit {
    chains_renamed_to(from, "app-")
}

pub fn chains_renamed_to(from: &'static str, to: &'static str) -> Edit {
    chains(move |chain| {
        chain.name = chain.name.replace(from, to);
        for action in chain.rules.iter_mut().flat_map(|rule| &mut rule.actions) {
            if let Action::Jump(name) | Action::Goto(name) = action {
                *name = name.replace(from, to);
            }
        }
    })
}

pub fn pods(edit: impl Fn(&mut Pod) + 'static) -> Edit {
    each(move |record| {
        if let Record::Pods(pods) = record {
            Arc::make_mut(pods).iter_mut().for_each(&edit);
        }
    })
}

pub fn pods_on_primary_eni() -> Edit {
    pods(|pod| pod.eni = Some(Eni { device_number: 0, table: TableId::MAIN }))
}

pub fn events(edit: impl Fn(&mut PacketEvent) + 'static) -> Edit {
    each(move |record| {
        if let Record::Packet(event) = record {
            edit(Arc::make_mut(event));
        }
    })
}

pub fn counts(edit: fn(&mut Counts)) -> Edit {
    let of_events = events(move |event| event.counts.iter_mut().for_each(edit));
    Box::new(move |mut record| {
        if let Record::FlowCounters(counters) = &mut record {
            edit(&mut counters.counts);
        }
        of_events(record)
    })
}

pub fn drop_reason(reason: &'static str) -> Edit {
    events(move |event| {
        if let Point::Drop(site) = &mut event.point {
            site.reason = Some(reason.into());
        }
    })
}

pub fn without(is_removed: impl Fn(&Record) -> bool + 'static) -> Edit {
    Box::new(move |record| if is_removed(&record) { Vec::new() } else { vec![record] })
}

pub fn without_packets(is_removed: impl Fn(&PacketEvent) -> bool + 'static) -> Edit {
    without(move |record| matches!(record, Record::Packet(event) if is_removed(event)))
}

/// The API has sent its objects, and not said that those are all.
pub fn api_not_listed() -> Edit {
    each(|record| {
        if let Record::Api(changes) = record {
            *changes = changes.iter().filter(|change| !matches!(change, ApiChange::Listed(..))).cloned().collect();
        }
    })
}

/// Gives every EndpointSlice this one port, or makes its ports unknown.
pub fn slice_ports(name: Option<&'static str>) -> Edit {
    each(move |record| {
        let Record::Api(changes) = record else { return };
        for change in Arc::make_mut(changes) {
            if let ApiChange::Put(_, object) = change
                && let Object::EndpointSlice(slice) = Arc::make_mut(object)
            {
                slice.port_names = name.map(|name| vec![name.to_owned()]);
            }
        }
    })
}

/// Puts a record before each tick.
pub fn at_each_tick(make: impl Fn(Time) -> Record + 'static) -> Edit {
    Box::new(move |record| record.tick().map(&make).into_iter().chain([record]).collect())
}

pub fn events_lost() -> Edit {
    at_each_tick(|time| Record::Lost(LostEvents { time, count: 1, between: None }))
}

pub fn lookup_result(new: Lookup) -> Edit {
    each(move |record| {
        if let Record::Probe(ProbeStep::Lookup { result, .. }) = record {
            *result = new.clone();
        }
    })
}

pub fn web(edit: impl Fn(&mut WebCheck) + 'static) -> Edit {
    each(move |record| {
        if let Record::Probe(ProbeStep::Checked(_, Check::Web(web))) = record {
            edit(web);
        }
    })
}

pub fn inbound(edit: fn(&mut InboundAttempt)) -> Edit {
    each(move |record| {
        if let Record::Probe(ProbeStep::Inbound(attempt)) = record {
            edit(Arc::make_mut(attempt));
        }
    })
}

/// Every GET gets this status, and nothing fails.
pub fn answered_with(status: u16) -> Edit {
    web(move |web| *web = WebCheck { status: Some(status), ..WebCheck::default() })
}

pub fn with_source_port() -> Edit {
    each(|record| {
        if let Record::Probe(ProbeStep::Attempt(start)) = record {
            start.local_port = 40_000;
        }
    })
}

/// No pod or namespace changes once `why` has begun to connect.
pub fn without_deletions() -> Edit {
    let has_begun = std::cell::Cell::new(false);
    without(move |record| {
        has_begun.set(has_begun.get() || matches!(record, Record::Probe(ProbeStep::Attempt(_))));
        has_begun.get() && matches!(record, Record::Pods(_) | Record::NetnsGone(_))
    })
}
