//! The readers and the BPF maps, against the running kernel. Each test has network namespaces of its own, so all of
//! them are skipped without root.

mod drops;
mod limits;
mod node;
mod reads;
mod state;

use std::process::ExitCode;

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};

use crate::node::Node;

type Test = fn(Node) -> Result<()>;

const TESTS: [(&str, Test); 17] = [
    ("unused-subsystems-are-empty", reads::unused_subsystems_are_empty),
    ("a-refused-read-fails-alone", reads::a_refused_read_fails_alone),
    ("a-pod-that-cannot-be-entered", reads::a_pod_that_cannot_be_entered),
    ("a-pod-that-is-gone", reads::a_pod_that_is_gone),
    ("rules-that-keep-changing", reads::rules_that_keep_changing),
    ("links-that-keep-coming", reads::links_that_keep_coming),
    ("redirect-in-every-backend", reads::redirect_in_every_backend),
    ("carrier", state::carrier),
    ("vxlan", state::vxlan),
    ("a-broken-pod-stays", state::a_broken_pod_stays),
    ("an-unrecorded-pod-stays", state::an_unrecorded_pod_stays),
    ("snat-in-every-backend", state::snat_in_every_backend),
    ("ipsets", state::ipsets),
    ("spare-copies-are-reported-once", drops::spare_copies_are_reported_once),
    ("too-many-pods", limits::too_many_pods),
    ("too-many-addresses", limits::too_many_addresses),
    ("too-many-flows", limits::too_many_flows),
];

fn main() -> ExitCode {
    let trials = TESTS.map(|(name, test)| {
        Trial::test(name, move || Node::run(test).map_err(|error| format!("{error:?}").into()))
            .with_ignored_flag(!podpath_node::kernel::is_privileged())
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}
