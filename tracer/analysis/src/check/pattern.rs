//! Finds what the failed tests have in common, and the tests that passed do not.
//!
//! Each failed test suggests descriptions of itself, from "everything" down to "this pod to that one". The description
//! that fits most failures, and next to no test that passed, is taken. The same is then done with the rest.

use std::{cmp::Reverse, collections::BinaryHeap};

use foldhash::HashMap;
use podpath_model::connectivity::Outcome;
use serde::Serialize;

use super::{Check, Role, Test, TestKind};
use crate::AddressFamily;

/// A pattern may fit one test that passed for this many that failed.
const FAILURES_FOR_A_PASS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Symptom {
    Unreachable,
    /// Small packets get through.
    Size,
    Loss,
}

/// Of places that fit equally well, the first here is taken. It blames least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place {
    Everywhere,
    /// As against the nodes themselves, whose own traffic takes no tunnel.
    Pods(Side),
    SecondaryEnis(Side),
    AcrossZones,
    Node(usize, Side),
    /// The zone of this node.
    Zone(usize, Side),
    Host(usize, Side),
    BetweenNodes(usize, usize),
    BetweenHosts(usize, usize),
}

/// Which end of a test is in a place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Side {
    Either,
    Client,
    Server,
}

#[derive(Clone, Debug)]
pub struct Pattern {
    pub symptom: Symptom,
    pub place: Place,
    pub is_across_nodes: bool,
    pub kind: Option<TestKind>,
    pub family: Option<AddressFamily>,
    /// The failed tests that no larger pattern has taken.
    pub tests: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Description {
    place: Place,
    is_across_nodes: bool,
    kind: Option<TestKind>,
    is_ipv6: Option<bool>,
}

#[derive(Default)]
struct Fit {
    failed: Vec<usize>,
    passed: usize,
}

impl Symptom {
    pub fn of(test: &Test) -> Option<Self> {
        Some(match test.outcome {
            _ if !test.has_failed() => return None,
            Outcome::Lossy => Self::Loss,
            Outcome::LargeRequestLost | Outcome::LargeReplyLost => Self::Size,
            _ => Self::Unreachable,
        })
    }

    fn is_absent_from(self, test: &Test) -> bool {
        match (self, &test.outcome) {
            (Self::Size, &Outcome::Passed { at_full_size }) => at_full_size,
            (Self::Unreachable, Outcome::LargeRequestLost | Outcome::LargeReplyLost) => true,
            _ => test.has_passed(),
        }
    }
}

impl Check {
    /// Those of each symptom, the largest first.
    pub fn patterns(&self) -> Vec<Pattern> {
        let mut first_in_zone = HashMap::default();
        let zone = |(index, node)| {
            let node: &super::Node = node;
            Some(*first_in_zone.entry(node.zone.as_deref()?).or_insert(index))
        };
        let zones: Vec<_> = self.nodes.iter().enumerate().map(zone).collect();
        let of_symptom = |symptom| self.patterns_of(symptom, &zones);
        [Symptom::Unreachable, Symptom::Size, Symptom::Loss].into_iter().flat_map(of_symptom).collect()
    }

    fn patterns_of(&self, symptom: Symptom, zones: &[Option<usize>]) -> Vec<Pattern> {
        let mut fits = HashMap::<Description, Fit>::default();
        for (index, test) in self.tests.iter().enumerate().filter(|(_, test)| Symptom::of(test) == Some(symptom)) {
            self.describe(test, zones, |description| fits.entry(description).or_default().failed.push(index));
        }
        for test in
            self.tests.iter().filter(|test| !fits.is_empty() && symptom.is_absent_from(test)).collect::<Vec<_>>()
        {
            self.describe(test, zones, |description| {
                fits.get_mut(&description).into_iter().for_each(|fit| fit.passed += 1)
            });
        }
        // Loss spares most of the tests that it could hit.
        fits.retain(|_, fit| symptom == Symptom::Loss || fit.passed * FAILURES_FOR_A_PASS <= fit.failed.len());

        let rank = |description: Description, left: usize| {
            let Description { is_across_nodes, kind, is_ipv6, .. } = description;
            let conditions = [is_across_nodes, kind.is_some(), is_ipv6.is_some()].map(u8::from).iter().sum::<u8>();
            (left, Reverse((fits[&description].passed, description.place, conditions, description)))
        };
        let mut queue: BinaryHeap<_> =
            fits.iter().map(|(&description, fit)| rank(description, fit.failed.len())).collect();
        let (mut is_taken, mut patterns) = (vec![false; self.tests.len()], Vec::new());
        while let Some((counted, Reverse((.., description)))) = queue.pop() {
            let tests: Vec<_> = fits[&description].failed.iter().copied().filter(|&test| !is_taken[test]).collect();
            if tests.len() < counted {
                queue.extend((!tests.is_empty()).then(|| rank(description, tests.len())));
                continue;
            }
            tests.iter().for_each(|&test| is_taken[test] = true);
            let Description { place, is_across_nodes, kind, is_ipv6 } = description;
            let family = is_ipv6.map(|is_ipv6| if is_ipv6 { AddressFamily::Ipv6 } else { AddressFamily::Ipv4 });
            patterns.push(Pattern { symptom, place, is_across_nodes, kind, family, tests });
        }
        patterns
    }

    /// Gives each description that fits the test, once. The narrowest fits no other test.
    fn describe(&self, test: &Test, zones: &[Option<usize>], mut take: impl FnMut(Description)) {
        let (from, to) = (&self.hosts[test.from], &self.hosts[test.to]);
        let mut places = vec![Place::Everywhere, Place::BetweenHosts(test.from, test.to)];
        for (index, host, side) in [(test.from, from, Side::Client), (test.to, to, Side::Server)] {
            for side in [Side::Either, side] {
                places.push(Place::Host(index, side));
                places.extend(matches!(host.role, Role::Delegate | Role::Neighbour).then_some(Place::Pods(side)));
                places.extend(host.is_on_secondary_eni().then_some(Place::SecondaryEnis(side)));
                places.extend(host.node.map(|node| Place::Node(node, side)));
                places.extend(host.node.and_then(|node| zones[node]).map(|zone| Place::Zone(zone, side)));
            }
        }
        if let Some((one, other)) = from.node.zip(to.node).filter(|(one, other)| one != other) {
            places.push(Place::BetweenNodes(one.min(other), one.max(other)));
            places.extend(zones[one].zip(zones[other]).filter(|(one, other)| one != other).map(|_| Place::AcrossZones));
        }
        places.sort_unstable();
        places.dedup();
        let crossings: &[bool] = if from.node == to.node { &[false] } else { &[false, true] };
        // Where a Service sends a connection is not known. A failure may be of the way between nodes, and a pass says
        // nothing of it.
        let is_to_service = to.role == Role::Server && to.node.is_none();
        for place in places {
            for &is_across_nodes in crossings {
                for kind in [None, Some(test.kind)] {
                    let names_service = kind.is_some()
                        || matches!(place, Place::Host(host, _) | Place::BetweenHosts(_, host) if host == test.to);
                    if is_across_nodes && is_to_service && (names_service || !test.has_failed()) {
                        continue;
                    }
                    for is_ipv6 in [None, Some(test.source.is_ipv6())] {
                        take(Description { place, is_across_nodes, kind, is_ipv6 });
                    }
                }
            }
        }
    }
}
