//! The API as podpath uses it on a node: for names only, with the first credentials that work.

use std::{
    net::IpAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::{
    Api, Client,
    api::{ListParams, PostParams},
};
use podpath_model::{ApiChange, Kind, Object, ObjectName};
use tokio::{sync::mpsc, time::timeout};

use super::{
    Changes, Credentials, objects,
    watch::{self, WatchScope},
};

const CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(6);
/// A cluster with more nodes than this is taken to be the right one without a check.
const MAX_NODES_CHECKED: u32 = 200;

pub struct NodeApi {
    client: Arc<OnceLock<Client>>,
}

impl NodeApi {
    /// Returns at once, and connects in the background. `addresses` are the node's own.
    pub fn connect(candidates: Vec<Credentials>, addresses: Vec<IpAddr>) -> (Self, Changes) {
        let (sender, changes) = mpsc::unbounded_channel();
        let api = Self { client: Arc::default() };
        if candidates.is_empty() {
            return (api, changes);
        }
        let _ = sender.send(ApiChange::Asked);
        let chosen = api.client.clone();
        tokio::spawn(async move {
            for candidate in candidates {
                match check_in_time(candidate, &addresses).await {
                    Ok((client, scope)) => return watch::start(chosen.get_or_init(|| client), scope, sender).await,
                    Err(error) => log::debug!("skipping a set of credentials: {error:#}"),
                }
            }
            let _ = sender.send(ApiChange::Settled);
        });
        (api, changes)
    }

    /// For credentials that the user has named. It waits until they have worked, and says why they do not.
    pub async fn connect_with(credentials: Credentials, addresses: Vec<IpAddr>) -> Result<(Self, Changes)> {
        let (client, scope) = check_in_time(credentials, &addresses).await?;
        let (sender, changes) = mpsc::unbounded_channel();
        let _ = sender.send(ApiChange::Asked);
        let api = Self { client: Arc::new(client.clone().into()) };
        tokio::spawn(async move { watch::start(&client, scope, sender).await });
        Ok((api, changes))
    }

    /// The latest warning among the pod's events.
    pub async fn last_warning(&self, pod: &ObjectName) -> Option<String> {
        super::last_warning(self.client.get()?, pod).await
    }
}

async fn check_in_time(credentials: Credentials, addresses: &[IpAddr]) -> Result<(Client, WatchScope)> {
    timeout(CREDENTIALS_TIMEOUT, check(credentials, addresses)).await.context("the API server does not answer")?
}

/// The credentials must be allowed to list Services, and be for the cluster that this node is in.
async fn check(credentials: Credentials, addresses: &[IpAddr]) -> Result<(Client, WatchScope)> {
    let client = super::client(credentials.config().await?).await?;
    let reviews = Api::<SelfSubjectReview>::all(client.clone());
    let review = reviews.create(&PostParams::default(), &SelfSubjectReview::default()).await;
    let user = review.ok().and_then(|review| review.status?.user_info?.username).unwrap_or_default();
    let own_node = user.strip_prefix("system:node:").map(str::to_owned);

    let list = |kind, limit| {
        let api = watch::api(&client, kind, None);
        async move { api.list(&ListParams::default().limit(limit)).await }
    };
    let (services, nodes) = tokio::join!(list(Kind::Service, 1), list(Kind::Node, MAX_NODES_CHECKED));
    services.map_err(super::explain)?;
    if let Ok(nodes) = nodes
        && !nodes.items.is_empty()
        && nodes.metadata.continue_.as_deref().is_none_or(str::is_empty)
    {
        let is_this_node = |node| match objects::reduce(Kind::Node, node) {
            Some(Object::Node(node)) => node.addresses.iter().any(|address| addresses.contains(address)),
            _ => false,
        };
        ensure!(nodes.into_iter().any(is_this_node), "the credentials are for a cluster that does not have this node");
    }
    Ok((client, WatchScope { namespaces: Vec::new(), own_node, needs_whole_lists: false }))
}
