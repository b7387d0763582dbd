//! Keeps the names and version numbers of well-known software. A company's own builds and images often carry its name.

use podpath_model::Versions;

const HIDDEN: &str = "(redacted)";

const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];

/// As `PRETTY_NAME` in os-release starts.
const DISTRIBUTIONS: [&str; 20] = [
    "AlmaLinux",
    "Alpine Linux",
    "Amazon Linux",
    "Arch Linux",
    "Bottlerocket OS",
    "CBL-Mariner/Linux",
    "CentOS Stream",
    "Container-Optimized OS from Google",
    "Debian GNU/Linux",
    "Fedora CoreOS",
    "Fedora Linux",
    "Flatcar Container Linux by Kinvolk",
    "Microsoft Azure Linux",
    "Oracle Linux Server",
    "Red Hat Enterprise Linux CoreOS",
    "Red Hat Enterprise Linux",
    "Rocky Linux",
    "SUSE Linux Enterprise Server",
    "Talos",
    "Ubuntu",
];

/// The words that distributions put after the kernel's version.
const KERNEL_FLAVOURS: &str = "\
    aarch64 amd64 amzn2 amzn2023 arm64 aws azl3 azure cloud deb12 deb13 el8 el9 el10 flatcar gcp generic gke kvm linuxkit \
    lts oracle rt talos x86";

const CNI_PLUGINS: &str = "\
    antrea aws-cni azure-vnet bandwidth bridge calico cilium-cni egress-cni firewall flannel host-device ipvlan istio-cni \
    kube-ovn linkerd-cni loopback macvlan multus multus-shim ovn-k8s-cni-overlay portmap ptp sbr tuning vlan weave-net";

pub fn redact(Versions { podpath, kernel, architecture, os_image, systemd, cni }: Versions) -> Versions {
    Versions {
        podpath: version_at_start(&podpath).to_owned(),
        kernel: kernel_release(&kernel).to_owned(),
        architecture: if ARCHITECTURES.contains(&&*architecture) { architecture } else { HIDDEN.to_owned() },
        os_image: os_image.as_deref().map(distribution),
        systemd: systemd.map(|version| version_at_start(&version).to_owned()),
        cni: cni.map(|plugins| plugins.split(", ").map(cni_plugin).collect::<Vec<_>>().join(", ")),
    }
}

fn is_listed(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

fn is_short_number(text: &str) -> bool {
    (1..=4).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Up to three short numbers with dots between them, after an optional `v`. Empty if the text starts otherwise.
fn version_at_start(text: &str) -> &str {
    let start = usize::from(text.starts_with('v'));
    let end = text[start..].find(|character: char| !character.is_ascii_digit() && character != '.');
    let numbers = &text[start..end.map_or(text.len(), |end| start + end)];
    let kept = numbers.split('.').take(3).take_while(|number| is_short_number(number));
    match kept.map(|number| number.len() + 1).sum::<usize>() {
        0 => "",
        with_last_dot => &text[..start + with_last_dot - 1],
    }
}

/// The whole release if it is a distribution's, such as `5.15.0-1051-aws`, and otherwise the upstream version.
fn kernel_release(release: &str) -> &str {
    let words = || release.split(['.', '-', '_', '+']);
    let is_flavour = |word| is_listed(KERNEL_FLAVOURS, word);
    let is_standard = words().any(is_flavour) && words().all(|word| is_flavour(word) || is_short_number(word));
    if is_standard { release } else { version_at_start(release) }
}

fn distribution(image: &str) -> String {
    let Some(name) = DISTRIBUTIONS.into_iter().find(|name| image.starts_with(name)) else { return HIDDEN.to_owned() };
    with_version(name, image[name.len()..].trim_start_matches([' ', '(']))
}

/// From `NAME` or `NAME VERSION`.
fn cni_plugin(plugin: &str) -> String {
    let (name, version) = plugin.split_once(' ').unwrap_or((plugin, ""));
    if is_listed(CNI_PLUGINS, name) { with_version(name, version) } else { HIDDEN.to_owned() }
}

fn with_version(name: &str, rest: &str) -> String {
    match version_at_start(rest) {
        "" => name.to_owned(),
        version => format!("{name} {version}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_distribution_stays_and_a_custom_image_does_not() {
        let cases = [
            ("Ubuntu 22.04.4 LTS", "Ubuntu 22.04.4"),
            ("Amazon Linux 2023.5.20240916", "Amazon Linux 2023.5"),
            ("Talos (v1.8.1)", "Talos v1.8.1"),
            ("Debian GNU/Linux 12 (hardened for Acme)", "Debian GNU/Linux 12"),
            ("Ubuntu for Acme 7", "Ubuntu"),
            ("Acme Linux 7", HIDDEN),
        ];
        for (image, kept) in cases {
            assert_eq!(distribution(image), kept);
        }
    }

    #[test]
    fn a_kernel_keeps_its_suffix_only_if_a_distribution_gave_it() {
        for standard in ["5.15.0-1051-aws", "6.1.109-118.189.amzn2023.x86_64", "5.14.0-427.13.1.el9_4.aarch64"] {
            assert_eq!(kernel_release(standard), standard);
        }
        for custom in ["6.6.1-acme-amd64", "6.6.1-4711", "6.6.1+", "6.6.1.4711", "6.6.1-4155550199-aws"] {
            assert_eq!(kernel_release(custom), "6.6.1");
        }
    }

    #[test]
    fn a_known_cni_plugin_keeps_its_name_and_number() {
        let plugins = ["aws-cni v1.18.3-acme.2", "portmap", "acme-net v2.0"].map(cni_plugin);
        assert_eq!(plugins, ["aws-cni v1.18.3", "portmap", HIDDEN]);
    }
}
