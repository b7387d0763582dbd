//! Rows that are updated step by step must match what sorting and adding up all flows gives.

use std::collections::BTreeSet;

use podpath_analysis::testing::*;
use podpath_model::Protocol;
use proptest::prelude::*;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Connect { client: u16, port: u16 },
    Fail { client: u16, port: u16, reason: &'static str },
    Wait { milliseconds: u64 },
    Toggle { position: usize },
    Sort,
    Regroup,
    Search(&'static str),
}

fn step() -> impl Strategy<Value = Step> {
    let reason = prop::sample::select(&["NETFILTER_DROP", "NO_SOCKET"][..]);
    prop_oneof![
        6 => (0..6u16, 80..83u16).prop_map(|(client, port)| Step::Connect { client, port }),
        6 => (0..6u16, 80..83u16, reason).prop_map(|(client, port, reason)| Step::Fail { client, port, reason }),
        3 => prop::sample::select(&[2_500, 15_000, 62_000][..]).prop_map(|milliseconds| Step::Wait { milliseconds }),
        3 => (0..6usize).prop_map(|position| Step::Toggle { position }),
        2 => Just(Step::Sort),
        1 => Just(Step::Regroup),
        1 => prop::sample::select(&["", ":80", "!failing"][..]).prop_map(Step::Search),
    ]
}

fn apply(step: Step, stage: &mut Stage, rows: &mut FlowRows) {
    let flow = |client: u16, port: u16| {
        tuple(Protocol::Tcp, &format!("10.0.1.21:{}", 40_000 + client), &format!("10.0.2.7:{port}"))
    };
    match step {
        Step::Connect { client, port } => {
            stage.send(syn(flow(client, port)), false, None);
            stage.send(syn_ack(flow(client, port)), false, None);
        }
        Step::Fail { client, port, reason } => {
            stage.send(syn(flow(client, port)), false, Some(dropped(Some(reason), None)));
        }
        Step::Wait { milliseconds } => stage.wait(milliseconds),
        Step::Toggle { position } => {
            if let Some(row) = rows.row_at(position) {
                rows.set_open(row.group, !rows.is_open(row.group));
            }
        }
        Step::Sort => rows.set_order(rows.order().next()),
        Step::Regroup => rows.set_grouping(rows.grouping().next()),
        Step::Search(text) => rows.set_search(text.to_owned()),
    }
    stage.wait(100);
    rows.update(&mut stage.cluster);
}

/// The rows, by sorting all flows.
fn expected_rows(rows: &FlowRows) -> Vec<Row> {
    let groups: HashSet<_> = rows.flows.values().filter_map(|flow| flow.group).collect();
    let mut groups: Vec<_> = groups.into_iter().map(|group| Row { group, member: None }).collect();
    groups.sort_by_key(|&row| rows.order.key(&rows.summary(row).unwrap(), &rows.flows));
    let mut expected = Vec::new();
    for row in groups {
        expected.push(row);
        let mut members: Vec<_> = flows_of(rows, row).into_iter().map(|(id, _)| id).collect();
        members.sort_by_key(|&id| member_key(rows.order, id, &rows.flows));
        if rows.is_open(row.group) && members.len() > 1 {
            expected.extend(members.into_iter().map(|id| Row { member: Some(id), ..row }));
        }
    }
    expected
}

fn flows_of(rows: &FlowRows, row: Row) -> Vec<(FlowRef, &FlowEntry)> {
    let flows = rows.flows.iter().map(|(&id, flow)| (id, flow));
    flows.filter(|(id, flow)| flow.group == Some(row.group) && row.member.is_none_or(|member| member == *id)).collect()
}

fn check_summary(rows: &FlowRows, row: Row, cluster: &Cluster) {
    let summary = rows.summary(row).unwrap();
    let flows = flows_of(rows, row);
    let originals: Vec<_> = flows.iter().map(|&(id, _)| cluster.flow(id).unwrap()).collect();
    assert_eq!(summary.flows, flows.len());
    assert_eq!(summary.failing, flows.iter().filter(|(_, flow)| flow.state.is_failing()).count());
    assert_eq!(Some(summary.state), flows.iter().map(|(_, flow)| flow.state).min());
    assert_eq!(summary.totals.packets, originals.iter().map(|flow| flow.packets()).sum::<u64>());
    let timed = originals.iter().filter(|flow| flow.handshake.is_some()).count();
    assert_eq!(summary.connect_time.map_or(0, |times| times.samples), timed as u64);
    let destinations: BTreeSet<_> = originals.iter().map(|flow| flow.tuple.dst.port).collect();
    assert_eq!(summary.distinct.destinations, destinations.len());

    let now = cluster.members[0].analysis.state.now;
    let trend = std::array::from_fn(|slot| originals.iter().map(|flow| flow.activity.until(now)[slot]).sum::<u32>());
    assert_eq!(summary.totals.trend.until(rows.now()), trend);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, ..podpath_model::seeded!() })]

    #[test]
    fn rows_stay_right_as_flows_come_change_and_go(steps in prop::collection::vec(step(), 1..40)) {
        let mut stage = Stage::new("cart");
        let mut rows = FlowRows::default();
        for step in steps {
            apply(step, &mut stage, &mut rows);
            prop_assert_eq!(rows.all_flows(), stage.cluster.listed_flows().count());
            let in_use: HashSet<_> = rows.flows.values().map(|flow| flow.labels.clone()).collect();
            prop_assert_eq!(&rows.labels, &in_use);

            let expected = expected_rows(&rows);
            prop_assert_eq!(rows.row_count(), expected.len());
            prop_assert_eq!(rows.row_at(expected.len()), None);
            for (position, &row) in expected.iter().enumerate() {
                prop_assert_eq!(rows.row_at(position), Some(row));
                let found = row.member.map_or(rows.group_position(row.group), |id| rows.flow_position(id));
                prop_assert_eq!(found, Some(position));
                check_summary(&rows, row, &stage.cluster);
            }
        }
    }
}
