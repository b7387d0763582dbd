//! Lists a lab's state, and makes a change of each piece in it.

use std::{fs, net::IpAddr};

use anyhow::{Context, Result};
use fastrand::Rng;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    firewall, insertions,
    piece::{Piece, parse_prefix},
    plan::{CHANGED_PODS, NODES, Plan},
    tunnels,
};
use crate::namespace::Namespace;

/// The settings that decide whether a packet is forwarded, accepted or resolved. Each belongs to one namespace.
const SYSCTLS: [&str; 8] = [
    "ip_forward",
    "forwarding",
    "rp_filter",
    "src_valid_mark",
    "arp_filter",
    "arp_ignore",
    "proxy_arp",
    "bridge-nf-call-iptables",
];

#[derive(Clone, Deserialize, Serialize)]
pub struct Change {
    pub namespace: String,
    pub piece: Piece,
    /// A shell command, to run in the namespace.
    pub command: String,
}

/// The changes of one namespace.
pub struct Changes<'a> {
    pub namespace: Namespace<'a>,
    pub random: &'a mut Rng,
    all: &'a mut Vec<Change>,
}

#[derive(Deserialize)]
pub struct Link {
    pub ifname: String,
    mtu: u32,
    link_type: String,
    address: Option<String>,
    pub master: Option<String>,
    addr_info: Vec<Address>,
}

#[derive(Deserialize)]
struct Address {
    local: IpAddr,
    prefixlen: u8,
    #[serde(default)]
    noprefixroute: bool,
}

#[derive(Deserialize)]
struct Route {
    #[serde(rename = "type")]
    kind: String,
    dst: String,
    table: String,
    dev: Option<String>,
}

#[derive(Deserialize)]
pub struct Rule {
    priority: u32,
    src: String,
    dst: Option<String>,
    pub fwmark: Option<String>,
}

#[derive(Deserialize)]
struct Neighbour {
    dst: IpAddr,
    dev: String,
    state: Vec<String>,
}

#[derive(Deserialize)]
struct FdbEntry {
    mac: String,
    ifname: String,
    dst: Option<IpAddr>,
}

/// The lab must be built, and have carried its traffic, so that its neighbour tables are filled.
pub fn list(plan: &Plan, seed: u64) -> Result<Vec<Change>> {
    let mut random = Rng::with_seed(seed);
    let mut all = vec![Change { namespace: NODES[0].to_owned(), piece: Piece::Nothing, command: "true".to_owned() }];
    for namespace in NODES.into_iter().chain(CHANGED_PODS) {
        let mut changes = Changes { namespace: Namespace(namespace), random: &mut random, all: &mut all };
        let links = changes.of_links()?;
        changes.of_routes()?;
        let rules = changes.of_rules()?;
        changes.of_neighbours()?;
        changes.of_fdb()?;
        changes.of_sysctls(&links)?;
        firewall::delete_each(&mut changes)?;
        insertions::insert_each(&mut changes, plan, &links, &rules);
    }
    for node in NODES {
        tunnels::change_each(&mut Changes { namespace: Namespace(node), random: &mut random, all: &mut all })?;
    }
    Ok(all)
}

impl Link {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addr_info.iter().map(|address| address.local)
    }
}

