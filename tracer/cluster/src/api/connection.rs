//! The API as the plugin uses it: with the user's own kubeconfig and context.

use std::{net::IpAddr, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow};
use kube::{
    Api, Client, Config,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
    config::{KubeConfigOptions, Kubeconfig},
};
use podpath_model::{ApiChange, Kind, ObjectName, Selector, spec::WorkloadKind};
use tokio::sync::mpsc;

use super::{
    Changes,
    credentials::read_kubeconfig,
    objects,
    watch::{self, WatchScope},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Connection {
    pub(crate) client: Client,
    /// The namespace of names that have none.
    pub namespace: String,
    /// As with `-A`: the name of a pod is looked for everywhere.
    pub searches_all_namespaces: bool,
}

impl Connection {
    /// The arguments are kubectl's `--kubeconfig`, `--context` and `--namespace`.
    pub async fn open(kubeconfig: Option<&Path>, context: Option<&str>, namespace: Option<&str>) -> Result<Self> {
        let file = match kubeconfig {
            Some(path) => read_kubeconfig(path)?,
            None => Kubeconfig::read()
                .map_err(|_| anyhow!("cannot read $KUBECONFIG or ~/.kube/config. Check with `kubectl config view`"))?,
        };
        let options = KubeConfigOptions { context: context.map(str::to_owned), ..KubeConfigOptions::default() };
        let mut config =
            Config::from_custom_kubeconfig(file, &options).await.context("check `kubectl config get-contexts`")?;
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        let namespace = namespace.unwrap_or(&config.default_namespace).to_owned();
        let client =
            super::client(config).await.map_err(|error| anyhow!("cannot use the context's credentials: {error}"))?;
        Ok(Self { client, namespace, searches_all_namespaces: false })
    }

    /// Where to look for a pod whose name has no namespace. `None` for everywhere.
    pub(crate) fn default_namespace(&self) -> Option<&str> {
        (!self.searches_all_namespaces).then_some(&self.namespace)
    }

    /// Watches these namespaces, or all if none is given. If RBAC does not allow all, it watches only its own.
    pub(crate) async fn watch(&self, mut namespaces: Vec<String>) -> Result<Changes> {
        match self.list_one_pod(namespaces.first().map(String::as_str)).await {
            Ok(()) => {}
            Err(kube::Error::Api(status)) if status.is_forbidden() && namespaces.is_empty() => {
                self.list_one_pod(Some(&self.namespace)).await.map_err(explain)?;
                namespaces = vec![self.namespace.clone()];
            }
            Err(error) => return Err(explain(error)),
        }
        let (sender, changes) = mpsc::unbounded_channel();
        let _ = sender.send(ApiChange::Asked);
        let client = self.client.clone();
        tokio::spawn(async move {
            watch::start(&client, WatchScope { namespaces, own_node: None, needs_whole_lists: true }, sender).await
        });
        Ok(changes)
    }

    /// A watch retries in silence, so this request finds out first whether the user gets through.
    async fn list_one_pod(&self, namespace: Option<&str>) -> kube::Result<()> {
        watch::api(&self.client, Kind::Pod, namespace).list(&ListParams::default().limit(1)).await.map(drop)
    }

    /// The namespace of the pod or Service whose first address this is. It spares a large cluster its whole lists.
    pub(crate) async fn namespace_with(&self, address: IpAddr) -> Option<String> {
        let find = async |kind, fields: String| {
            let found = watch::api(&self.client, kind, None).list(&ListParams::default().fields(&fields)).await;
            found.ok()?.into_iter().next()?.metadata.namespace
        };
        // Kubernetes before 1.31 refuses this field.
        if let Some(namespace) = find(Kind::Service, format!("spec.clusterIP={address}")).await {
            return Some(namespace);
        }
        find(Kind::Pod, format!("status.podIP={address},status.phase=Running,spec.hostNetwork=false")).await
    }

    pub(crate) async fn workload_selector(&self, kind: WorkloadKind, name: &ObjectName) -> Result<Selector> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("apps", "v1", kind.name()));
        let workloads = Api::<DynamicObject>::namespaced_with(self.client.clone(), &name.namespace, &resource);
        let workload = workloads.get(&name.name).await.map_err(explain)?;
        objects::workload_selector(workload).with_context(|| format!("the {} {name} has no selector", kind.name()))
    }

    /// The latest warning among the pod's events.
    pub(crate) async fn last_warning(&self, pod: &ObjectName) -> Option<String> {
        super::last_warning(&self.client, pod).await
    }
}

/// Puts the failure of any request into words that say what to do.
pub fn explain(error: kube::Error) -> anyhow::Error {
    match &error {
        kube::Error::Api(status) if status.code == 401 => {
            anyhow!("the API server does not accept these credentials. Log in again, and check with `kubectl get pods`")
        }
        kube::Error::Api(status) if status.is_forbidden() => {
            anyhow!("RBAC refuses: {}. deploy/plugin-rbac.yaml has the roles that the plugin needs", status.message)
        }
        kube::Error::Api(status) => anyhow!("{}", status.message),
        _ => anyhow!(
            "cannot reach the API server ({}). On a node, podpath works without it",
            anyhow::Error::new(error).root_cause()
        ),
    }
}
