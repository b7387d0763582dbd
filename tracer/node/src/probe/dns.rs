//! The DNS messages that `why` sends and reads.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE, rdata::RData};

pub const PORT: u16 = 53;
/// Any reply about the API server's Service shows that the DNS server was reached, whatever the cluster's domain.
pub const ANY_NAME: &str = "kubernetes.default.svc.cluster.local";

pub fn query(name: &str, is_ipv6: bool) -> Result<Vec<u8>> {
    let mut packet = Packet::new_query(getrandom::u32().expect("Linux has getrandom") as u16);
    packet.set_flags(PacketFlag::RECURSION_DESIRED);
    let name = Name::new(name).ok().with_context(|| format!("{name} is not a valid DNS name"))?;
    packet.questions.push(Question::new(
        name,
        if is_ipv6 { TYPE::AAAA } else { TYPE::A }.into(),
        CLASS::IN.into(),
        false,
    ));
    Ok(packet.build_bytes_vec()?)
}

/// Returns the addresses in a reply, of which there may be none. The error is the response code.
pub fn addresses(reply: &[u8]) -> Result<Vec<IpAddr>, String> {
    let packet = Packet::parse(reply)
        .ok()
        .filter(|packet| packet.has_flags(PacketFlag::RESPONSE))
        .ok_or("something that is not DNS")?;
    let address = |data: &RData| match data {
        RData::A(a) => Some(Ipv4Addr::from(a.address).into()),
        RData::AAAA(aaaa) => Some(Ipv6Addr::from(aaaa.address).into()),
        _ => None,
    };
    match packet.rcode() {
        RCODE::NoError | RCODE::NameError => {
            Ok(packet.answers.iter().filter_map(|answer| address(&answer.rdata)).collect())
        }
        RCODE::ServerFailure => Err("SERVFAIL".to_owned()),
        other => Err(format!("{other:?}").to_uppercase()),
    }
}
