//! This node's part of `check`: for `podpath check` here, and for the plugin over stdin and stdout.

use std::io::{self, Write};

use anyhow::{Context, Result};
use podpath_analysis::check::inventory;
use podpath_model::{
    NodeState,
    connectivity::{Order, Reply},
    spec::WhyRequest,
};
use podpath_node::{live::LocalNode, tester::Tester};

use super::{
    Common, Exit,
    check::{Examination, Nodes, Pending},
    node,
    source::Source,
};

pub struct Agent {
    tester: Tester,
    common: Common,
}

impl Agent {
    pub async fn new(node: LocalNode, common: &Common) -> Self {
        Self { tester: Tester::new(node).await, common: common.clone() }
    }

    fn obey(&mut self, order: Order) -> Result<Reply> {
        Ok(match order {
            Order::Describe => {
                Reply::Described(inventory(&self.tester.examine().context("cannot read the node's network state")?))
            }
            Order::Listen(all) => {
                Reply::Listening(all.into_iter().map(|address| self.tester.listen(address)).collect())
            }
            Order::Dial(dials) => Reply::Dialled(self.tester.dial(&dials)),
        })
    }

    /// A line of JSON for each line of JSON, until the input ends. Empty lines are the pod's heartbeats.
    pub fn serve(mut self) -> Result<Exit> {
        for line in io::stdin().lines().filter(|line| !line.as_ref().is_ok_and(String::is_empty)) {
            let reply = self.obey(serde_json::from_str(&line?).context("that is no order of the plugin's")?)?;
            writeln!(io::stdout(), "{}", serde_json::to_string(&reply)?)?;
        }
        Ok(Exit::Healthy)
    }
}

impl Nodes for Agent {
    fn names(&self) -> Vec<String> {
        vec![self.tester.node().state().name.clone()]
    }

    fn api(&mut self) -> NodeState {
        self.tester.take_in_api_changes();
        self.tester.node().state().clone()
    }

    fn ask(&mut self, orders: Vec<Option<Order>>) -> Pending<'_, Vec<Option<Result<Reply>>>> {
        Box::pin(async { orders.into_iter().map(|order| Some(self.obey(order?))).collect() })
    }

    fn why<'a>(&'a self, request: &'a WhyRequest, _: &'a [usize]) -> Pending<'a, Result<Box<dyn Source>>> {
        let names = self.tester.node().state().api_cache.changes();
        Box::pin(async move { node::why_with_names(request, &names, &self.common).await })
    }

    fn examine<'a>(&'a self, nodes: &'a [usize]) -> Pending<'a, Vec<Examination>> {
        let node = self.tester.node();
        Box::pin(async { nodes.iter().map(|_| Ok((node.header(Default::default()), node.examination()))).collect() })
    }
}
