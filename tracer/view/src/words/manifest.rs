//! A NetworkPolicy as YAML. Every text from outside is quoted, and has nothing left in it that YAML, a shell or a
//! terminal would act on.

use podpath_model::{
    ApiPolicy, ObjectName, PolicyPeer, PolicyPort, PolicyRule, PortNumbers, Protocol, Requirement, Selector,
};

use super::joined;

pub fn network_policy(name: &ObjectName, policy: &ApiPolicy) -> String {
    let rules = policy.rules.clone().unwrap_or_default();
    let types = [("Ingress", policy.limits_ingress), ("Egress", policy.limits_egress)];
    let types = types.into_iter().filter(|(_, is_limited)| *is_limited).map(|(name, _)| name);
    let mut lines = vec![
        "apiVersion: networking.k8s.io/v1".to_owned(),
        "kind: NetworkPolicy".to_owned(),
        format!("metadata: {{name: {}, namespace: {}}}", quoted(&name.name), quoted(&name.namespace)),
        "spec:".to_owned(),
        format!("  podSelector: {}", selector(&policy.pods)),
        format!("  policyTypes: {}", list(types)),
    ];
    for (side, peers_field, rules) in [("ingress", "from", rules.ingress), ("egress", "to", rules.egress)] {
        if !rules.is_empty() {
            lines.push(format!("  {side}:"));
        }
        for PolicyRule { peers, ports } in rules {
            lines.push(format!("    - ports: {}", list(ports.iter().map(port))));
            lines.push(format!("      {peers_field}:"));
            for fields in peers.iter().map(peer) {
                lines.push(format!("        - {}", fields.join("\n          ")));
            }
        }
    }
    lines.join("\n")
}

fn list(items: impl Iterator<Item = impl std::fmt::Display>) -> String {
    format!("[{}]", joined(items, ", "))
}

pub(super) fn protocol(protocol: Option<Protocol>) -> String {
    protocol.map_or("SCTP".to_owned(), |protocol| protocol.to_string())
}

fn port(port: &PolicyPort) -> String {
    let numbers = match &port.numbers {
        PortNumbers::All => String::new(),
        PortNumbers::Range(range) if range.start() == range.end() => format!(", port: {}", range.start()),
        PortNumbers::Range(range) => format!(", port: {}, endPort: {}", range.start(), range.end()),
        PortNumbers::Named(name) => format!(", port: {}", quoted(name)),
    };
    format!("{{protocol: {}{numbers}}}", protocol(port.protocol))
}

/// A line for each field.
fn peer(peer: &PolicyPeer) -> Vec<String> {
    match peer {
        PolicyPeer::IpBlock { cidr, except } if except.is_empty() => vec![format!("ipBlock: {{cidr: \"{cidr}\"}}")],
        PolicyPeer::IpBlock { cidr, except } => {
            let except = list(except.iter().map(|range| format!("\"{range}\"")));
            vec![format!("ipBlock: {{cidr: \"{cidr}\", except: {except}}}")]
        }
        PolicyPeer::Pods { namespaces, pods } => {
            let mut fields = vec![format!("podSelector: {}", selector(pods))];
            fields.extend(namespaces.as_ref().map(|namespaces| format!("namespaceSelector: {}", selector(namespaces))));
            fields
        }
    }
}

fn selector(selector: &Selector) -> String {
    let mut labels = Vec::new();
    let mut expressions = Vec::new();
    for Requirement { key, values, negated } in &selector.0 {
        let is_only_one_on_key = selector.0.iter().filter(|other| other.key == *key).count() == 1;
        let key = quoted(key);
        match values.as_deref() {
            Some([value]) if !negated && is_only_one_on_key => labels.push(format!("{key}: {}", quoted(value))),
            Some(values) => {
                let operator = if *negated { "NotIn" } else { "In" };
                let values = list(values.iter().map(|value| quoted(value)));
                expressions.push(format!("{{key: {key}, operator: {operator}, values: {values}}}"));
            }
            None => {
                let operator = if *negated { "DoesNotExist" } else { "Exists" };
                expressions.push(format!("{{key: {key}, operator: {operator}}}"));
            }
        }
    }
    let mut fields = Vec::new();
    if !labels.is_empty() {
        fields.push(format!("matchLabels: {{{}}}", labels.join(", ")));
    }
    if !expressions.is_empty() {
        fields.push(format!("matchExpressions: {}", list(expressions.iter())));
    }
    format!("{{{}}}", fields.join(", "))
}

/// Without the quotes, YAML would read `no`, `1e3` or `null` as no text. Only a forged recording needs the escapes.
fn quoted(text: &str) -> String {
    let escape = |character: char| {
        if character.is_ascii_alphanumeric() || "-_./".contains(character) {
            character.to_string()
        } else {
            format!("\\U{:08x}", u32::from(character))
        }
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use podpath_model::PolicyRules;
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn any_text_stays_one_string(text in "no|null|1e3|0x1f|~|[a \"'\\\\{}\\[\\],:#&*!$`\\n\\x1b\u{202e}é-]{0,12}") {
            let requirement = |values, negated| Requirement { key: text.clone(), values, negated };
            let one = Selector(vec![requirement(Some(vec![text.clone()]), false)]);
            let two = Selector(vec![requirement(Some(vec![text.clone()]), true), requirement(None, false)]);
            let rule = PolicyRule {
                peers: vec![
                    PolicyPeer::Pods { namespaces: Some(two), pods: one.clone() },
                    PolicyPeer::IpBlock { cidr: "::/0".parse().unwrap(), except: vec!["fd00::/8".parse().unwrap()] },
                ],
                ports: vec![
                    PolicyPort { protocol: Some(Protocol::Udp), numbers: PortNumbers::Named(text.clone()) },
                    PolicyPort { protocol: None, numbers: PortNumbers::Range(1..=2) },
                ],
            };
            let rules = Some(PolicyRules { ingress: Vec::new(), egress: vec![rule] });
            let policy = ApiPolicy { pods: one, limits_ingress: false, limits_egress: true, rules };
            let yaml = network_policy(&ObjectName::new(&*text, &*text), &policy);
            prop_assert!(yaml.is_ascii() && !yaml.contains(['$', '`', '\'', '\x1b']));

            let one = json!({"matchLabels": {&text: text}});
            let two = json!([{"key": text, "operator": "NotIn", "values": [text]}, {"key": text, "operator": "Exists"}]);
            let to = json!([
                {"podSelector": one, "namespaceSelector": {"matchExpressions": two}},
                {"ipBlock": {"cidr": "::/0", "except": ["fd00::/8"]}},
            ]);
            let ports = json!([{"protocol": "UDP", "port": text}, {"protocol": "SCTP", "port": 1, "endPort": 2}]);
            let expected = json!({
                "apiVersion": "networking.k8s.io/v1",
                "kind": "NetworkPolicy",
                "metadata": {"name": text, "namespace": text},
                "spec": {"podSelector": one, "policyTypes": ["Egress"], "egress": [{"to": to, "ports": ports}]},
            });
            prop_assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap(), expected);
        }
    }
}
