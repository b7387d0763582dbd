//! Lists and watches the kinds that findings can use, and tells each change once.

use std::sync::{Arc, mpsc};

use foldhash::{HashMap, HashSet};
use futures::StreamExt;
use k8s_openapi::api::{core::v1 as core, discovery::v1::EndpointSlice, networking::v1::NetworkPolicy};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject},
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use podpath_model::{ApiChange, Kind, Object, ObjectName};

use super::objects;

const KINDS: [Kind; 5] = [Kind::Node, Kind::Pod, Kind::Service, Kind::EndpointSlice, Kind::NetworkPolicy];
/// A page of pods takes far more memory than what is kept of it.
const PAGE: u32 = 200;

#[derive(Clone)]
pub struct Scope {
    /// Empty for all.
    pub namespaces: Vec<String>,
    /// A kubelet may see only its own node and pods.
    pub own_node: Option<String>,
}

pub fn api(client: &Client, kind: Kind, namespace: Option<&str>) -> Api<DynamicObject> {
    let resource = match kind {
        Kind::Node => ApiResource::erase::<core::Node>(&()),
        Kind::Pod => ApiResource::erase::<core::Pod>(&()),
        Kind::Service => ApiResource::erase::<core::Service>(&()),
        Kind::EndpointSlice => ApiResource::erase::<EndpointSlice>(&()),
        Kind::NetworkPolicy => ApiResource::erase::<NetworkPolicy>(&()),
    };
    namespace.map_or_else(
        || Api::all_with(client.clone(), &resource),
        |namespace| Api::namespaced_with(client.clone(), namespace, &resource),
    )
}

/// It goes on in tasks of its own until nobody listens.
pub async fn start(client: Client, scope: Scope, changes: mpsc::Sender<ApiChange>) {
    // Each task drops its sender when it has listed, or has failed to.
    let (unsettled, mut settled) = tokio::sync::mpsc::channel::<()>(1);
    for kind in KINDS {
        let namespaces = scope.namespaces.iter().filter(|_| kind != Kind::Node).cloned().map(Some);
        for namespace in namespaces.chain((scope.namespaces.is_empty() || kind == Kind::Node).then_some(None)) {
            let own = scope.own_node.as_ref().and_then(|node| match kind {
                Kind::Node => Some(format!("metadata.name={node}")),
                Kind::Pod => Some(format!("spec.nodeName={node}")),
                _ => None,
            });
            let api = api(&client, kind, namespace.as_deref());
            let watch = Watch {
                kind,
                namespace,
                changes: changes.clone(),
                unsettled: Some(unsettled.clone()),
                known: HashMap::default(),
            };
            tokio::spawn(watch.run(api, own));
        }
    }
    drop(unsettled);
    settled.recv().await;
    let _ = changes.send(ApiChange::Settled);
}

struct Watch {
    kind: Kind,
    namespace: Option<String>,
    changes: mpsc::Sender<ApiChange>,
    unsettled: Option<tokio::sync::mpsc::Sender<()>>,
    known: HashMap<ObjectName, Arc<Object>>,
}

impl Watch {
    /// `None` once it is refused, or nobody listens.
    async fn run(mut self, api: Api<DynamicObject>, fields: Option<String>) -> Option<()> {
        let config = watcher::Config { field_selector: fields.clone(), ..watcher::Config::default().page_size(PAGE) };
        let (mut events, mut relisted) = (watcher::watcher(api, config).default_backoff().boxed(), HashSet::default());
        loop {
            match events.next().await? {
                Ok(Event::Init) => relisted.clear(),
                Ok(Event::InitApply(object)) => _ = relisted.insert(self.put(object, true)?),
                Ok(Event::Apply(object)) => _ = self.put(object, true)?,
                Ok(Event::Delete(object)) => _ = self.put(object, false)?,
                Ok(Event::InitDone) => {
                    let gone = self
                        .known
                        .extract_if(|name, _| !relisted.contains(name))
                        .map(|(name, _)| ApiChange::Gone(self.kind, name));
                    let listed = fields.is_none().then(|| ApiChange::Listed(self.kind, self.namespace.clone()));
                    gone.chain(listed).try_for_each(|change| self.changes.send(change).ok())?;
                    (self.unsettled, relisted) = (None, HashSet::default());
                }
                Err(error) => {
                    log::debug!("watching {:?}: {error}", self.kind);
                    self.unsettled = None;
                    let (watcher::Error::InitialListFailed(kube::Error::Api(status))
                    | watcher::Error::WatchStartFailed(kube::Error::Api(status))) = error
                    else {
                        continue;
                    };
                    (!status.is_forbidden()).then_some(())?;
                }
            }
        }
    }

    fn put(&mut self, DynamicObject { metadata, data, .. }: DynamicObject, exists: bool) -> Option<ObjectName> {
        let name = ObjectName::new(metadata.namespace.unwrap_or_default(), metadata.name.unwrap_or_default());
        let change = match objects::reduce(self.kind, &name, metadata.labels.unwrap_or_default(), &data)
            .filter(|_| exists)
            .map(Arc::new)
        {
            Some(new) => (self.known.insert(name.clone(), new.clone()).as_ref() != Some(&new))
                .then(|| ApiChange::Put(name.clone(), new)),
            None => self.known.remove(&name).map(|_| ApiChange::Gone(self.kind, name.clone())),
        };
        change.into_iter().try_for_each(|change| self.changes.send(change).ok()).map(|()| name)
    }
}
