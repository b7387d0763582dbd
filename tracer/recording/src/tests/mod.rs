mod added;
mod changes;
mod frozen;
mod limits;
mod newer;
mod recorder;
mod round_trip;

use std::{io::Cursor, path::Path, time::Duration};

use podpath_model::*;

use crate::*;

fn sample(name: &str) -> Recording {
    Recording::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("samples").join(name)).unwrap().remove(0)
}

fn file_of(records: impl IntoIterator<Item = Record>) -> Vec<u8> {
    [preamble(&[Header::default()]), Chunker::encode(0, records), end_mark(None)].concat()
}

/// Records have no equality of their own.
fn texts<'a>(records: impl IntoIterator<Item = &'a Record>) -> Vec<String> {
    records.into_iter().map(|record| format!("{record:?}")).collect()
}

/// The reader is at its end.
fn read(file: Vec<u8>) -> Result<(Vec<Record>, Reader), ReadError> {
    let mut reader = Reader::new(Cursor::new(file), 0)?;
    Ok((reader.by_ref().collect(), reader))
}

fn tick(seconds: u64) -> Record {
    Record::Tick(Time::default() + Duration::from_secs(seconds))
}

fn snapshot_of(tables: Vec<FirewallTable>) -> Record {
    let ruleset = Reading::Value(Ruleset { tables }.into());
    Record::Snapshot(NetnsSnapshot { netns: testing::NODE, ruleset, ..NetnsSnapshot::default() }.into())
}

fn table_of(name: &str, chains: Vec<Chain>, sets: Vec<NamedSet>) -> FirewallTable {
    FirewallTable {
        backend: FirewallBackend::IptablesNft,
        family: TableFamily::Ip,
        name: name.to_owned(),
        chains: chains.into_iter().map(Into::into).collect(),
        sets: sets.into_iter().map(Into::into).collect(),
    }
}

fn service_of(number: u32) -> Service {
    Service {
        name: ObjectName::new("shop", format!("service-{number}")),
        port_name: None,
        entry: ServiceEntry::ClusterIp(std::net::Ipv4Addr::from_bits(0xac14_0000 + number).into()),
        protocol: Protocol::Tcp,
        port: 80,
    }
}

/// A rule like the ones in kube-proxy's KUBE-SERVICES.
fn service_rule(number: u32) -> FirewallRule {
    FirewallRule {
        handle: Some(number.into()),
        conditions: vec![Condition::equals(Field::dst(false), &(0xac14_0000 + number).to_be_bytes(), None, false)],
        actions: vec![Action::Jump(format!("KUBE-SVC-{:08X}", number.wrapping_mul(0x9e37_79b9)))],
        comment: Some(format!("shop/service-{number} cluster IP")),
    }
}
