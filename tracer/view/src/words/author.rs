//! How to keep a program from undoing the CNI's work again.

use podpath_analysis::Author;

const KEEP_RULES: &str = "ManageForeignRoutingPolicyRules=no in networkd.conf";
const LEAVE_ENIS: &str = "Unmanaged=yes in a .network file for the secondary ENIs";
const KEEP_MACS: &str = "MACAddressPolicy=none for Driver=veth, in a .link file under /etc/systemd/network that sorts \
                         before 99-default.link";

pub fn restrain(author: &Author) -> String {
    let evidence = |was_seen| if was_seen { "deleted it" } else { "runs on this node, and is the likely cause" };
    match author {
        Author::Networkd { was_seen, keeps_foreign_rules: false } => format!(
            "systemd-networkd {}. The node image needs both {KEEP_RULES}, and {LEAVE_ENIS} that sorts before the one \
             they have now.",
            evidence(*was_seen)
        ),
        Author::Networkd { was_seen, keeps_foreign_rules: true } => format!(
            "systemd-networkd {}. It is set to keep foreign rules, but still resets the links that it manages. The \
             node image also needs {LEAVE_ENIS} that sorts before the one they have now.",
            evidence(*was_seen)
        ),
        Author::NetworkManager { was_seen } => format!(
            "NetworkManager {}. In the node image, list the secondary ENIs and interface-name:eni* under [keyfile] \
             unmanaged-devices, in /etc/NetworkManager/conf.d.",
            evidence(*was_seen)
        ),
        Author::NmCloudSetup => {
            "This node has the route tables of nm-cloud-setup (from 30200 or 30400 on), which keeps \
                                 rewriting its routing rules. Disable nm-cloud-setup.service and nm-cloud-setup.timer \
                                 in the node image, and reboot."
                .to_owned()
        }
        Author::Process(process) => {
            format!(
                "It was deleted by {process}. Find the script, job or person that ran it, and exempt the CNI's entries."
            )
        }
        Author::ManagerOf(eni) => format!(
            "{eni} has routes from a DHCP client or network manager, and the kernel empties its table whenever that \
             resets its address. In the node image, leave the secondary ENIs to the CNI."
        ),
        Author::UnknownOfRouting => format!(
            "podpath did not see what removed it; `podpath record` can, if it happens again. If the node runs \
             systemd-networkd, it needs {KEEP_RULES}, and {LEAVE_ENIS}."
        ),
        Author::Udevd => format!(
            "systemd-udevd runs on this node, and by default replaces a new veth's MAC. In the node image, set \
             {KEEP_MACS}."
        ),
        Author::NotUdevd => "udev is already set to leave the MACs of veths alone. Unless the pod is older than that \
                             setting, find what else sets them (`ip monitor link`)."
            .to_owned(),
        Author::UnknownOfMac => {
            format!("podpath did not see what changed the MAC. If the node runs systemd-udevd, set {KEEP_MACS}.")
        }
    }
}
