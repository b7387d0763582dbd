//! Replaces text word by word, so that a pod is called the same in a rule's comment as everywhere else.
//!
//! Only the words of a [`Vocabulary`] and the separators between words stay. A number is a word like any other.

use std::net::{IpAddr, SocketAddr};

use foldhash::HashMap;

use super::{addresses::Addresses, vocabulary::Vocabulary};

/// Any other character counts as a part of a word, and is replaced with it.
const SEPARATORS: &str = " -_./:,;>()[]\"'=";
/// Rules select devices by these prefixes, as in `-i cali+`.
pub const DEVICE_PREFIXES: [&str; 6] = ["eni", "veth", "cali", "lxc", "vlan", "azv"];
/// The kernel's limit. A rule compares no more than that.
const MAX_DEVICE_NAME_BYTES: usize = 15;

#[derive(Default)]
pub struct Words {
    pseudonyms: HashMap<String, String>,
    next_number: usize,
}

/// Splits text into the longest runs whose characters all pass the test or all fail it, each with which it is.
fn runs(mut text: &str, test: impl Fn(char) -> bool) -> impl Iterator<Item = (bool, &str)> {
    std::iter::from_fn(move || {
        let passes = test(text.chars().next()?);
        let end = text.find(|character| test(character) != passes).unwrap_or(text.len());
        let run = &text[..end];
        text = &text[end..];
        Some((passes, run))
    })
}

fn is_in_word(character: char) -> bool {
    !SEPARATORS.contains(character)
}

fn device_prefix(name: &str) -> &'static str {
    DEVICE_PREFIXES.into_iter().find(|prefix| name.starts_with(prefix)).unwrap_or_default()
}

impl Words {
    /// An address in the text becomes what that address becomes in packets.
    pub fn text(&mut self, text: &str, vocabulary: Vocabulary, addresses: &mut Addresses) -> String {
        let mut new = String::new();
        for (_, piece) in runs(text, |character| is_in_word(character) || ".:[]-".contains(character)) {
            if let Ok(address) = piece.parse::<IpAddr>() {
                new += &addresses.ip(address).to_string();
            } else if let Ok(endpoint) = piece.parse::<SocketAddr>() {
                new += &SocketAddr::new(addresses.ip(endpoint.ip()), endpoint.port()).to_string();
            } else {
                new += &self.words(piece, vocabulary);
            }
        }
        new
    }

    /// Lets a device's name keep its prefix, in chain names too. It must come before any text is replaced.
    pub fn learn_device(&mut self, name: &str) {
        let prefix = device_prefix(name);
        if let Some((true, first_word)) = runs(name, is_in_word).next()
            && !prefix.is_empty()
        {
            self.pseudonym(first_word, prefix);
        }
    }

    pub fn device(&mut self, name: &str) -> String {
        // flannel numbers its device by the VNI, which the packets show anyway.
        let vni = name.strip_prefix("flannel.").or_else(|| name.strip_prefix("flannel-v6."));
        // The AWS CNI numbers a branch ENI's device by its VLAN id, which its table's number shows anyway.
        let is_branch_eni = name.strip_prefix("vlan.eth.").is_some_and(|id| id.parse::<u8>().is_ok());
        if matches!(vni, Some("1" | "4096")) || is_branch_eni {
            return name.to_owned();
        }
        let new = self.words(name, Vocabulary::System);
        if new.len() <= MAX_DEVICE_NAME_BYTES { new } else { self.pseudonym(name, device_prefix(name)).to_owned() }
    }

    fn words(&mut self, text: &str, vocabulary: Vocabulary) -> String {
        let mut new = String::new();
        for (is_word, run) in runs(text, is_in_word) {
            new += if is_word && !vocabulary.contains(run) { self.pseudonym(run, "") } else { run };
        }
        new
    }

    /// `prefix` counts only when the word is first seen.
    fn pseudonym(&mut self, word: &str, prefix: &str) -> &str {
        self.pseudonyms.entry(word.to_owned()).or_insert_with(|| {
            loop {
                self.next_number += 1;
                let made_up = made_up_word(self.next_number);
                if !Vocabulary::Messages.contains(&made_up) {
                    return format!("{prefix}{made_up}");
                }
            }
        })
    }
}

/// Easy to say and to tell apart. The first 343,000 have one length, so none is a prefix of another.
fn made_up_word(number: usize) -> String {
    const CONSONANTS: &[u8] = b"bdfgklmnprstvz";
    const VOWELS: &[u8] = b"aeiou";
    const WORDS: usize = (CONSONANTS.len() * VOWELS.len()).pow(3);
    // Multiplying by a prime makes consecutive numbers look unlike, and never makes two the same.
    let mut rest = number * 104_729 % WORDS;
    let mut word = String::new();
    for letters in [CONSONANTS, VOWELS].repeat(3) {
        word.push(letters[rest % letters.len()].into());
        rest /= letters.len();
    }
    if number < WORDS { word } else { format!("{word}{}", number / WORDS) }
}

#[cfg(test)]
mod tests {
    use podpath_model::testing::ip;

    use super::*;

    #[test]
    fn a_name_or_an_address_becomes_the_same_everywhere() {
        let mut words = Words::default();
        let mut addresses = Addresses::default();
        let backend = addresses.ip(ip("10.244.2.7"));
        let mut hide = |text: &str| words.text(text, Vocabulary::Names, &mut addresses);
        let shop = hide("acme");
        let orders = hide("billing-0");
        assert_eq!(hide("acme/billing-0:http -> 10.244.2.7:8080"), format!("{shop}/{orders}:http -> {backend}:8080"));
        assert_eq!(hide("endpoint-acme/tcp/__10.244.2.7/"), format!("endpoint-{shop}/tcp/__{backend}/"));
    }

    #[test]
    fn no_number_and_no_odd_character_stays() {
        let texts = [
            "DENY_198_51_100_23",
            "call 415 555 0199",
            "pin:4711",
            "port 7",
            "ip-10-0-1-5.ec2.internal",
            "02:42:17:11:00:05",
            "a415 eth555",
            "p@$$w0rd!",
            "пароль\u{1b}",
        ];
        for text in texts {
            let new = Words::default().text(text, Vocabulary::Messages, &mut Addresses::default());
            assert!(new.chars().all(|kept| kept.is_ascii_alphabetic() || !is_in_word(kept)), "{text} became {new}");
        }
    }

    #[test]
    fn a_device_keeps_its_prefix_and_fits_in_a_rule() {
        let mut words = Words::default();
        let custom = ["eni3f1c9a2b7d0", "calicart", "veth-q-x-y-z", "lxc7.100"];
        custom.iter().for_each(|name| words.learn_device(name));
        for name in custom {
            let new = words.device(name);
            assert!(new != name && device_prefix(&new) == device_prefix(name) && new.len() <= 15, "{new}");
        }
        let chain = words.text("cali-tw-calicart", Vocabulary::System, &mut Addresses::default());
        assert_eq!(chain, format!("cali-tw-{}", words.device("calicart")));
        for standard in
            ["lo", "eth0", "ens5", "cni0", "flannel.1", "kube-ipvs0", "cilium_host", "vxlan.calico", "vlan.eth.7"]
        {
            assert_eq!(words.device(standard), standard);
        }
    }
}
