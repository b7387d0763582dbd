//! Tunnels and their outer packets.

use podpath_model::{LinkKind, Tunnel};

use super::traffic;

/// What a firewall has to allow: "UDP port 6081" or "IP protocol 4 (IPIP)".
pub fn outer_traffic(outer: Tunnel) -> String {
    traffic(outer.protocol(), outer.port())
}

/// ", VNI 1", if it has one.
pub fn vni(outer: Tunnel) -> String {
    outer.vni.map(|vni| format!(", VNI {vni}")).unwrap_or_default()
}

/// "port 8472 and VNI 1", for a VXLAN or Geneve device.
pub fn settings(kind: LinkKind) -> Option<String> {
    let (port, vni) = kind.port_and_vni()?;
    Some(format!("port {port} and {}", vni.map_or("any VNI".to_owned(), |vni| format!("VNI {vni}"))))
}

/// The verb for what the tunnel does to a packet that enters it.
pub fn entered(outer: Tunnel) -> &'static str {
    if outer.encapsulation.is_encrypted() { "encrypted" } else { "encapsulated" }
}

/// The verb for what the tunnel does to a packet that leaves it.
pub fn exited(outer: Tunnel) -> &'static str {
    if outer.encapsulation.is_encrypted() { "decrypted" } else { "decapsulated" }
}
