//! Lists and watches the kinds that findings can use, and reports each change once.

use std::sync::Arc;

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
use tokio::sync::mpsc;

use super::objects;

const KINDS: [Kind; 6] =
    [Kind::Node, Kind::Namespace, Kind::Pod, Kind::Service, Kind::EndpointSlice, Kind::NetworkPolicy];
/// A page of pods takes far more memory than what is kept of it.
const PAGE_SIZE: u32 = 200;

pub struct WatchScope {
    /// Empty for all.
    pub namespaces: Vec<String>,
    /// A kubelet may see only its own node and pods.
    pub own_node: Option<String>,
    /// A list that fails is tried again before anybody goes on, since the answer rests on it.
    pub needs_whole_lists: bool,
}

pub fn api(client: &Client, kind: Kind, namespace: Option<&str>) -> Api<DynamicObject> {
    let resource = match kind {
        Kind::Node => ApiResource::erase::<core::Node>(&()),
        Kind::Namespace => ApiResource::erase::<core::Namespace>(&()),
        Kind::Pod => ApiResource::erase::<core::Pod>(&()),
        Kind::Service => ApiResource::erase::<core::Service>(&()),
        Kind::EndpointSlice => ApiResource::erase::<EndpointSlice>(&()),
        Kind::NetworkPolicy => ApiResource::erase::<NetworkPolicy>(&()),
    };
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    }
}

/// Returns once every kind has been listed, or cannot be. The watches go on in tasks until `changes` is closed.
pub async fn start(client: &Client, scope: WatchScope, changes: mpsc::UnboundedSender<ApiChange>) {
    // Nothing is sent on this channel. It closes when every watch has dropped its sender.
    let (listing, mut all_listed) = mpsc::channel::<()>(1);
    for kind in KINDS {
        let namespaces = if matches!(kind, Kind::Node | Kind::Namespace) || scope.namespaces.is_empty() {
            vec![None]
        } else {
            scope.namespaces.iter().cloned().map(Some).collect()
        };
        let field_selector = match (kind, &scope.own_node) {
            (Kind::Node, Some(node)) => Some(format!("metadata.name={node}")),
            (Kind::Pod, Some(node)) => Some(format!("spec.nodeName={node}")),
            _ => None,
        };
        for namespace in namespaces {
            let api = api(client, kind, namespace.as_deref());
            let watch = Watch {
                kind,
                namespace,
                field_selector: field_selector.clone(),
                changes: changes.clone(),
                listing: Some(listing.clone()),
                needs_whole_list: scope.needs_whole_lists,
                known: HashMap::default(),
            };
            tokio::spawn(watch.run(api));
        }
    }
    drop(listing);
    all_listed.recv().await;
    let _ = changes.send(ApiChange::Settled);
}

struct Watch {
    kind: Kind,
    namespace: Option<String>,
    field_selector: Option<String>,
    changes: mpsc::UnboundedSender<ApiChange>,
    /// Held until the first list has come or failed.
    listing: Option<mpsc::Sender<()>>,
    needs_whole_list: bool,
    known: HashMap<ObjectName, Arc<Object>>,
}

impl Watch {
    /// Ends when RBAC refuses the watch, or when nobody reads the changes any more.
    async fn run(mut self, api: Api<DynamicObject>) {
        let mut config = watcher::Config::default().page_size(PAGE_SIZE);
        config.field_selector.clone_from(&self.field_selector);
        let mut events = watcher::watcher(api, config).default_backoff().boxed();
        let mut listed = HashSet::default();
        loop {
            let event = tokio::select! {
                Some(event) = events.next() => event,
                () = self.changes.closed() => return,
            };
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => _ = listed.insert(self.put(object)),
                Ok(Event::InitDone) => self.finish_list(&std::mem::take(&mut listed)),
                Ok(Event::Apply(object)) => _ = self.put(object),
                Ok(Event::Delete(object)) => self.remove(objects::name_of(&object)),
                Err(error) => {
                    log::debug!("watching {:?}: {error}", self.kind);
                    self.listing.take_if(|_| !self.needs_whole_list);
                    if is_final(&error) {
                        return;
                    }
                }
            }
        }
    }

    /// Removes the objects that went away while the watch was broken.
    fn finish_list(&mut self, listed: &HashSet<ObjectName>) {
        let gone: Vec<_> = self.known.keys().filter(|name| !listed.contains(*name)).cloned().collect();
        gone.into_iter().for_each(|name| self.remove(name));
        // A list of one node's pods does not show that another pod does not exist.
        if self.field_selector.is_none() {
            self.send(ApiChange::Listed(self.kind, self.namespace.clone()));
        }
        self.listing = None;
    }

    fn put(&mut self, object: DynamicObject) -> ObjectName {
        let name = objects::name_of(&object);
        match objects::reduce(self.kind, object) {
            Some(new) if self.known.get(&name).is_some_and(|old| **old == new) => {}
            Some(new) => {
                let new = Arc::new(new);
                self.known.insert(name.clone(), new.clone());
                self.send(ApiChange::Put(name.clone(), new));
            }
            None => self.remove(name.clone()),
        }
        name
    }

    fn remove(&mut self, name: ObjectName) {
        if self.known.remove(&name).is_some() {
            self.send(ApiChange::Gone(self.kind, name));
        }
    }

    /// A closed channel ends [`Self::run`] at its next turn.
    fn send(&self, change: ApiChange) {
        let _ = self.changes.send(change);
    }
}

/// RBAC refuses the kind, or this API server does not have it.
fn is_final(error: &watcher::Error) -> bool {
    match error {
        watcher::Error::InitialListFailed(kube::Error::Api(status))
        | watcher::Error::WatchStartFailed(kube::Error::Api(status)) => status.is_forbidden() || status.is_not_found(),
        _ => false,
    }
}
