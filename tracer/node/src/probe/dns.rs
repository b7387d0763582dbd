//! The DNS messages that `why` sends and reads.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use anyhow::{Context, Result};
use podpath_model::{DnsAnswer, DnsFault};
use simple_dns::{CLASS, Name, Packet, PacketFlag, RCODE, TYPE, rdata::RData};

use super::sockets;

pub const PORT: u16 = 53;
const USUAL_DOMAIN: &str = "cluster.local";

#[derive(Clone)]
pub struct Question {
    pub name: String,
    pub is_ipv6: bool,
    /// Whom an error code is blamed on. `None` if the script goes on from the answer, whatever it is.
    pub blame: Option<DnsFault>,
    /// Another replica has an address for the name, so this one must too.
    pub must_exist: bool,
}

pub struct Reply {
    pub answer: DnsAnswer,
    pub addresses: Vec<IpAddr>,
    /// The code says neither what the name's addresses are nor that it has none.
    pub is_error: bool,
}

impl Question {
    pub fn new(name: String, is_ipv6: bool) -> Self {
        Self { name, is_ipv6, blame: None, must_exist: false }
    }

    /// About the API server's Service, which every cluster has.
    pub fn control(cluster_domain: Option<&str>) -> Self {
        Self::new(format!("kubernetes.default.svc.{}", cluster_domain.unwrap_or(USUAL_DOMAIN)), false)
    }

    pub fn query(&self) -> Result<Vec<u8>> {
        let mut packet = Packet::new_query(sockets::random_id());
        packet.set_flags(PacketFlag::RECURSION_DESIRED);
        let name = Name::new(&self.name).ok().with_context(|| format!("{} is not a valid DNS name", self.name))?;
        let kind = if self.is_ipv6 { TYPE::AAAA } else { TYPE::A };
        packet.questions.push(simple_dns::Question::new(name, kind.into(), CLASS::IN.into(), false));
        Ok(packet.build_bytes_vec()?)
    }

    pub fn read(&self, reply: &[u8], time: Duration) -> Reply {
        let packet = Packet::parse(reply).ok().filter(|packet| packet.has_flags(PacketFlag::RESPONSE));
        let address = |data: &RData| match data {
            RData::A(a) => Some(Ipv4Addr::from(a.address).into()),
            RData::AAAA(aaaa) => Some(Ipv6Addr::from(aaaa.address).into()),
            _ => None,
        };
        let records = packet.iter().flat_map(|packet| &packet.answers);
        let addresses: Vec<IpAddr> = records.filter_map(|record| address(&record.rdata)).collect();
        let rcode = packet.map(|packet| packet.rcode());
        let code = match rcode {
            None => "something that is not DNS".to_owned(),
            Some(RCODE::NameError) => "NXDOMAIN".to_owned(),
            Some(RCODE::ServerFailure) => "SERVFAIL".to_owned(),
            Some(RCODE::FormatError) => "FORMERR".to_owned(),
            Some(RCODE::NotImplemented) => "NOTIMP".to_owned(),
            Some(other) => format!("{other:?}").to_uppercase(),
        };
        let is_error = !matches!(rcode, Some(RCODE::NoError | RCODE::NameError));
        let fault = self.blame.filter(|_| is_error || self.must_exist && addresses.is_empty());
        let Self { name, is_ipv6, .. } = self.clone();
        let answer = DnsAnswer { name, is_ipv6, code, address: addresses.first().copied(), time, fault };
        Reply { answer, addresses, is_error }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn only_an_error_code_or_a_missing_name_is_a_fault(code in 0..11_u8, must_exist: bool, noise: Vec<u8>) {
            let question = Question { blame: Some(DnsFault::Server), must_exist, ..Question::control(None) };
            let mut reply = question.query().unwrap();
            prop_assert!(question.read(&reply, Duration::ZERO).is_error);
            (reply[2], reply[3]) = (0x81, code);
            let is_fault = question.read(&reply, Duration::ZERO).answer.fault.is_some();
            prop_assert_eq!(is_fault, must_exist || !matches!(code, 0 | 3));
            let from_noise = question.read(&noise, Duration::ZERO);
            prop_assert!(!from_noise.is_error || from_noise.answer.fault.is_some());
        }
    }
}
