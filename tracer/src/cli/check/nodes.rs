//! What `check` needs of the nodes, whether they are the plugin's or this one alone.

use std::pin::Pin;

use anyhow::Result;
use podpath_cluster::plugin::check::Agents;
use podpath_model::{
    Header, NodeState, Record,
    connectivity::{Order, Reply},
    spec::WhyRequest,
};

use crate::cli::source::Source;

pub type Pending<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

pub type Examination = Result<(Header, Vec<Record>)>;

/// A node is known by its place among the names.
pub trait Nodes {
    fn names(&self) -> Vec<String>;

    /// A state with the API's objects, as current as they can be had.
    fn api(&mut self) -> NodeState;

    /// There is a reply for each order.
    fn ask(&mut self, orders: Vec<Option<Order>>) -> Pending<'_, Vec<Option<Result<Reply>>>>;

    /// The first of the nodes has the request's pod, and the others record.
    fn why<'a>(&'a self, request: &'a WhyRequest, nodes: &'a [usize]) -> Pending<'a, Result<Box<dyn Source>>>;

    /// What `doctor` reads on each.
    fn examine<'a>(&'a self, nodes: &'a [usize]) -> Pending<'a, Vec<Examination>>;
}

impl Nodes for (Vec<String>, Agents) {
    fn names(&self) -> Vec<String> {
        self.0.clone()
    }

    fn api(&mut self) -> NodeState {
        self.1.refresh();
        self.1.api().clone()
    }

    fn ask(&mut self, orders: Vec<Option<Order>>) -> Pending<'_, Vec<Option<Result<Reply>>>> {
        Box::pin(self.1.ask(orders))
    }

    fn why<'a>(&'a self, request: &'a WhyRequest, nodes: &'a [usize]) -> Pending<'a, Result<Box<dyn Source>>> {
        Box::pin(async move { Ok(Box::new(self.1.why(request, nodes).await?) as _) })
    }

    fn examine<'a>(&'a self, nodes: &'a [usize]) -> Pending<'a, Vec<Examination>> {
        Box::pin(self.1.examine(nodes))
    }
}
