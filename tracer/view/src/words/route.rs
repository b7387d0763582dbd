//! Route decisions, spelled as `ip` does.

use ipnet::IpNet;
use podpath_analysis::{RouteDecision, RouteResult, TableTried};
use podpath_model::TableId;

use super::joined;

/// "table 2", but just "main".
pub fn table(table: TableId) -> String {
    if matches!(table, TableId::MAIN | TableId::LOCAL) { table.to_string() } else { format!("table {table}") }
}

pub fn prefix(prefix: IpNet) -> String {
    podpath_model::spell_prefix(prefix, "default")
}

pub fn route_result(result: &RouteResult) -> String {
    let destination = result.prefix().map(prefix);
    let words = match result {
        RouteResult::NoRoute => return "no route".to_owned(),
        RouteResult::Reject { rejection, .. } => [Some(rejection.to_string()), destination, None],
        RouteResult::Local { .. } => [destination, Some("is local".to_owned()), None],
        RouteResult::Forward { gateway, device, .. } => {
            [destination, gateway.map(|gateway| format!("via {gateway}")), Some(format!("dev {device}"))]
        }
    };
    joined(words.into_iter().flatten(), " ")
}

/// "rule 1536 -> table 2: no route".
pub(super) fn step(rule: Option<u32>, id: Option<TableId>, result: &RouteResult) -> String {
    let rule = rule.map(|priority| format!("rule {priority}"));
    format!("{}: {}", joined(rule.into_iter().chain(id.map(table)), " -> "), route_result(result))
}

pub fn table_tried(tried: &TableTried) -> String {
    step(tried.rule, tried.table, &tried.result)
}

/// The whole decision on one line.
pub fn route(decision: &RouteDecision) -> String {
    let (mark, tried) = (decision.mark, joined(decision.notable().map(table_tried), "; "));
    match &decision.device {
        Some(device) if tried.is_empty() => {
            format!("mark {mark:#x}, to {device}, which the routes as read do not explain")
        }
        None if tried.is_empty() => format!("mark {mark:#x}, no route"),
        _ => format!("mark {mark:#x}, {tried}"),
    }
}
