//! What it costs to keep a large cluster out of a busy node's recording.

mod traffic;

use std::{
    hint::black_box,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use podpath_model::*;
use podpath_recording::Pruner;
use traffic::Traffic;

const SERVICES: u32 = 10_000;
const PODS_EACH: u32 = 3;
const TICKS: u32 = 3000;
const POD_CHANGES_EACH_TICK: u32 = 2;

fn pod(number: u32, is_ready: bool) -> ApiChange {
    let address = Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 2, 0).to_bits() + number);
    let labels = [("app".to_owned(), (number / PODS_EACH).to_string())].into();
    let pod = ApiPod { addresses: vec![address.into()], labels, is_ready, ..ApiPod::default() };
    ApiChange::Put(ObjectName::new("shop", format!("pod-{number}")), Object::Pod(pod).into())
}

fn service(number: u32) -> ApiChange {
    let app = Requirement { key: "app".to_owned(), values: Some(vec![number.to_string()]), negated: false };
    let service = ApiService { selector: Some(Selector(vec![app])), ..ApiService::default() };
    ApiChange::Put(ObjectName::new("shop", format!("service-{number}")), Object::Service(service).into())
}

fn main() {
    let mut pruner = Pruner::default();
    let mut prune = |records: &[Record]| {
        let started = Instant::now();
        records.iter().for_each(|record| pruner.push(record, |kept| _ = black_box(kept)));
        started.elapsed()
    };
    // One namespace holds them all, which is the worst case.
    let cluster = (0..SERVICES).map(service).chain((0..SERVICES * PODS_EACH).map(|number| pod(number, true)));
    let listing = prune(&[Traffic::state(), vec![Record::Api(cluster.collect())]].concat());
    println!("the first lists, with {SERVICES} Services and {} pods: {listing:.0?}", SERVICES * PODS_EACH);

    let mut traffic = Traffic::new(1000, false);
    let mut events = 0;
    let mut total = Duration::ZERO;
    let mut slowest = Duration::ZERO;
    for tick in 0..TICKS {
        let mut records = traffic.tick();
        let changed = tick * POD_CHANGES_EACH_TICK..(tick + 1) * POD_CHANGES_EACH_TICK;
        records.push(Record::Api(changed.map(|number| pod(number, false)).collect()));
        events += records.iter().filter(|record| record.is_event()).count() as u32;
        let taken = prune(&records);
        total += taken;
        slowest = slowest.max(taken);
    }
    println!("{events} events: {:.0?} each, and {slowest:.0?} for the slowest tick", total / events);
}
