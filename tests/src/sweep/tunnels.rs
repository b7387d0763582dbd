//! Changes to what a tunnel is set to: a device's settings, WireGuard's peers, and IPsec's states and policies.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use super::{changes::Changes, piece::Piece};

/// A made-up key that no lab has. It does for a private and for a public one.
const OTHER_WIREGUARD_KEY: &str = "abVCMVFR2E9p4/AaIf0JZ2DxzYkel/0+/DTLH+Qv310=";
const OTHER_ESP_KEY: &str = "0x616e6f746865722d6573702d6b65792d68657265";

#[derive(Deserialize)]
struct Device {
    ifindex: u32,
    ifname: String,
    mtu: u32,
    address: Option<String>,
    #[serde(default)]
    linkinfo: Info,
}

#[derive(Default, Deserialize)]
struct Info {
    info_kind: Option<String>,
    info_data: Option<serde_json::Value>,
}

#[derive(Clone, Deserialize)]
struct Vxlan {
    id: u32,
    port: u16,
    local: IpAddr,
    link: String,
}

pub fn change_each(changes: &mut Changes) -> Result<()> {
    for device in changes.read::<Vec<Device>>("ip -j -details link")? {
        match device.linkinfo.info_kind.as_deref() {
            Some("vxlan") => of_vxlan(changes, &device)?,
            Some("ipip") => of_ipip(changes, &device.ifname)?,
            Some("wireguard") => of_wireguard(changes, &device.ifname)?,
            _ => {}
        }
    }
    of_ipsec_states(changes)?;
    of_ipsec_policies(changes)
}

/// The kernel changes no VNI or port, so the device is made again with all that it had.
fn of_vxlan(changes: &mut Changes, device: &Device) -> Result<()> {
    let Device { ifindex, ifname, mtu, address: Some(mac), linkinfo } = device else { return Ok(()) };
    // A device that a BPF program drives has no settings of its own.
    let Ok(old) = serde_json::from_value::<Vxlan>(linkinfo.info_data.clone().unwrap_or_default()) else {
        return Ok(());
    };
    let save = format!("ip -4 address save dev {ifname} > /run/addresses; ip -4 route save dev {ifname} > /run/routes");
    let mut restore = "ip address restore < /run/addresses; ip route restore < /run/routes".to_owned();
    restore += &changes.restoring_neighbours(ifname)?;
    for entry in changes.namespace.shell(&format!("bridge fdb show dev {ifname}"))?.lines() {
        restore += &format!("; bridge fdb add dev {ifname} {}", entry.trim());
    }
    let other_local = changes.unused_near(old.local);
    let others = [
        Vxlan { id: old.id + 1, ..old.clone() },
        Vxlan { port: old.port + 1, ..old.clone() },
        Vxlan { local: other_local, ..old.clone() },
    ];
    for Vxlan { id, port, local, link } in others {
        let settings = format!("id {id} local {local} dev {link} dstport {port} nolearning");
        let add = format!("ip link add {ifname} index {ifindex} address {mac} mtu {mtu} up type vxlan {settings}");
        let piece = Piece::TunnelChanged { local: (local != old.local).then_some(local) };
        changes.add(piece, format!("{save}; ip link delete {ifname}; {add}; {restore}"));
    }
    Ok(())
}

fn of_ipip(changes: &mut Changes, device: &str) -> Result<()> {
    let routes: serde_json::Value = changes.read("ip -j route show default")?;
    let other = changes.unused_near(routes[0]["gateway"].as_str().context("the node has no gateway")?.parse()?);
    changes.add(Piece::TunnelChanged { local: Some(other) }, format!("ip link set {device} type ipip local {other}"));
    Ok(())
}

