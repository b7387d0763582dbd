//! The names of the kernel's drop reasons. Those of a subsystem, such as Open vSwitch, may be in its module's BTF.

use std::{fs, path::Path, sync::Arc};

use foldhash::HashMap;

use super::{btf::Btf, error::BTF_PATH};

/// A reason's upper half is the number of its subsystem.
const SUBSYSTEM_SHIFT: u32 = 16;
const SUBSYSTEM_ENUMS: [&str; 3] = ["qdisc_drop_reason", "ovs_drop_reason", "mac80211_drop_reason"];

pub struct DropReasons {
    names: HashMap<u32, Arc<str>>,
    subsystems: HashMap<u32, String>,
    kernel_string_bytes: usize,
}

impl DropReasons {
    pub fn new(btf: &Btf) -> Self {
        let without = |enumeration, prefix| {
            btf.enumerators(enumeration).filter_map(move |(value, name)| Some((value, name.strip_prefix(prefix)?)))
        };
        let names = without("skb_drop_reason", "SKB_DROP_REASON_").chain(of_subsystems(btf));
        let subsystems = without("skb_drop_reason_subsys", "SKB_DROP_REASON_SUBSYS_");
        Self {
            names: names.map(|(value, name)| (value, name.into())).collect(),
            subsystems: subsystems.map(|(number, name)| (number, name.to_owned())).collect(),
            kernel_string_bytes: btf.string_bytes(),
        }
    }

    /// `None` if the kernel did not specify one.
    pub fn name(&mut self, value: u32) -> Option<Arc<str>> {
        if !self.names.contains_key(&value) {
            self.names.insert(value, self.look_up(value).into());
        }
        self.names.get(&value).filter(|name| &***name != "NOT_SPECIFIED").cloned()
    }

    /// A module may be loaded at any time, so its names are read when the first is needed.
    fn look_up(&self, value: u32) -> String {
        let number = value >> SUBSYSTEM_SHIFT;
        let Some(subsystem) = self.subsystems.get(&number).filter(|_| number != 0) else {
            return format!("{value:#x}");
        };
        let module = subsystem.split('_').next().unwrap_or_default().to_lowercase();
        let file = fs::read(Path::new(BTF_PATH).with_file_name(module)).unwrap_or_default();
        let btf = Btf::parse_module(&file, self.kernel_string_bytes);
        let named = btf.iter().flat_map(of_subsystems).find(|&(own, _)| own == value);
        named.map_or_else(|| format!("{subsystem}_{}", value as u16), |(_, name)| name.to_owned())
    }
}

fn of_subsystems<'a>(btf: &Btf<'a>) -> impl Iterator<Item = (u32, &'a str)> {
    let all = SUBSYSTEM_ENUMS.into_iter().flat_map(|name| btf.enumerators(name));
    all.filter(|(value, name)| value >> SUBSYSTEM_SHIFT != 0 && !name.starts_with('_'))
}