impl Changes<'_> {
    pub fn add(&mut self, piece: Piece, command: String) {
        self.all.push(Change { namespace: self.namespace.0.to_owned(), piece, command });
    }

    pub fn read<T: DeserializeOwned>(&self, command: &str) -> Result<T> {
        serde_json::from_str(&self.namespace.shell(command)?).with_context(|| command.to_owned())
    }

    /// The commands, each after a semicolon, that give a device its permanent neighbours again.
    pub fn restoring_neighbours(&self, device: &str) -> Result<String> {
        let entries = self.namespace.shell(&format!("ip -4 neighbour show dev {device} nud permanent"))?;
        let entries = entries.replace("PERMANENT", "nud permanent");
        Ok(entries.lines().map(|entry| format!("; ip neighbour replace dev {device} {}", entry.trim())).collect())
    }

    fn random_mac(&mut self) -> String {
        format!("0a:00:00:00:{:02x}:{:02x}", self.random.u8(..), self.random.u8(..))
    }

    /// An address in the same /24 that no lab uses.
    pub fn unused_near(&mut self, address: IpAddr) -> IpAddr {
        match address {
            IpAddr::V4(v4) => IpAddr::from((v4.to_bits() & !0xff | self.random.u32(210..250)).to_be_bytes()),
            IpAddr::V6(v6) => IpAddr::from((v6.to_bits() & !0xff | self.random.u128(210..250)).to_be_bytes()),
        }
    }

    fn of_links(&mut self) -> Result<Vec<Link>> {
        let mut links: Vec<Link> = self.read("ip -j address")?;
        links.retain(|link| link.ifname != "lo");
        for link in &mut links {
            link.addr_info.retain(|address| address.local.is_ipv4());
            let name = &link.ifname;
            let device = || name.clone();
            self.add(Piece::LinkDown { device: device() }, format!("ip link set {name} down"));
            let mtu = self.random.u32(1280..link.mtu - 100);
            self.add(Piece::MtuShrunk { device: device() }, format!("ip link set {name} mtu {mtu}"));
            let mac = self.random_mac();
            let piece = Piece::MacChanged { device: device(), addresses: link.addresses().collect() };
            // Changing a MAC also deletes the device's permanent neighbours. They are put back, so that one piece changes.
            let command = format!("ip link set {name} address {mac}{}", self.restoring_neighbours(name)?);
            // IPIP and WireGuard devices have no MAC, and a netkit device takes none.
            if link.link_type == "ether" && link.address.as_deref() != Some("00:00:00:00:00:00") {
                self.add(piece, command);
            }
            if link.master.is_some() {
                self.add(Piece::LinkDetached { device: device() }, format!("ip link set {name} nomaster"));
                self.add(Piece::HairpinOff { device: device() }, format!("bridge link set dev {name} hairpin off"));
            }
            for &Address { local, prefixlen, noprefixroute } in &link.addr_info {
                let delete = format!("ip address del {local}/{prefixlen} dev {name}");
                self.add(Piece::AddressDeleted { device: device() }, delete.clone());
                // The new address comes first and is promoted, so that the device keeps its routes.
                let promote = format!("echo 1 > /proc/sys/net/ipv4/conf/{name}/promote_secondaries");
                let flag = if noprefixroute { " noprefixroute" } else { "" };
                let add = format!("ip address add {}/{prefixlen} dev {name}{flag}", self.unused_near(local));
                self.add(Piece::AddressChanged { device: device() }, format!("{add}; {promote}; {delete}"));
            }
        }
        Ok(links)
    }

    fn of_routes(&mut self) -> Result<()> {
        for Route { kind, dst, table, dev } in self.read::<Vec<_>>("ip -4 -j -details route show table all")? {
            if kind == "broadcast" || dev.as_deref() == Some("lo") && kind == "local" {
                continue;
            }
            let prefix = parse_prefix(&dst).with_context(|| format!("the route to {dst}"))?;
            let device = dev.map(|device| format!(" dev {device}")).unwrap_or_default();
            let command = format!("ip route del {kind} {dst}{device} table {table}");
            self.add(Piece::RouteDeleted { table, prefix }, command);
        }
        Ok(())
    }

    fn of_rules(&mut self) -> Result<Vec<Rule>> {
        let rules: Vec<Rule> = self.read("ip -4 -j rule")?;
        for Rule { priority, src, dst, .. } in &rules {
            let to = dst.as_deref().unwrap_or("all");
            let address = src.parse().or(to.parse()).ok();
            let command = format!("ip rule del priority {priority} from {src} to {to}");
            self.add(Piece::RuleDeleted { priority: *priority, address }, command);
        }
        Ok(rules)
    }

    fn of_neighbours(&mut self) -> Result<()> {
        let mut neighbours: Vec<Neighbour> = self.read("ip -4 -j neighbour")?;
        // The kernel lists them in the order of a random hash.
        neighbours.sort_by_key(|neighbour| (neighbour.dst, neighbour.dev.clone()));
        for Neighbour { dst, dev, state } in neighbours {
            // An entry that was learnt is flushed after every change anyway.
            if state == ["PERMANENT"] {
                let piece = Piece::NeighbourDeleted { device: dev.clone(), address: dst };
                self.add(piece, format!("ip neighbour del {dst} dev {dev}"));
            }
            let command = format!("ip neighbour replace {dst} dev {dev} lladdr {} nud permanent", self.random_mac());
            self.add(Piece::NeighbourChanged { device: dev, address: dst }, command);
        }
        Ok(())
    }

    /// Only a tunnel's entries are configured. A bridge learns its own again from the next frame.
    fn of_fdb(&mut self) -> Result<()> {
        for FdbEntry { mac, ifname, dst } in self.read::<Vec<_>>("bridge -j fdb")? {
            let Some(peer) = dst else { continue };
            let piece = Piece::FdbDeleted { device: ifname.clone(), mac: mac.clone() };
            self.add(piece, format!("bridge fdb del {mac} dev {ifname}"));
            let command = format!("bridge fdb replace {mac} dev {ifname} dst {}", self.unused_near(peer));
            self.add(Piece::FdbChanged { device: ifname, mac }, command);
        }
        Ok(())
    }

    fn of_sysctls(&mut self, links: &[Link]) -> Result<()> {
        let mut folders = vec!["ipv4".to_owned(), "bridge".to_owned(), "ipv4/conf/all".to_owned()];
        folders.extend(links.iter().map(|link| format!("ipv4/conf/{}", link.ifname)));
        let mut paths: Vec<_> =
            folders.iter().flat_map(|folder| SYSCTLS.map(|name| format!("net/{folder}/{name}"))).collect();
        // This is another name for ip_forward.
        paths.retain(|path| path != "net/ipv4/conf/all/forwarding");
        let values: Vec<_> = self
            .namespace
            .enter(|| Ok(paths.iter().map(|path| fs::read_to_string(format!("/proc/sys/{path}")).ok()).collect()))?;
        for (path, value) in paths.iter().zip(values) {
            let Some(value) = value else { continue };
            let flipped = match value.trim() {
                "0" if path.ends_with("arp_ignore") => 2,
                "1" => 0,
                _ => 1,
            };
            // sysctl swaps the dots and slashes of a path.
            let name = path.split('/').map(|part| part.replace('.', "/")).collect::<Vec<_>>().join(".");
            self.add(Piece::SysctlFlipped { name }, format!("echo {flipped} > /proc/sys/{path}"));
        }
        Ok(())
    }
}
