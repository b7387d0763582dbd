//! POD: where a connection starts.

use std::{fmt, net::IpAddr, path::PathBuf, str::FromStr};

use super::{NamePattern, SpecError, strip_any_prefix, tidy};
use crate::{InboundClient, ObjectName, Selector};

const FORMS: &str = "give NAMESPACE/NAME, deploy/NAME, an address, node, node/NAME, netns:NAME or pid:N";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PodSpec {
    Name(NamePattern),
    /// The pod or the node that has this address.
    Address(IpAddr),
    /// The node of this name, or the one that podpath runs on.
    Node(Option<String>),
    /// One of a workload's pods. Only the plugin can find it.
    Workload(WorkloadKind, NamePattern),
    /// One of the pods with these labels. It is given with `-l`, and needs the API server.
    Labels {
        namespace: Option<String>,
        selector: Selector,
    },
    /// A client beyond the nodes. Only the plugin can have it dial.
    Inbound(InboundClient),
    /// This form and the next mean something only on a node.
    Netns(PathBuf),
    Pid(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkloadKind {
    Deployment,
    StatefulSet,
    DaemonSet,
}

impl WorkloadKind {
    /// The kind as the Kubernetes API spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Deployment => "Deployment",
            Self::StatefulSet => "StatefulSet",
            Self::DaemonSet => "DaemonSet",
        }
    }

    /// Whether the pod's name is one that the workload's controller would make up.
    pub fn names(self, pod: &ObjectName, workload: &NamePattern) -> bool {
        let rest = pod.name.strip_prefix(workload.name()).and_then(|rest| rest.strip_prefix('-'));
        let Some(rest) = rest.filter(|_| workload.matches(pod)) else { return false };
        // Kubernetes leaves the vowels out of its random text.
        let is_random = |part: &str| !part.contains(['a', 'e', 'i', 'o', 'u']);
        match (self, &rest.split('-').collect::<Vec<_>>()[..]) {
            (Self::Deployment, [hash, suffix]) => is_random(hash) && is_random(suffix) && suffix.len() == 5,
            (Self::DaemonSet, [suffix]) => is_random(suffix) && suffix.len() == 5,
            (Self::StatefulSet, [ordinal]) => ordinal.parse::<u32>().is_ok(),
            _ => false,
        }
    }

    /// Takes the names that kubectl takes.
    fn from_resource(word: &str) -> Option<Self> {
        match word.strip_suffix(".apps").unwrap_or(word) {
            "deploy" | "deployment" | "deployments" => Some(Self::Deployment),
            "sts" | "statefulset" | "statefulsets" => Some(Self::StatefulSet),
            "ds" | "daemonset" | "daemonsets" => Some(Self::DaemonSet),
            _ => None,
        }
    }
}

impl PodSpec {
    /// The namespace that was written, if any.
    pub fn namespace(&self) -> Option<&str> {
        match self {
            Self::Name(name) | Self::Workload(_, name) => name.namespace(),
            Self::Labels { namespace, .. } => namespace.as_deref(),
            _ => None,
        }
    }

    /// Puts a name that has no namespace into this one.
    pub fn within(self, namespace: &str) -> Self {
        match self {
            Self::Name(name) => Self::Name(name.within(namespace)),
            Self::Workload(kind, name) => Self::Workload(kind, name.within(namespace)),
            Self::Labels { namespace: None, selector } => {
                Self::Labels { namespace: Some(namespace.to_owned()), selector }
            }
            _ => self,
        }
    }

    /// Parses the forms that name a Kubernetes object. `text` is in lower case.
    fn parse_object(text: &str) -> Option<Self> {
        let parts: Vec<_> = text.split('/').map(str::trim).collect();
        let name = |parts: &[&str]| parts.join("/").parse().ok();
        // A workload's name becomes part of a URL.
        let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '.' | '/' | ' '));
        let workload = |kind, parts: &[&str]| Some(Self::Workload(kind, name(parts).filter(|_| is_plain)?));
        match parts[..] {
            ["node"] => Some(Self::Node(None)),
            ["node" | "nodes", node] if !node.is_empty() => Some(Self::Node(Some(node.to_owned()))),
            // `kubectl get -o name` prints pod/NAME. The prefix also allows a namespace called `node` or `ds`.
            ["pod" | "pods", _, ..] => name(&parts[1..]).map(Self::Name),
            [word, _, ..] if let Some(kind) = WorkloadKind::from_resource(word) => workload(kind, &parts[1..]),
            [namespace, word, own_name] => workload(WorkloadKind::from_resource(word)?, &[namespace, own_name]),
            _ => name(&parts).map(Self::Name),
        }
    }
}

