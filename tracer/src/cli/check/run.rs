//! The steps of `check`, in their order.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use podpath_analysis::{
    Finding,
    check::{Check, Example, Presence},
};
use podpath_model::{
    connectivity::{Order, Reply},
    spec::TargetSpec,
};
use podpath_view::{check::pattern, counted};

use super::{Nodes, takes::Takes};
use crate::cli::{answer::Answer, notice, source::Collected};

pub async fn check(
    nodes: &mut dyn Nodes,
    outside: Option<&TargetSpec>,
    namespaces: &[String],
    takes: &mut Takes,
) -> Result<Check> {
    let names = nodes.names();
    let described = nodes.ask(vec![Some(Order::Describe); names.len()]).await.into_iter().flatten().map(|reply| {
        match reply.map_err(|error| format!("{error:#}"))? {
            Reply::Described(inventory) => Ok(inventory),
            _ => Err("podpath there answered another question".to_owned()),
        }
    });
    let asked: Vec<_> = names.into_iter().zip(described).collect();
    if let [(name, Err(error)), ..] = &asked[..]
        && asked.iter().all(|(_, result)| result.is_err())
    {
        bail!("{name}: {error}");
    }
    let before = nodes.api();
    let mut check = Check::new(asked, &before, namespaces);

    let orders = check.listeners().into_iter().map(|addresses| Some(Order::Listen(addresses))).collect();
    let replies = ask(nodes, &mut check, orders).await.into_iter();
    check.set_listening(
        replies.map(|reply| if let Some(Reply::Listening(all)) = reply { all } else { Vec::new() }).collect(),
    );
    check.plan(&before, outside);
    notice(format_args!("making {}", counted(check.tests.len() as u32, "test")));
    let orders = check.dials().into_iter().map(|dials| Some(Order::Dial(dials))).collect();
    let replies = ask(nodes, &mut check, orders).await.into_iter();
    let outcomes = replies.map(|reply| if let Some(Reply::Dialled(all)) = reply { all } else { Vec::new() });
    check.set_outcomes(outcomes.collect(), &before);

    let involved = check.nodes_of_failures();
    let orders = (0..check.nodes.len()).map(|node| involved.contains(&node).then_some(Order::Describe)).collect();
    let current = |(node, reply)| if let Some(Reply::Described(now)) = reply { Some((node, now)) } else { None };
    let current: HashMap<_, _> =
        ask(nodes, &mut check, orders).await.into_iter().enumerate().filter_map(current).collect();
    let api = nodes.api();
    check.excuse_departed(&current, &before, &api);

    let mut traced = Vec::new();
    for (index, example) in check.examples(&api).into_iter().enumerate() {
        let result = if index < Check::MAX_TRACED {
            notice(format_args!("tracing an example: {}", pattern(&check, &example.pattern)));
            trace(nodes, &example, takes).await.map_err(|error| format!("It could not be traced: {error:#}."))
        } else {
            Err("It was not traced. Mend the others, and check again.".to_owned())
        };
        traced.push((example, result));
    }
    let examined = examine(nodes, &check, takes).await?;
    check.conclude(traced, examined, &api);
    Ok(check)
}

/// Gives the orders to the nodes where podpath runs, and notes those that fail.
async fn ask(nodes: &mut dyn Nodes, check: &mut Check, mut orders: Vec<Option<Order>>) -> Vec<Option<Reply>> {
    orders.iter_mut().zip(&check.nodes).for_each(|(order, node)| _ = order.take_if(|_| node.inventory().is_none()));
    let mut replies = nodes.ask(orders).await.into_iter();
    let take = |node: &mut podpath_analysis::check::Node| {
        replies.next()??.map_err(|error| node.presence = Presence::Failed(format!("{error:#}"))).ok()
    };
    check.nodes.iter_mut().map(take).collect()
}

async fn trace(nodes: &dyn Nodes, example: &Example, takes: &mut Takes) -> Result<Finding> {
    let source = takes.keep(nodes.why(&example.request, &example.nodes).await?);
    Answer::collect(source, None, |_| {}).await?.findings.into_iter().next().context("the test ended without a finding")
}

/// A recording also gets the state of other nodes, as far as it has room.
async fn examine(nodes: &dyn Nodes, check: &Check, takes: &mut Takes) -> Result<Vec<Finding>> {
    let ailing = check.nodes_to_examine();
    let others =
        (0..check.nodes.len()).filter(|node| check.nodes[*node].inventory().is_some() && !ailing.contains(node));
    let wanted: Vec<_> = ailing.iter().copied().chain(others.take(takes.room().saturating_sub(ailing.len()))).collect();
    let mut findings = Vec::new();
    // One at a time, since each node's state must speak for itself, as it did in its inventory.
    for read in nodes.examine(&wanted).await.into_iter().flatten() {
        let source = takes.keep(Box::new(Collected::new(vec![read])));
        findings.extend(Answer::collect(source, None, |_| {}).await?.findings);
    }
    Ok(findings)
}