fn of_wireguard(changes: &mut Changes, device: &str) -> Result<()> {
    let set = format!("wg set {device}");
    let peer_changed = || Piece::WireguardPeerChanged { device: device.to_owned() };
    changes.add(Piece::KeyChanged, format!("echo {OTHER_WIREGUARD_KEY} > /run/key; {set} private-key /run/key"));
    let port = changes.random.u16(40000..50000);
    changes.add(Piece::TunnelChanged { local: None }, format!("{set} listen-port {port}"));
    changes.add(Piece::TunnelChanged { local: None }, format!("{set} fwmark off"));
    // The first line is the device's own.
    for peer in changes.namespace.shell(&format!("wg show {device} dump"))?.lines().skip(1) {
        let [key, _, endpoint, allowed, ..] = peer.split('\t').collect::<Vec<_>>()[..] else { bail!("a peer: {peer}") };
        let remove = format!("{set} peer {key} remove");
        changes.add(peer_changed(), remove.clone());
        changes.add(peer_changed(), format!("{remove}; {set} peer {key} allowed-ips {allowed}"));
        let (address, port) = endpoint.split_once(':').context("a peer has no endpoint")?;
        let elsewhere = changes.unused_near(address.parse()?);
        changes.add(peer_changed(), format!("{set} peer {key} endpoint {elsewhere}:{port}"));
        for prefix in allowed.split(',') {
            let rest: Vec<_> = allowed.split(',').filter(|other| *other != prefix).collect();
            changes.add(peer_changed(), format!("{set} peer {key} allowed-ips '{}'", rest.join(",")));
        }
        let with_other_key = format!("{set} peer {OTHER_WIREGUARD_KEY} endpoint {endpoint} allowed-ips {allowed}");
        changes.add(Piece::KeyChanged, format!("{remove}; {with_other_key}"));
    }
    Ok(())
}

/// One line of `ip -oneline xfrm`, whose values each follow their name.
struct Entry<'a>(Vec<&'a str>);

impl<'a> Entry<'a> {
    /// The kernel lists the newest first, or by a hash.
    fn all(text: &'a str) -> Vec<Self> {
        let mut lines: Vec<_> = text.lines().collect();
        lines.sort_unstable();
        lines.into_iter().map(|line| Self(line.split([' ', '\t', '\\']).collect())).collect()
    }

    fn get(&self, name: &str) -> Result<&'a str> {
        let pair = self.0.windows(2).find(|pair| pair[0] == name);
        pair.map(|pair| pair[1]).with_context(|| format!("no {name} in {}", self.0.join(" ")))
    }
}

fn of_ipsec_states(changes: &mut Changes) -> Result<()> {
    for state in Entry::all(&changes.namespace.shell("ip -oneline xfrm state || true")?) {
        let (from, to) = (state.get("src")?.parse()?, state.get("dst")?.parse()?);
        let (spi, reqid, cipher) = (state.get("spi")?, state.get("reqid")?, state.get("aead")?);
        let key = state.get(cipher)?;
        let delete = format!("ip xfrm state delete src {from} dst {to} proto esp spi {spi}");
        let replace = |spi: &str, reqid: &str, key: &str| {
            let settings = format!("spi {spi} reqid {reqid} mode tunnel aead '{cipher}' {key} 128");
            format!("{delete}; ip xfrm state add src {from} dst {to} proto esp {settings}")
        };
        changes.add(Piece::IpsecStateDeleted { from, to }, delete.clone());
        changes.add(Piece::IpsecStateChanged { from, to }, replace("0x7777", reqid, key));
        changes.add(Piece::IpsecStateChanged { from, to }, replace(spi, "77", key));
        changes.add(Piece::KeyChanged, replace(spi, reqid, OTHER_ESP_KEY));
    }
    Ok(())
}

fn of_ipsec_policies(changes: &mut Changes) -> Result<()> {
    for policy in Entry::all(&changes.namespace.shell("ip -oneline xfrm policy || true")?) {
        let direction = policy.get("dir")?.to_owned();
        let selector = format!("src {} dst {} dir {direction}", policy.get("src")?, policy.get("dst")?);
        changes.add(Piece::IpsecPolicyDeleted { direction }, format!("ip xfrm policy delete {selector}"));
        changes.add(Piece::IpsecPolicyChanged, format!("ip xfrm policy update {selector} action block"));
        changes.add(Piece::IpsecPolicyChanged, format!("ip xfrm policy update {selector}"));
    }
    Ok(())
}