impl FromStr for PodSpec {
    type Err = SpecError;

    fn from_str(text: &str) -> Result<Self, SpecError> {
        let text = tidy(text)?;
        if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        if let Some(path) = strip_any_prefix(text, &["netns:"]).map(str::trim).filter(|path| !path.is_empty()) {
            return Ok(Self::Netns(path.into()));
        }
        if let Some(client) = strip_any_prefix(text, &["from:"]) {
            return match &*client.trim().to_lowercase() {
                "apiserver" | "api-server" | "kube-apiserver" => Ok(Self::Inbound(InboundClient::ApiServer)),
                "here" => Ok(Self::Inbound(InboundClient::Here)),
                _ => Err(SpecError("give from:apiserver or from:here".to_owned())),
            };
        }
        if let Some(pid) = strip_any_prefix(text, &["pid:"]) {
            let pid = pid.trim().parse();
            return pid.map(Self::Pid).map_err(|_| SpecError("pid: takes a process number, as in pid:4321".to_owned()));
        }
        let object = if text.contains(':') { None } else { Self::parse_object(&text.to_lowercase()) };
        object.ok_or_else(|| SpecError(FORMS.to_owned()))
    }
}

/// Writes the form that parses back to the same value, whatever the namespace is called.
impl fmt::Display for PodSpec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => write!(f, "pod/{name}"),
            Self::Address(address) => address.fmt(f),
            Self::Node(None) => f.write_str("node"),
            Self::Node(Some(name)) => write!(f, "node/{name}"),
            Self::Workload(kind, name) => write!(f, "{}/{name}", kind.name().to_lowercase()),
            Self::Labels { selector, .. } => write!(f, "-l {selector}"),
            Self::Inbound(client) => client.fmt(f),
            Self::Netns(path) => write!(f, "netns:{}", path.display()),
            Self::Pid(pid) => write!(f, "pid:{pid}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::ip;

    #[test]
    fn reads_each_form() {
        let name = |text: &str| PodSpec::Name(text.parse().unwrap());
        let workload = |kind, text: &str| PodSpec::Workload(kind, text.parse().unwrap());
        let cases = [
            ("pod/shop/cart", name("shop/cart")),
            ("pod/cart", name("cart")),
            ("pod/ds/cart", name("ds/cart")),
            ("pod/node", name("node")),
            ("deploy", name("deploy")),
            (" NODE ", PodSpec::Node(None)),
            ("nodes/N1", PodSpec::Node(Some("n1".to_owned()))),
            ("'Deployment.apps/cart',", workload(WorkloadKind::Deployment, "cart")),
            ("sts/shop/db", workload(WorkloadKind::StatefulSet, "shop/db")),
            ("shop/ds/agent", workload(WorkloadKind::DaemonSet, "shop/agent")),
            ("[fd00::5]", PodSpec::Address(ip("fd00::5"))),
            ("::ffff:10.0.0.1", PodSpec::Address(ip("10.0.0.1"))),
            ("netns:/run/netns/Blue", PodSpec::Netns("/run/netns/Blue".into())),
            ("From:APIServer", PodSpec::Inbound(InboundClient::ApiServer)),
            ("PID:42\r", PodSpec::Pid(42)),
        ];
        for (text, expected) in cases {
            assert_eq!(text.parse(), Ok(expected), "{text}");
        }
        for bad in ["", "pid:x", "netns:", "a/b/c", "shop/cart:80", "node/", "deploy/", "deploy/a?watch=1"] {
            assert!(bad.parse::<PodSpec>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded!())]

        #[test]
        fn what_parses_reads_back_the_same(text in "((pod|node|ds|deploy|shop|a-1|10.0.0.1|pid:7|netns:x|)/?){1,4}") {
            if let Ok(spec) = text.parse::<PodSpec>() {
                prop_assert_eq!(spec.to_string().parse(), Ok(spec));
            }
        }

        #[test]
        fn any_text_gives_a_pod_or_says_what_to_give(text in "\\PC{0,30}") {
            if let Err(error) = text.parse::<PodSpec>() {
                prop_assert!(error.to_string().contains("pid:"));
            }
        }
    }
}
