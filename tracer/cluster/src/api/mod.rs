//! The Kubernetes API. It is often the very thing that cannot be reached, so nothing waits for it for long.

mod credentials;
mod objects;
mod watch;

use std::{
    ffi::{c_char, c_int},
    net::IpAddr,
    sync::{Arc, LazyLock, OnceLock, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::{authentication::v1::SelfSubjectReview, core::v1::Event};
use kube::{
    Api, Client, Config,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, PostParams},
};
use podpath_model::{ApiChange, Kind, ObjectName, Record, Selector};
use tokio::{runtime::Runtime, time::timeout};

pub use self::{credentials::Credentials, watch::Scope};

/// For one question that an answer can do without.
const BRIEF: Duration = Duration::from_secs(3);

/// Made at the first use, on a thread in the node's namespace.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
    }
    // A static binary would otherwise load the name service modules of another glibc, and can crash in them.
    // SAFETY: both strings end in NUL, and no thread looks a name up before this runtime exists.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("a thread can be started")
});

pub struct ApiFeed {
    client: Arc<OnceLock<Client>>,
    changes: mpsc::Receiver<ApiChange>,
    is_settled: bool,
}

impl ApiFeed {
    fn spawn(connection: impl Future<Output = Option<(Client, Scope)>> + Send + 'static) -> Self {
        let ((sender, changes), client) = (mpsc::channel(), Arc::new(OnceLock::new()));
        let _ = sender.send(ApiChange::Asked);
        let known = client.clone();
        RUNTIME.spawn(async move {
            match connection.await {
                Some((client, scope)) => watch::start(known.get_or_init(|| client).clone(), scope, sender).await,
                None => _ = sender.send(ApiChange::Settled),
            }
        });
        Self { client, changes, is_settled: false }
    }

    pub fn with_client(client: Client, namespaces: Vec<String>) -> Self {
        Self::spawn(async { Some((client, Scope { namespaces, own_node: None })) })
    }

    /// With the first of the node's credentials that works. `None` if it has none.
    pub fn on_node(candidates: Vec<Credentials>, addresses: Vec<IpAddr>) -> Option<Self> {
        (!candidates.is_empty()).then(|| {
            Self::spawn(async move {
                for candidate in candidates {
                    match timeout(BRIEF * 2, try_out(candidate, &addresses)).await.context("no answer").flatten() {
                        Ok(found) => return Some(found),
                        Err(error) => log::debug!("passing credentials over: {error:#}"),
                    }
                }
                None
            })
        })
    }

    /// What has come since the last call, after waiting up to `patience` for the first lists.
    pub fn take(&mut self, patience: Duration) -> Option<Record> {
        let deadline = Instant::now() + patience;
        let next = || {
            let wait =
                if self.is_settled { Duration::ZERO } else { deadline.saturating_duration_since(Instant::now()) };
            self.changes.recv_timeout(wait).ok().inspect(|change| self.is_settled |= *change == ApiChange::Settled)
        };
        let changes: Vec<_> = std::iter::from_fn(next).collect();
        (!changes.is_empty()).then(|| Record::Api(changes.into()))
    }

    /// The latest among the pod's events.
    pub fn last_warning(&self, pod: &ObjectName) -> Option<String> {
        let events = Api::<Event>::namespaced(self.client.get()?.clone(), &pod.namespace);
        let filter = ListParams::default()
            .fields(&format!("involvedObject.kind=Pod,involvedObject.name={},type=Warning", pod.name));
        let events = RUNTIME.block_on(async { timeout(BRIEF, events.list(&filter)).await }).ok()?.ok()?;
        let time = |event: &Event| event.last_timestamp.clone().or(event.metadata.creation_timestamp.clone());
        let latest = events.into_iter().max_by_key(time)?;
        Some(format!("{}: {}", latest.reason?, latest.message?))
    }
}

/// They must be allowed something, and be for the cluster that this node is in.
async fn try_out(credentials: Credentials, addresses: &[IpAddr]) -> Result<(Client, Scope)> {
    let config = credentials.config().await?;
    // A command that fetches a token blocks.
    let client = tokio::task::spawn_blocking(|| client(config)).await??;
    let review = Api::<SelfSubjectReview>::all(client.clone())
        .create(&PostParams::default(), &SelfSubjectReview::default())
        .await;
    let user = review.ok().and_then(|review| review.status?.user_info?.username).unwrap_or_default();
    let own_node = user.strip_prefix("system:node:").map(str::to_owned);
    let list = |kind, limit| {
        let api = watch::api(&client, kind, None);
        async move { api.list(&ListParams::default().limit(limit)).await }
    };
    let (services, nodes) = tokio::join!(list(Kind::Service, 1), list(Kind::Node, 200));
    services?;
    if let Some(nodes) = nodes
        .ok()
        .filter(|nodes| !nodes.items.is_empty() && nodes.metadata.continue_.as_deref().is_none_or(str::is_empty))
    {
        let mut entries = nodes.iter().flat_map(|node| node.data["status"]["addresses"].as_array()).flatten();
        ensure!(
            entries.any(|entry| addresses.iter().any(|own| entry["address"] == own.to_string())),
            "its cluster does not have this node"
        );
    }
    Ok((client, Scope { namespaces: Vec::new(), own_node }))
}

/// That of a Deployment, StatefulSet or DaemonSet.
pub fn workload_selector(client: &Client, kind: &str, name: &ObjectName) -> kube::Result<Selector> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("apps", "v1", kind));
    let workload = RUNTIME
        .block_on(Api::<DynamicObject>::namespaced_with(client.clone(), &name.namespace, &resource).get(&name.name))?;
    Ok(objects::selector(&workload.data["spec"]["selector"]))
}

/// To learn whether that is possible.
pub fn list_a_pod(client: &Client, namespace: Option<&str>) -> kube::Result<()> {
    RUNTIME.block_on(watch::api(client, Kind::Pod, namespace).list(&ListParams::default().limit(1))).map(drop)
}

pub fn client(mut config: Config) -> kube::Result<Client> {
    // Without roots of its own it insists on the system's, which a busybox image lacks.
    if config.accept_invalid_certs {
        config.root_cert.get_or_insert_default();
    }
    Client::try_from(config)
}
