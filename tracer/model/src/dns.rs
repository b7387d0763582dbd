//! The header and the question of a DNS message on the wire.

use std::fmt;

use serde::{Serialize, Serializer};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DnsMessage {
    pub id: u16,
    /// `None` for a query.
    pub code: Option<DnsCode>,
    /// `None` if the name is longer than what was captured.
    pub record_type: Option<RecordType>,
    /// A keyed hash of the name's first label. It ties the names of one search list together, and reveals none.
    pub stem: u16,
    /// Only a query has it, and only in a recording that was asked to keep names.
    pub name: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DnsCode(pub u8);

impl DnsCode {
    pub const NOERROR: Self = Self(0);
    pub const NXDOMAIN: Self = Self(3);

    /// Whether it says neither what the name's records are nor that there is no such name.
    pub fn is_error(self) -> bool {
        self != Self::NOERROR && self != Self::NXDOMAIN
    }
}

impl fmt::Display for DnsCode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match ["NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED"].get(usize::from(self.0)) {
            Some(name) => f.write_str(name),
            None => write!(f, "RCODE{}", self.0),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordType(pub u16);

impl fmt::Display for RecordType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self.0 {
            1 => "A",
            2 => "NS",
            5 => "CNAME",
            6 => "SOA",
            12 => "PTR",
            15 => "MX",
            16 => "TXT",
            28 => "AAAA",
            33 => "SRV",
            65 => "HTTPS",
            other => return write!(f, "TYPE{other}"),
        })
    }
}

impl Serialize for DnsCode {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Serialize for RecordType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
