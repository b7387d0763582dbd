//! A stand-in for the API server and the kubelets, on the loopback of one of the lab's namespaces.
//!
//! It lists a fixed set of objects. A pod that is created "runs" at once, and exec runs its command for real, in the
//! lab's node. So the plugin is tested from end to end in seconds, where real kubelets need a VM.

mod exec;
mod http;
pub mod simulated;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    net::{Shutdown, TcpListener, TcpStream},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use serde_json::{Value, json};
use socket2::SockRef;

use self::http::Request;
use crate::{kubernetes::PLAIN_PROXY, namespace::Namespace, settings};

const FOLDER: &str = "/run/mock-api";
pub const KUBECONFIG: &str = "/run/mock-api/config";
pub const PLUGIN: &str = "/run/mock-api/kubectl-podpath";

#[derive(Default)]
pub struct State {
    objects: Vec<Value>,
    /// The node of each pod that has been created and not deleted.
    pub pods: BTreeMap<String, String>,
    /// The pods on these nodes do not start.
    pub stalled_nodes: BTreeSet<String>,
    /// Each pod as it was asked for.
    pub created: Vec<Value>,
    /// What `uname -m` prints on these nodes.
    pub machines: BTreeMap<String, String>,
    /// This many whole lists of pods fail, as when etcd changes its leader.
    pub failing_lists: usize,
    /// How many lists have been asked for.
    pub lists: usize,
    /// The path and query of each request that was passed on to the real API server.
    pub passed_on: Vec<String>,
    /// It only plays the kubelets, and passes what is not about its own pods on to the real API server.
    pub has_real_server: bool,
}

#[derive(Clone)]
struct Shared(Arc<Mutex<State>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no holder panics")
    }
}

pub struct MockApi {
    listener: TcpListener,
    state: Shared,
}

/// The folder that a pod sees as `/tmp`.
pub fn tmp_of(pod: &str) -> PathBuf {
    Path::new(FOLDER).join(pod)
}

/// `kubectl podpath`, with this server's kubeconfig.
pub fn plugin(arguments: &str) -> Command {
    let mut command = Command::new(PLUGIN);
    command.args(arguments.split_whitespace()).env("KUBECONFIG", KUBECONFIG);
    command
}

