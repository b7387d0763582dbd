//! A network namespace with no link to any other, which packets can be put into from outside and from inside.

use std::{fs, io::IoSlice, net::SocketAddr, os::fd::AsRawFd};

use anyhow::{Context, Result, ensure};
use nix::{
    errno::Errno,
    ifaddrs::getifaddrs,
    sched::{CloneFlags, unshare},
    sys::socket::{MsgFlags, sendmsg},
};
use socket2::{Domain, Protocol, Socket, Type};

use crate::{packets::TestPacket, ruleset::Site};

/// Some names begin with others, to tell wildcards from exact matches.
pub const IN_DEVICES: [&str; 3] = ["eth0", "eth01", "cali7"];
/// Each with the subnet that is routed to it.
pub const OUT_DEVICES: [(&str, u8); 2] = [("eth2", 2), ("cni0", 3)];
/// The subnet of the senders.
pub const REMOTE_SUBNET: u8 = 1;
/// The subnet of the namespace's own addresses.
pub const LOCAL_SUBNET: u8 = 4;
/// The host numbers in each subnet, on both sides of the boundaries of small prefixes.
pub const HOSTS: [u8; 5] = [1, 7, 8, 127, 200];
/// Packets with this TTL bypass conntrack.
pub const UNTRACKED_TTL: u8 = 33;
/// The comment of the counter that comes after all the rules under test.
pub const SURVIVORS: &str = "survivors";

const DEVICE_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
/// No device has it, so a veth's far end discards what is sent to the gateway.
const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 0, 9];

pub struct Network {
    /// It sends frames from the far ends of the veths.
    outside: Socket,
    /// It sends packets as a local process does.
    inside: Socket,
}

impl Network {
    /// Moves the calling thread into it.
    pub fn create(site: Site) -> Result<Self> {
        unshare(CloneFlags::CLONE_NEWNET).context("creating a network namespace")?;
        for (name, value) in [
            ("ipv4/ip_forward", "1"),
            ("ipv6/conf/all/forwarding", "1"),
            ("ipv4/conf/all/rp_filter", "0"),
            ("ipv4/conf/default/rp_filter", "0"),
            ("ipv6/conf/default/accept_dad", "0"),
        ] {
            fs::write(format!("/proc/sys/net/{name}"), value).with_context(|| format!("setting {name}"))?;
        }
        run(&["ip", "-batch", "-"], &devices_and_routes(site))?;
        run(&["nft", "-f", "-"], &fixed_rules(site))?;

        let family = if site.is_ipv6 { Domain::IPV6 } else { Domain::IPV4 };
        Ok(Self {
            outside: Socket::new(Domain::PACKET, Type::RAW, None)?,
            inside: Socket::new(family, Type::RAW, Some(Protocol::from(nix::libc::IPPROTO_RAW)))?,
        })
    }

    /// The kernel takes the packet through its hooks before the call returns.
    pub fn send(&self, packet: &TestPacket) -> Result<()> {
        let Some(device) = packet.in_device else {
            self.inside.set_mark(packet.mark)?;
            return match self.inside.send_to(&packet.bytes()?, &SocketAddr::new(packet.dst.ip(), 0).into()) {
                // That is how a local sender hears of a drop.
                Err(error) if error.raw_os_error() == Some(Errno::EPERM as i32) => Ok(()),
                outcome => Ok(outcome.map(drop)?),
            };
        };
        let far_end = getifaddrs()?
            .filter(|found| found.interface_name == far_end(device))
            .find_map(|found| found.address?.as_link_addr().copied())
            .context("the veth is missing")?;
        let ether_type: u16 = if packet.dst.is_ipv6() { 0x86dd } else { 0x0800 };
        let frame = [&DEVICE_MAC[..], &GATEWAY_MAC, &ether_type.to_be_bytes(), &packet.bytes()?].concat();
        // A veth keeps the mark while both of its ends are in one namespace.
        self.outside.set_mark(packet.mark)?;
        sendmsg(self.outside.as_raw_fd(), &[IoSlice::new(&frame)], &[], MsgFlags::empty(), Some(&far_end))?;
        Ok(())
    }
}

fn far_end(device: &str) -> String {
    format!("far-{device}")
}

fn devices_and_routes(site: Site) -> String {
    let [device_mac, gateway_mac] = [DEVICE_MAC, GATEWAY_MAC].map(podpath_model::Mac);
    let gateway = if site.is_ipv6 { "fe80::9" } else { "169.254.0.9" };
    let mut lines = vec!["link set lo up".to_owned()];
    for device in IN_DEVICES.into_iter().chain(OUT_DEVICES.map(|(device, _)| device)) {
        lines.push(format!("link add {device} address {device_mac} up type veth peer name {}", far_end(device)));
        lines.push(format!("link set {} up", far_end(device)));
        lines.push(format!("neighbour add {gateway} lladdr {gateway_mac} dev {device} nud permanent"));
    }
    for host in HOSTS {
        lines.push(format!("address add {} dev lo", site.address(LOCAL_SUBNET, host)));
    }
    for (device, subnet) in OUT_DEVICES.into_iter().chain([(IN_DEVICES[0], REMOTE_SUBNET)]) {
        lines.push(format!("route add {} via {gateway} dev {device} onlink", site.prefix(subnet, 0, 8)));
    }
    lines.join("\n") + "\n"
}

/// They turn conntrack on, keep IPv6's own multicast away from the counters, and count the packets that get through.
fn fixed_rules(site: Site) -> String {
    let mut text = "table inet fixed {\n".to_owned();
    for hook in ["prerouting", "output"] {
        text += &format!(
            "chain first_{hook} {{
                type filter hook {hook} priority -1000
                ip6 daddr ff00::/8 drop
                ip ttl {UNTRACKED_TTL} notrack
                ip6 hoplimit {UNTRACKED_TTL} notrack
            }}\n"
        );
    }
    let hook = site.hook_name().to_lowercase();
    text + &format!(
        "chain last {{
            type filter hook {hook} priority 1000
            counter comment \"{SURVIVORS}\"
            ct state new accept
        }}\n}}\n"
    )
}

/// Gives `input` to a program in the calling thread's namespace, and returns what it prints.
pub fn run(command: &[&str], input: &str) -> Result<String> {
    let shell = xshell::Shell::new()?;
    let output = shell.cmd(command[0]).args(&command[1..]).stdin(input).quiet().ignore_status().output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{} failed: {complaint}\nits input:\n{input}", command[0]);
    Ok(String::from_utf8(output.stdout)?)
}
