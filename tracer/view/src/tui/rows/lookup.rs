//! Finds a row by its position in the table, and a position by its group or flow.

use podpath_analysis::FlowRef;

use super::{FlowRows, GroupKey, Labels, Row, Sample, SortedKeys, Summary, member_key};

impl FlowRows {
    pub fn row_count(&self) -> usize {
        self.sorted_groups.len() + self.expanded_groups().iter().map(|group| group.members.len()).sum::<usize>()
    }

    pub fn row_at(&self, position: usize) -> Option<Row> {
        // This becomes the position among the groups alone, as the open groups above the row are taken off.
        let mut rank = position;
        for expanded in self.expanded_groups() {
            let Some(index) = rank.checked_sub(expanded.rank + 1) else { break };
            if index < expanded.members.len() {
                return Some(Row { group: expanded.key, member: Some(expanded.members.get_index(index)?.lead()) });
            }
            rank -= expanded.members.len();
        }
        if rank >= self.sorted_groups.len() {
            return None;
        }
        let lead = self.sorted_groups.get_index(rank)?.lead();
        Some(Row { group: self.flows[&lead].group?, member: None })
    }

    pub fn group_position(&self, group: GroupKey) -> Option<usize> {
        let rank = self.rank(group)?;
        let above = self.expanded_groups().into_iter().filter(|expanded| expanded.rank < rank);
        Some(rank + above.map(|expanded| expanded.members.len()).sum::<usize>())
    }

    /// The position of the flow's own row if its group is open, and otherwise of its group's row.
    pub fn flow_position(&self, id: FlowRef) -> Option<usize> {
        let group = self.flows.get(&id)?.group?;
        let position = self.group_position(group)?;
        match self.open_groups.get(&group) {
            Some(members) if members.len() > 1 => {
                Some(position + 1 + members.rank(&member_key(self.order, id, &self.flows)))
            }
            _ => Some(position),
        }
    }

    pub fn summary(&self, row: Row) -> Option<Summary> {
        match row.member {
            Some(id) => Some(Summary::of_flow(id, self.flows.get(&id)?)),
            None => self.groups.get(&row.group)?.group.summary(&self.flows),
        }
    }

    /// The names of the flow that stands for the row.
    pub fn labels(&self, row: &Summary) -> &Labels {
        &self.flows[&row.lead].labels
    }

    /// How much of the traffic between the row's two workloads fails, in percent. `None` if it has more than two.
    pub fn failing_share(&self, row: &Summary) -> Option<u64> {
        let labels = self.labels(row);
        // Loss is measured over all of a pair's connections, and one of them stands for it.
        let has_share =
            row.state.is_troubled() && labels.cause != Some("packet-loss") && row.distinct.workloads[1] == 1;
        self.histories.failing_share(labels.pair, row.first_seen).filter(|_| has_share)
    }

    /// The last two-second slots of the traffic between the row's two workloads, oldest first.
    pub fn history(&self, row: &Summary, slots: usize) -> Vec<Sample> {
        self.histories.recent(self.labels(row).pair, self.now, slots)
    }

    /// The group's position among the groups alone.
    fn rank(&self, group: GroupKey) -> Option<usize> {
        Some(self.sorted_groups.rank(self.groups.get(&group)?.sort_key.as_ref()?))
    }

    /// The open groups that list their flows, from the top down. A group of one flow is that flow's row already.
    fn expanded_groups(&self) -> Vec<ExpandedGroup<'_>> {
        let with_rows = self.open_groups.iter().filter(|(_, members)| members.len() > 1);
        let mut expanded: Vec<_> = with_rows
            .filter_map(|(&key, members)| Some(ExpandedGroup { key, rank: self.rank(key)?, members }))
            .collect();
        expanded.sort_unstable_by_key(|group| group.rank);
        expanded
    }
}

struct ExpandedGroup<'a> {
    key: GroupKey,
    rank: usize,
    members: &'a SortedKeys,
}
