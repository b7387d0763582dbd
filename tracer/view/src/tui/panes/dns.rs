//! The DNS tab: how each replica answers, what the search list costs, and the latest queries.

use podpath_analysis::{Cluster, DnsReplica, DnsSummary, flow::DnsExchange};
use podpath_model::DnsCode;
use ratatui::{layout::Rect, text::Span};

use crate::{
    sheet::Tone,
    tui::{
        format::duration,
        theme::{span, wrapped},
        widgets::{Column, Grid, Page},
    },
    words,
};

const MAX_REPLICAS: usize = 20;

/// It is copied out of the analysis, so that drawing needs no lock.
pub struct DnsOverview {
    summary: DnsSummary,
    recent: Vec<DnsExchange>,
}

impl DnsOverview {
    pub fn of(cluster: &Cluster) -> Self {
        Self { summary: cluster.dns(), recent: cluster.recent_queries() }
    }
}

pub fn page(dns: Option<&DnsOverview>, area: Rect) -> Page {
    let mut page = Page::new(area);
    page.heading("Replicas");
    let Some(DnsOverview { summary, recent }) = dns.filter(|dns| !dns.summary.replicas.is_empty()) else {
        page.text(wrapped(Tone::Faint, "No DNS query over UDP has been seen.", page.text_width()));
        return page;
    };
    let [replica, queries, misses, errors, lost, times] = words::dns::REPLICA_HEADINGS.map(str::to_uppercase);
    let columns = [
        Column::name(replica),
        Column::number(queries),
        Column::number(misses),
        Column::name(errors),
        Column::name(lost),
        Column::whole(times),
    ];
    page.grid(Grid::new(columns, summary.replicas.iter().take(MAX_REPLICAS).map(replica_row).collect()));
    let cost = words::dns::search_cost(summary.search_cost);
    page.paragraph(cost.iter().flat_map(|text| wrapped(Tone::Plain, text, page.text_width())).collect());

    page.heading("Latest queries");
    let columns = [
        Column::name("CLIENT"),
        Column::whole("TYPE"),
        Column::name("NAME").head_start(16),
        Column::whole("CODE"),
        Column::number("TIME"),
        Column::name("REPLICA"),
    ];
    page.grid(Grid::new(columns, recent.iter().map(query_row).collect()));
    page
}

fn replica_row(replica: &DnsReplica) -> Vec<Span<'static>> {
    let tones = [Tone::Plain, Tone::Plain, Tone::Plain, Tone::Bad, Tone::Bad, Tone::Plain];
    tones.into_iter().zip(words::dns::replica_row(replica)).map(|(tone, text)| span(tone, text)).collect()
}

fn query_row(DnsExchange { result, client, pod, replica }: &DnsExchange) -> Vec<Span<'static>> {
    let tone = match result.reply {
        Some((DnsCode::NOERROR, _)) => Tone::Plain,
        Some((DnsCode::NXDOMAIN, _)) => Tone::Faint,
        _ => Tone::Bad,
    };
    let cells = [
        pod.as_ref().map_or_else(|| client.to_string(), |pod| pod.workload()),
        result.query.record_type.map(|kind| kind.to_string()).unwrap_or_default(),
        result.query.name.clone().unwrap_or_else(|| "(not recorded)".to_owned()),
        result.reply.map_or("no reply".to_owned(), |(code, _)| code.to_string()),
        result.reply.map(|(_, time)| duration(time)).unwrap_or_default(),
        replica.address.to_string(),
    ];
    cells.into_iter().map(|text| span(tone, text)).collect()
}
