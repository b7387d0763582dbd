//! The Kubernetes API. It is often the very thing that cannot be reached, so nothing waits for it for long.

mod connection;
mod credentials;
mod node;
mod objects;
mod old_certificate;
mod policies;
mod watch;

use std::time::Duration;

use k8s_openapi::api::core::v1::Event;
use kube::{Api, Client, Config, api::ListParams};
use podpath_model::{ApiChange, ObjectName};
use tokio::{sync::mpsc, time::timeout};

pub(crate) use self::connection::explain;
pub use self::{connection::Connection, credentials::Credentials, node::NodeApi};

/// The changes to the API's objects, in order. The watches end when this is dropped.
pub type Changes = mpsc::UnboundedReceiver<ApiChange>;

/// For a request that an answer can do without.
const OPTIONAL_REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

async fn client(mut config: Config) -> anyhow::Result<Client> {
    // Without roots of its own, kube insists on the system's, which a busybox image lacks.
    if config.accept_invalid_certs {
        config.root_cert.get_or_insert_default();
    }
    // This runs the kubeconfig's command that fetches a token, which blocks.
    let build = || match Client::try_from(config.clone()) {
        Err(error) if old_certificate::is_why(&error) => old_certificate::client(config),
        built => Ok(built?),
    };
    tokio::task::spawn_blocking(build).await?
}

/// The latest warning among the pod's events.
async fn last_warning(client: &Client, pod: &ObjectName) -> Option<String> {
    let events = Api::<Event>::namespaced(client.clone(), &pod.namespace);
    let fields = format!("involvedObject.kind=Pod,involvedObject.name={},type=Warning", pod.name);
    let events = timeout(OPTIONAL_REQUEST_TIMEOUT, events.list(&ListParams::default().fields(&fields))).await;
    let time = |event: &Event| event.last_timestamp.clone().or(event.metadata.creation_timestamp.clone());
    let latest = events.ok()?.ok()?.into_iter().max_by_key(time)?;
    Some(format!("{}: {}", latest.reason?, latest.message?))
}
