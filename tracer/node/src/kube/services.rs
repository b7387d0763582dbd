//! The Services that kube-proxy's rules name.

use std::io;

use podpath_model::{FirewallTable, SERVICE_CHAINS, SERVICE_MAPS, Service};

use crate::kernel::{Excerpt, Firewall};

pub fn services(firewall: Firewall) -> io::Result<Vec<Service>> {
    let excerpt = firewall.read(Some(Excerpt { chains: &SERVICE_CHAINS, sets: &SERVICE_MAPS }))?;
    let entries = excerpt.tables.iter().flat_map(FirewallTable::service_entries);
    let mut services: Vec<_> = entries.map(|(service, _)| service).collect();
    services.sort();
    services.dedup();
    Ok(services)
}
