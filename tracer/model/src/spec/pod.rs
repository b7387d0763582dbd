use std::{net::IpAddr, path::PathBuf, str::FromStr};

use super::{NamePattern, SpecError, after, tidy};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PodSpec {
    Name(NamePattern),
    Address(IpAddr),
    Node,
    Netns(PathBuf),
    Pid(u32),
}

impl FromStr for PodSpec {
    type Err = SpecError;

    fn from_str(text: &str) -> Result<Self, SpecError> {
        let text = tidy(text)?;
        if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(Self::Address(address.to_canonical()))
        } else if text.eq_ignore_ascii_case("node") {
            Ok(Self::Node)
        } else if let Some(path) = after(text, &["netns:"]).map(str::trim).filter(|path| !path.is_empty()) {
            Ok(Self::Netns(path.into()))
        } else if let Some(pid) = after(text, &["pid:"]) {
            pid.trim()
                .parse()
                .map(Self::Pid)
                .map_err(|_| SpecError("pid: takes a process number, as in pid:4321".to_owned()))
        } else {
            // `kubectl get -o name` prints pod/NAME.
            let name = after(text, &["pod/", "pods/"]).unwrap_or(text).parse().ok().filter(|_| !text.contains(':'));
            name.map(Self::Name)
                .ok_or_else(|| SpecError("give NAMESPACE/NAME, an address, node, netns:NAME or pid:N".to_owned()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ip;

    #[test]
    fn reads_each_form() {
        let name = |text: &str| PodSpec::Name(text.parse().unwrap());
        assert_eq!("pod/shop/cart".parse(), Ok(name("shop/cart")));
        assert_eq!("pod/cart".parse(), Ok(name("cart")));
        assert_eq!(" NODE ".parse(), Ok(PodSpec::Node));
        assert_eq!("[fd00::5]".parse(), Ok(PodSpec::Address(ip("fd00::5"))));
        assert_eq!("netns:/run/netns/Blue".parse(), Ok(PodSpec::Netns("/run/netns/Blue".into())));
        assert_eq!("PID:42\r".parse(), Ok(PodSpec::Pid(42)));
        for bad in ["", "pid:x", "netns:", "a/b/c", "shop/cart:80"] {
            assert!(bad.parse::<PodSpec>().is_err(), "{bad}");
        }
    }
}
