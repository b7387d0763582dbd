//! Takes the place of `node` on systems that cannot be a node.

use anyhow::{Result, bail};
use podpath_model::{
    ApiChange, Feature,
    spec::{FilterSpec, TraceOptions, WhyRequest},
};

use super::{
    Common, Exit,
    check::Nodes,
    source::{Collected, Source},
};

fn unsupported<T>() -> Result<T> {
    bail!(
        "podpath traces only on Linux, and this is {}. Run it as `kubectl podpath`, which traces on the cluster's nodes",
        std::env::consts::OS
    )
}

pub async fn trace(_: &FilterSpec, _: TraceOptions, _: &Common) -> Result<Box<dyn Source>> {
    unsupported()
}

pub async fn why(_: &WhyRequest, _: &Common) -> Result<Box<dyn Source>> {
    unsupported()
}

pub async fn why_with_names(_: &WhyRequest, _: &[ApiChange], _: &Common) -> Result<Box<dyn Source>> {
    unsupported()
}

pub fn doctor(_: &Common) -> Result<(Collected, Vec<Feature>)> {
    unsupported()
}

pub async fn check(_: &Common) -> Result<Box<dyn Nodes>> {
    unsupported()
}

pub async fn serve_plugin(_: &Common) -> Result<Exit> {
    unsupported()
}
