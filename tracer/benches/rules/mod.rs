//! Made-up rules of kube-proxy in iptables mode, for 10,000 Services with three endpoints each.

use std::{net::Ipv4Addr, sync::Arc};

use podpath_model::{testing::NODE, *};

const SERVICES: u32 = 10_000;
const ENDPOINTS: u32 = 3;

pub struct Rules {
    random: fastrand::Rng,
    last_handle: u64,
    /// KUBE-SERVICES, which jumps to each Service's chain.
    dispatch: Chain,
    others: Vec<Arc<Chain>>,
}

impl Rules {
    pub fn new() -> Self {
        let dispatch = Chain { name: "KUBE-SERVICES".to_owned(), ..Chain::default() };
        let mut rules = Self { random: fastrand::Rng::with_seed(1), last_handle: 0, dispatch, others: Vec::new() };
        (0..SERVICES).for_each(|number| rules.add_service(number));
        rules.others.sort_by(|a, b| a.name.cmp(&b.name));
        rules
    }

    fn chain_name(&mut self, prefix: &str) -> String {
        let hash: String = (0..16).map(|_| self.random.digit(32).to_ascii_uppercase()).collect();
        format!("KUBE-{prefix}-{hash}")
    }

    fn rule(&mut self, conditions: Vec<Condition>, action: Action, comment: &str) -> FirewallRule {
        self.last_handle += 1;
        FirewallRule {
            handle: Some(self.last_handle),
            conditions,
            actions: vec![action],
            comment: Some(comment.to_owned()),
        }
    }

    fn add_service(&mut self, number: u32) {
        let equals = |field, value: &[u8]| Condition::equals(field, value, None, false);
        let comment = format!("team-{}/service-{number}:http", number % 100);
        let mut service = Chain { name: self.chain_name("SVC"), ..Chain::default() };
        let conditions = vec![
            equals(Field::dst(false), &(0xac14_0000 + self.random.u32(..1 << 16)).to_be_bytes()),
            equals(Field::Protocol, &[6]),
            equals(Field::DST_PORT, &[0, 80]),
        ];
        let jump = self.rule(conditions, Action::Jump(service.name.clone()), &format!("{comment} cluster IP"));
        self.dispatch.rules.push(jump);
        for _ in 0..ENDPOINTS {
            let address = Ipv4Addr::from_bits(0x0a00_0000 + self.random.u32(..1 << 20));
            let name = self.chain_name("SEP");
            let choice = vec![Condition::Unknown("statistic".to_owned())];
            service.rules.push(self.rule(choice, Action::Jump(name.clone()), &format!("{comment} -> {address}:8080")));
            let from_itself = vec![equals(Field::src(false), &address.octets())];
            let dnat = Action::Dnat { address: Some(address.into()), port: Some(8080) };
            let rules = vec![
                self.rule(from_itself, Action::Jump("KUBE-MARK-MASQ".to_owned()), &comment),
                self.rule(vec![equals(Field::Protocol, &[6])], dnat, &comment),
            ];
            self.others.push(Chain { name, rules, ..Chain::default() }.into());
        }
        self.others.push(service.into());
    }

    pub fn change_one_rule(&mut self) {
        let rule = self.rule(Vec::new(), Action::Drop, "changed");
        let index = self.random.usize(..self.others.len());
        Arc::make_mut(&mut self.others[index]).rules[0] = rule;
    }

    /// The worst that a sync can do to it: a new order, and a new handle for every rule.
    pub fn rewrite_dispatch(&mut self) {
        self.random.shuffle(&mut self.dispatch.rules);
        for rule in &mut self.dispatch.rules {
            self.last_handle += 1;
            rule.handle = Some(self.last_handle);
        }
    }

    pub fn snapshot(&self, time: Time) -> Record {
        let mut chains = self.others.clone();
        chains.insert(chains.partition_point(|chain| chain.name < self.dispatch.name), self.dispatch.clone().into());
        let table = FirewallTable {
            backend: FirewallBackend::IptablesNft,
            family: TableFamily::Ip,
            name: "nat".to_owned(),
            chains,
            sets: Vec::new(),
        };
        let ruleset = Reading::Value(Ruleset { tables: vec![table] }.into());
        Record::Snapshot(NetnsSnapshot { netns: NODE, time, ruleset, ..NetnsSnapshot::default() }.into())
    }
}
