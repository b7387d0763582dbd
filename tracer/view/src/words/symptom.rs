//! Sentences about connections that are slow, or that break after they have opened.

use std::time::Duration;

use podpath_analysis::{DnsQuery, Finding, IdleTime, SymptomNote, SymptomTask};

use super::{command::shell_word, server, timing::duration};

pub fn idle(time: IdleTime) -> String {
    format!("{}{}", if time.is_at_least { "at least " } else { "" }, seconds(time.duration))
}

fn seconds(time: Duration) -> String {
    format!("{:.0} s", time.as_secs_f64())
}

/// "AAAA query for orders.shop.svc.cluster.local".
pub fn query(query: &DnsQuery) -> String {
    let kind = query.record_type.map_or("DNS".to_owned(), |kind| kind.to_string());
    format!("{kind} query{}", query.name.as_ref().map(|name| format!(" for {name}")).unwrap_or_default())
}

pub fn note(note: &SymptomNote) -> String {
    match note {
        SymptomNote::Idle { time, others_work: true } => {
            format!("It had been idle for {}, and new connections work.", idle(*time))
        }
        SymptomNote::Idle { time, .. } => format!("It had been idle for {}.", idle(*time)),
        SymptomNote::ResolverStalls => {
            "The lookup stalls until the resolver asks again, which takes 5 seconds by default, or 2.5 with musl."
                .into()
        }
        SymptomNote::QueryReachedServer => "The query did reach the server.".into(),
        SymptomNote::OrRepliesAreLost => "Or else its response is lost on the way, as in an MTU black hole.".into(),
        SymptomNote::MayNeedNoResponse => {
            "No connection to it has had a response, so its protocol may have none.".into()
        }
        SymptomNote::RoundTrip(time) => {
            format!("The network is not at fault: a round trip takes {}.", duration(*time))
        }
        SymptomNote::OnlyLargeStalls(bytes) => {
            format!("Small packets passed, and the connection's first large one, of {bytes} bytes, gets no answer.")
        }
    }
}

pub fn task(finding: &Finding, task: &SymptomTask) -> String {
    match task {
        SymptomTask::InspectQueue(device) => format!(
            "Raise the qdisc's rate, remove its delay, or find what fills it (`tc -s qdisc show dev {}`).",
            shell_word(&device.name)
        ),
        SymptomTask::SendKeepAlives(time) => format!(
            "Make the client send TCP keep-alives, or close its idle connections, well before {}. Or raise the idle \
             timeout of the NAT gateway, load balancer or firewall.",
            seconds(time.duration)
        ),
        SymptomTask::FindWhyItDoesNotRead => {
            "Check that its process is not stopped, throttled, or blocked on a disk or another server.".into()
        }
        SymptomTask::FindWhyItIsSlow => format!(
            "Read the log of {}, and check that it is not throttled, out of workers or waiting for another server.",
            server(finding)
        ),
        SymptomTask::AskOneAtATime => {
            "To shorten the stall, set the options `single-request-reopen` and `timeout: 1` in \
             the pod's dnsConfig, or run NodeLocal DNSCache."
                .into()
        }
        SymptomTask::MeasurePathMtu => {
            "Run `podpath why` on the client's node, which finds the largest size that passes.".into()
        }
    }
}