impl MockApi {
    pub fn start(netns: &str, objects: Vec<Value>) -> Result<Self> {
        let listener = Namespace(netns).enter(|| Ok(TcpListener::bind("127.0.0.1:0")?))?;
        fs::create_dir(FOLDER)?;
        install_plugin()?;
        let kubeconfig = json!({
            "clusters": [{"name": "mock", "cluster": {"server": format!("http://{}", listener.local_addr()?)}}],
            "contexts": [{"name": "mock", "context": {"cluster": "mock"}}],
            "current-context": "mock",
        });
        fs::write(KUBECONFIG, kubeconfig.to_string())?;

        let state = Shared(Arc::new(Mutex::new(State { objects, ..State::default() })));
        let accepting = listener.try_clone()?;
        let shared = state.clone();
        thread::spawn(move || {
            for stream in accepting.incoming().map_while(Result::ok) {
                let shared = shared.clone();
                // A failure closes the connection, and shows in what the client says.
                thread::spawn(move || serve(stream, &shared));
            }
        });
        Ok(Self { listener, state })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

impl Drop for MockApi {
    fn drop(&mut self) {
        // This ends the pods' commands, and the thread that accepts connections.
        self.state().pods.clear();
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

/// The plugin uploads the binary that lies beside it. Here that is a script that runs the binary under test.
fn install_plugin() -> Result<()> {
    let podpath = format!("{FOLDER}/podpath");
    for path in [PLUGIN, &podpath] {
        File::create(path)?;
        mount(Some(&settings().podpath), path, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
    }
    let uploaded = format!("{podpath}-{}", std::env::consts::ARCH);
    fs::write(&uploaded, format!("#!/bin/sh\nexec {podpath} \"$@\"\n"))?;
    Ok(fs::set_permissions(uploaded, fs::Permissions::from_mode(0o755))?)
}

fn serve(stream: TcpStream, shared: &Shared) -> Result<()> {
    let request = Request::read(&stream)?;
    let segments: Vec<_> = request.url.path_segments().context("the URL has no path")?.collect();
    let (namespace, rest) = match &segments[..] {
        ["api", _, "namespaces", namespace, rest @ ..] | ["apis", _, _, "namespaces", namespace, rest @ ..] => {
            (Some(*namespace), rest)
        }
        ["api", _, rest @ ..] | ["apis", _, _, rest @ ..] => (None, rest),
        _ => (None, &[][..]),
    };
    let is_own_pod = matches!(rest, ["pods", name, ..] if name.starts_with("podpath-"));
    if request.method == "GET" && !is_own_pod && shared.lock().has_real_server {
        shared.lock().passed_on.push(request.url[url::Position::BeforePath..].to_owned());
        return http::pass_on(stream, &request, Namespace("n1").enter(|| Ok(TcpStream::connect(PLAIN_PROXY)?))?);
    }
    let found = match (&*request.method, rest) {
        ("GET", ["pods", name, "exec"]) => return exec::serve(stream, &request, name, shared),
        ("GET", [_]) if request.parameter("watch").next().is_some() => return http::hold_open(stream),
        ("GET", ["pods"]) if request.parameter("limit").any(|limit| limit != "1") && shared.lock().fail_a_list() => {
            return http::respond(stream, 500, &json!({"status": "Failure", "message": "leader changed", "code": 500}));
        }
        ("GET", [resource]) => Some(shared.lock().list(resource, namespace, &request)),
        ("GET", ["pods", name]) => shared.lock().pod(name),
        ("GET", [resource, name]) => {
            shared.lock().objects_in(resource, namespace).find(|object| object["metadata"]["name"] == *name).cloned()
        }
        ("POST", ["pods"]) => Some(shared.lock().create_pod(serde_json::from_slice(&request.body)?)?),
        ("DELETE", ["pods", name]) => shared.lock().pods.remove(*name).map(|_| json!({"kind": "Pod", "metadata": {}})),
        _ => None,
    };
    match found {
        Some(body) => http::respond(stream, 200, &body),
        None => {
            let status = json!({"status": "Failure", "reason": "NotFound", "message": "not found", "code": 404});
            http::respond(stream, 404, &status)
        }
    }
}

impl State {
    fn objects_in(&self, resource: &str, namespace: Option<&str>) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(move |object| {
            let plural =
                format!("{}s", object["kind"].as_str().unwrap_or_default().to_lowercase()).replace("ys", "ies");
            plural == resource && namespace.is_none_or(|namespace| object["metadata"]["namespace"] == namespace)
        })
    }

    fn fail_a_list(&mut self) -> bool {
        self.failing_lists.checked_sub(1).map(|left| self.failing_lists = left).is_some()
    }

    fn list(&mut self, resource: &str, namespace: Option<&str>, request: &Request) -> Value {
        self.lists += 1;
        // Nothing is selected: there are no pods of earlier runs, and the plugin finds addresses in whole lists too.
        let has_selector =
            request.parameter("labelSelector").chain(request.parameter("fieldSelector")).next().is_some();
        let number = |name| request.parameter(name).next().and_then(|text| text.parse().ok());
        let (start, limit) = (number("continue").unwrap_or(0), number("limit").unwrap_or(usize::MAX));
        let mut all = self.objects_in(resource, namespace).filter(|_| !has_selector).skip(start);
        let items: Vec<_> = all.by_ref().take(limit).collect();
        let next = all.next().map(|_| (start + limit).to_string());
        json!({"metadata": {"resourceVersion": "1", "continue": next}, "items": items})
    }

    fn create_pod(&mut self, pod: Value) -> Result<Value> {
        let name = pod["metadata"]["name"].as_str().context("the pod has no name")?;
        let node = pod["spec"]["nodeName"].as_str().context("the pod has no node")?;
        fs::create_dir(tmp_of(name))?;
        self.pods.insert(name.to_owned(), node.to_owned());
        self.created.push(pod.clone());
        Ok(pod)
    }

    fn pod(&self, name: &str) -> Option<Value> {
        let is_stalled = self.stalled_nodes.contains(self.pods.get(name)?);
        let containers = if is_stalled { json!([]) } else { json!([{"name": "podpath", "state": {"running": {}}}]) };
        Some(json!({"metadata": {"name": name}, "status": {"containerStatuses": containers}}))
    }
}
