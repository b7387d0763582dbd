//! Replaces names word by word, so that a pod is called the same in a rule's comment as everywhere else.
//!
//! Only words that are known to say nothing about a cluster stay.

use std::net::{IpAddr, SocketAddr};

use foldhash::HashMap;

use super::addresses::Addresses;

/// Those of kube-proxy, the CNIs, netfilter and the kernel's device names, in lower case.
const PLAIN: &str = "\
    a accept agent all an and api apiserver aws azure b bond br bridge by cali calico canary cbr chain check cil cilium closed \
    cluster cni connections connmark conntrack container core coredns d default deny destination dns docker drop dummy egress \
    ena ended endpoint endpoints eni ens eth ext external fib filter firewall firewalld flannel flower for forward forwarding \
    from fw gateway has health host http https icmp in ingress input ip ips iptables ipv ipvs isolation its kube kubelet kubernetes \
    lb lo loadbalancer local lxc mangle map mark masq masquerade matchall meta metrics nat net netdev network networkd \
    networkmanager nft no node nodeport nodeports nw nwplcy or outbound output overlay pi pid po pod policy port portals ports \
    postrouting postrtg prerouting primary proxy public raw reject router rule rules run security sep service services set snat \
    socket stage svc svl system systemd tcp the through to traffic tunl tw u udev udp ufw user v veth vlan vxlan wg which wireguard wl";
/// Rules select devices by these starts.
pub const DEVICE_STARTS: [&str; 6] = ["eni", "veth", "cali", "lxc", "vlan", "azv"];

pub struct Words {
    plain: foldhash::HashSet<&'static str>,
    known: HashMap<String, String>,
}

impl Default for Words {
    fn default() -> Self {
        Self { plain: PLAIN.split_whitespace().collect(), known: HashMap::default() }
    }
}

/// The text in pieces, each with whether its characters are all of the kind or none is.
fn runs(mut text: &str, is_of_kind: impl Fn(char) -> bool) -> impl Iterator<Item = (bool, &str)> {
    std::iter::from_fn(move || {
        let kind = is_of_kind(text.chars().next()?);
        let run;
        (run, text) = text.split_at(text.find(|character| is_of_kind(character) != kind).unwrap_or(text.len()));
        Some((kind, run))
    })
}

impl Words {
    pub fn text(&mut self, text: &str, addresses: &mut Addresses) -> String {
        let is_in_address = |character: char| character.is_alphanumeric() || ".:[]-".contains(character);
        let piece = |(_, piece): (bool, &str)| {
            if let Ok(address) = piece.parse::<IpAddr>() {
                addresses.ip(address).to_string()
            } else if let Ok(end) = piece.parse::<SocketAddr>() {
                SocketAddr::new(addresses.ip(end.ip()), end.port()).to_string()
            } else {
                // A port stays, but a run of colons may be a MAC or a part of an address.
                let (name, port) = piece
                    .split_once(':')
                    .filter(|(_, port)| port.parse::<u16>().is_ok())
                    .map_or((piece, ""), |(name, _)| piece.split_at(name.len()));
                let has_many_colons = name.matches(':').count() > 1;
                let part = |(_, part): (bool, &str)| self.name(part, has_many_colons);
                runs(name, |character| character.is_alphanumeric() || ".-".contains(character))
                    .map(part)
                    .collect::<String>()
                    + port
            }
        };
        runs(text, is_in_address).map(piece).collect()
    }

    /// A number stays only as the one in a name that is plain otherwise, such as `flannel.1` or `eth0`.
    fn name(&mut self, name: &str, hides_numbers: bool) -> String {
        let words = || runs(name, char::is_alphanumeric).filter(|(is_word, _)| *is_word).map(|(_, word)| word);
        let is_plain = |word: &str| self.plain.contains(&*word.to_lowercase());
        let is_numbered = |word: &str| {
            let letters = word.trim_end_matches(|digit: char| digit.is_ascii_digit());
            word.len() - letters.len() <= 3 && (letters.is_empty() || is_plain(letters))
        };
        if !hides_numbers
            && words().all(is_numbered)
            && words().filter(|word| word.starts_with(|digit: char| digit.is_ascii_digit())).count() <= 1
        {
            return name.to_owned();
        }
        runs(name, char::is_alphanumeric)
            .map(
                |(is_word, run)| if is_word { self.word(run) } else { run.replace(|mark: char| !mark.is_ascii(), "_") },
            )
            .collect()
    }

    fn word(&mut self, word: &str) -> String {
        if self.plain.contains(&*word.to_lowercase()) {
            return word.to_owned();
        }
        let start = DEVICE_STARTS.into_iter().find(|start| {
            word.starts_with(start) && word.len() > 6 && word.contains(|digit: char| digit.is_ascii_digit())
        });
        let number = self.known.len();
        self.known
            .entry(word.to_owned())
            .or_insert_with(|| format!("{}{}", start.unwrap_or_default(), pseudonym(number)))
            .clone()
    }
}

/// Easy to say and to tell apart. All have one length for the first 343,000, so none is the start of another.
fn pseudonym(number: usize) -> String {
    const SYLLABLES: usize = 14 * 5;
    let syllable = |digit: usize| [b"bdfgklmnprstvz"[digit % 14] as char, b"aeiou"[digit / 14] as char];
    // Multiplying spreads neighbours apart, and is one-to-one.
    let (spread, beyond) = ((number + 1) * 104_729 % SYLLABLES.pow(3), (number + 1) / SYLLABLES.pow(3));
    let word: String = (0..3).flat_map(|place| syllable(spread / SYLLABLES.pow(place) % SYLLABLES)).collect();
    if beyond == 0 { word } else { format!("{word}{beyond}") }
}

#[cfg(test)]
mod tests {
    use podpath_model::testing::ip;

    use super::*;

    #[test]
    fn only_plain_words_stay_and_the_rest_is_the_same_everywhere() {
        let (mut words, mut addresses) = (Words::default(), Addresses::default());
        let backend = addresses.ip(ip("10.244.2.7"));
        let mut hide = |text: &str| words.text(text, &mut addresses);
        for plain in ["flannel.1", "eth0", "kube-ipvs0", "KUBE-SERVICES", "kube-system/kube-dns:dns has no endpoints"] {
            assert_eq!(hide(plain), plain);
        }
        let (shop, orders) = (hide("acme"), hide("billing-0"));
        assert_eq!(hide("acme/billing-0:80 -> 10.244.2.7:8080"), format!("{shop}/{orders}:80 -> {backend}:8080"));
        assert_eq!(hide("endpoint-acme/tcp/__10.244.2.7/"), format!("endpoint-{shop}/tcp/__{backend}/"));
        for secret in ["ip-10-0-1-5.ec2.internal", "02:42:17:11:00:05", "123456789012", "пароль"] {
            assert!(hide(secret).chars().all(|letter| letter.is_ascii() && !letter.is_ascii_digit()), "{secret}");
        }
        assert!(hide("eni3f1c9a2b7d0").starts_with("eni"));
    }
}
