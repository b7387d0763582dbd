//! Services, as kube-proxy's rules name them: in comments in iptables mode, and in chain names in nftables mode.

use crate::{
    Action, Chain, Field, FirewallRule, FirewallTable, ObjectName, Protocol, Service, ServiceEntry, SetElement,
    address_from,
};

const NODE_PORT_CHAIN: &str = "KUBE-NODEPORTS";
const EXTERNAL_CHAIN: &str = "KUBE-EXTERNAL-SERVICES";
/// The chains and maps that have an entry for each address and port of a Service.
pub const SERVICE_CHAINS: [&str; 3] = ["KUBE-SERVICES", EXTERNAL_CHAIN, NODE_PORT_CHAIN];
pub const SERVICE_MAPS: [&str; 4] =
    ["service-ips", "service-nodeports", "no-endpoint-services", "no-endpoint-nodeports"];

impl FirewallTable {
    /// Each address and port that a rule or map element is for, with what it does to the packet.
    pub fn service_entries(&self) -> impl Iterator<Item = (Service, Option<&Action>)> {
        let chains = SERVICE_CHAINS.into_iter().filter_map(|name| self.chain(name));
        let in_rules = chains.flat_map(|chain| {
            chain.rules.iter().filter_map(|rule| Some((from_rule(&chain.name, rule)?, rule.actions.last())))
        });
        let elements = self.sets.iter().filter(|set| SERVICE_MAPS.contains(&&*set.name)).flat_map(|set| &set.elements);
        in_rules.chain(elements.filter_map(|element| Some((from_element(element)?, element.verdict.as_ref()))))
    }
}

impl Chain {
    /// The Service and the name of the port that one of kube-proxy's chains is for.
    pub fn service_port(&self) -> Option<(ObjectName, Option<String>)> {
        let mut words = self.rules.iter().filter_map(|rule| rule.comment.as_deref()).flat_map(str::split_whitespace);
        from_chain_name(&self.name).or_else(|| words.find_map(service_port))
    }
}

/// `NAMESPACE/NAME` or `NAMESPACE/NAME:PORT_NAME`.
fn service_port(text: &str) -> Option<(ObjectName, Option<String>)> {
    let (name, port_name) = text.split_once(':').unwrap_or((text, ""));
    let (namespace, name) = name.split_once('/')?;
    Some((ObjectName::new(namespace, name), (!port_name.is_empty()).then(|| port_name.to_owned())))
}

fn from_rule(chain: &str, rule: &FirewallRule) -> Option<Service> {
    let comment = rule.comment.as_deref()?;
    let (first_word, rest) = comment.split_once(' ').unwrap_or((comment, ""));
    let (name, port_name) = service_port(first_word)?;
    let dst = [false, true].into_iter().find_map(|is_ipv6| address_from(rule.exact(&Field::dst(is_ipv6))?));
    let entry = match (dst, rest) {
        // The port of a load balancer's health checks is only opened.
        _ if rule.actions.contains(&Action::Accept) => return None,
        (None, _) if chain == NODE_PORT_CHAIN || chain == EXTERNAL_CHAIN => ServiceEntry::NodePort,
        (dst, "external IP" | "loadbalancer IP") => ServiceEntry::External(dst?),
        (dst, _) if chain == EXTERNAL_CHAIN => ServiceEntry::External(dst?),
        (dst, _) => ServiceEntry::ClusterIp(dst?),
    };
    let protocol_fields =
        [Field::Protocol, Field::Network { offset: 9, length: 1 }, Field::Network { offset: 6, length: 1 }];
    let protocol =
        Protocol::from_number((*protocol_fields.iter().find_map(|field| rule.exact(field))?.first()?).into())?;
    Some(Service {
        name,
        port_name,
        entry,
        protocol,
        port: u16::from_be_bytes(*rule.exact(&Field::DST_PORT)?.first_chunk()?),
    })
}

/// A key has the address, unless it is a node port, and then the protocol and the port, each padded to four bytes.
fn from_element(element: &SetElement) -> Option<Service> {
    let (address, &[protocol, _, _, _, high, low, _, _]) = element.key.split_last_chunk()?;
    let chain = if let Some(Action::Goto(chain) | Action::Jump(chain)) = &element.verdict { chain } else { "" };
    let (name, port_name) = from_chain_name(chain).or_else(|| service_port(element.comment.as_deref()?))?;
    let entry = match address_from(address) {
        None => ServiceEntry::NodePort,
        Some(address) if chain.starts_with("external-") => ServiceEntry::External(address),
        Some(address) => ServiceEntry::ClusterIp(address),
    };
    Some(Service {
        name,
        port_name,
        entry,
        protocol: Protocol::from_number(protocol.into())?,
        port: u16::from_be_bytes([high, low]),
    })
}

/// `KIND-HASH-NAMESPACE/NAME/PROTOCOL/PORT_NAME`.
fn from_chain_name(chain: &str) -> Option<(ObjectName, Option<String>)> {
    let mut parts = chain.splitn(3, '-').nth(2)?.split('/');
    let name = ObjectName::new(parts.next()?, parts.next()?);
    Some((name, parts.nth(1).filter(|port_name| !port_name.is_empty()).map(str::to_owned)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{Condition, testing::ip};

    const LABEL: &str = "[a-z]([a-z0-9-]{0,20}[a-z0-9])?";

    proptest! {
        #![proptest_config(crate::seeded!())]

        #[test]
        fn both_modes_give_the_same_service(
            namespace in LABEL, name in LABEL, port_name in proptest::option::of(LABEL), port: u16,
        ) {
            let suffix = port_name.as_ref().map(|port_name| format!(":{port_name}")).unwrap_or_default();
            let selectors = [(Field::dst(false), &[10, 96, 0, 7][..]), (Field::Protocol, &[17]), (Field::DST_PORT, &port.to_be_bytes())];
            let rule = FirewallRule {
                comment: Some(format!("{namespace}/{name}{suffix} cluster IP")),
                conditions: selectors.map(|(field, value)| Condition::equals(field, value, None, false)).into(),
                ..FirewallRule::default()
            };
            let element = SetElement {
                key: [&[10, 96, 0, 7, 17, 0, 0, 0][..], &port.to_be_bytes(), &[0, 0]].concat(),
                verdict: Some(Action::Goto(format!("service-AB12CD34-{namespace}/{name}/udp/{}", port_name.clone().unwrap_or_default()))),
                ..SetElement::default()
            };
            let entry = ServiceEntry::ClusterIp(ip("10.96.0.7"));
            let expected = Service { name: ObjectName::new(namespace, name), port_name, entry, protocol: Protocol::Udp, port };
            prop_assert_eq!(from_rule("KUBE-SERVICES", &rule), Some(expected.clone()));
            prop_assert_eq!(from_element(&element), Some(expected));
        }
    }

    #[test]
    fn the_jump_to_node_ports_is_no_service() {
        let comment = Some("kubernetes service nodeports; NOTE: this must be the last rule in this chain".to_owned());
        assert_eq!(from_rule("KUBE-SERVICES", &FirewallRule { comment, ..FirewallRule::default() }), None);
    }
}
