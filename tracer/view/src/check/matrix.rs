//! Who reaches what: a row for each place that tests start from, and a column for each kind of target.

use std::collections::{BTreeMap, BTreeSet};

use podpath_analysis::check::{Check, Role, Symptom, Test, TestKind};

use crate::sheet::Tone;

/// Up to this many nodes, each has a column.
const MAX_NODE_COLUMNS: usize = 8;
/// Beyond this many rows, only those with a failure are shown.
const MAX_ROWS: usize = 24;

/// The pods of one ENI of a node, or the node itself.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    pub node: usize,
    is_node_itself: bool,
    eni: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Column(TestKind, Option<usize>);

pub struct Matrix {
    /// The first has the headings.
    pub rows: Vec<Vec<(Tone, String)>>,
    /// What the cells' words mean, and which rows are left out.
    pub notes: Vec<String>,
}

impl Origin {
    pub fn of(check: &Check, test: &Test) -> Self {
        let host = &check.hosts[test.from];
        Self { node: check.node_of_client(test), is_node_itself: host.role == Role::Node, eni: host.eni }
    }

    pub fn place(self) -> String {
        match self.eni {
            _ if self.is_node_itself => "node".to_owned(),
            Some(number) => format!("ENI {number}"),
            None => "pods".to_owned(),
        }
    }
}

impl Matrix {
    pub fn of(check: &Check) -> Self {
        let has_node_columns = (2..=MAX_NODE_COLUMNS).contains(&check.nodes.len());
        let mut rows = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for test in &check.tests {
            let column = match test.kind {
                TestKind::SameNode | TestKind::OtherPod if has_node_columns => {
                    Column(TestKind::OtherPod, check.hosts[test.to].node)
                }
                TestKind::DnsReplica => Column(TestKind::Dns, None),
                kind => Column(kind, None),
            };
            rows.entry(Origin::of(check, test)).or_default().entry(column).or_default().push(test);
        }
        let columns: BTreeSet<_> = rows.values().flat_map(BTreeMap::keys).copied().collect();
        let all = rows.len();
        if all > MAX_ROWS {
            rows.retain(|_, cells| cells.values().flatten().any(|test| test.has_failed()));
        }
        let mut notes = Vec::new();
        notes.extend((rows.len() > MAX_ROWS).then(|| format!("{} more rows have failures.", rows.len() - MAX_ROWS)));
        notes.extend(
            (!rows.is_empty() && rows.len() < all).then(|| format!("{} other rows have none.", all - rows.len())),
        );

        let headings = ["FROM", ""].map(str::to_owned).into_iter().chain(columns.iter().map(|column| column.heading()));
        let mut lines = vec![headings.map(|heading| (Tone::Faint, heading)).collect::<Vec<_>>()];
        for (origin, cells) in rows.iter().take(MAX_ROWS) {
            let name = &check.nodes[origin.node].name;
            let name = if has_node_columns { format!("{} {name}", origin.node + 1) } else { name.clone() };
            let cells = columns.iter().map(|column| cell(cells.get(column).map_or(&[], Vec::as_slice)));
            lines.push([(Tone::Strong, name), (Tone::Plain, origin.place())].into_iter().chain(cells).collect());
        }
        let is_used = |word: &str| lines.iter().flatten().any(|(_, text)| text == word);
        let meanings = [
            ("PART", "some of the tests fail"),
            ("SIZE", "only full-size packets fail"),
            ("LOSS", "it fails at times"),
            ("policy", "a NetworkPolicy denies it"),
        ];
        let key =
            meanings.iter().filter(|(word, _)| is_used(word)).map(|(word, meaning)| format!("{word}: {meaning}."));
        let numbered = columns.iter().any(|column| column.1.is_some()).then(|| ">N: the pods of node N.".to_owned());
        notes.splice(..0, numbered.into_iter().chain(key));
        Self { rows: if lines.len() > 1 { lines } else { Vec::new() }, notes }
    }
}

impl Column {
    fn heading(self) -> String {
        let word = match self {
            Self(_, Some(node)) => return format!(">{}", node + 1),
            Self(TestKind::Gateway, _) => "GATEWAY",
            Self(TestKind::SameNode, _) => "SAME NODE",
            Self(TestKind::OtherPod, _) => "OTHER PODS",
            Self(TestKind::OtherNode, _) => "NODES",
            Self(TestKind::Dns | TestKind::DnsReplica, _) => "DNS",
            Self(TestKind::ApiServer, _) => "API",
            Self(TestKind::Outside, _) => "OUTSIDE",
        };
        word.to_owned()
    }
}

fn cell(tests: &[&Test]) -> (Tone, String) {
    let has_passed = tests.iter().any(|test| test.has_passed());
    let (tone, word) = match tests.iter().filter_map(|test| Symptom::of(test)).min() {
        Some(Symptom::Unreachable) if has_passed => (Tone::Bad, "PART"),
        Some(Symptom::Unreachable) => (Tone::Bad, "FAIL"),
        Some(Symptom::Size) => (Tone::Bad, "SIZE"),
        Some(Symptom::Loss) => (Tone::Doubtful, "LOSS"),
        None if has_passed => (Tone::Good, "ok"),
        None if tests.iter().any(|test| test.is_denied) => (Tone::Faint, "policy"),
        None => (Tone::Faint, "-"),
    };
    (tone, word.to_owned())
}
