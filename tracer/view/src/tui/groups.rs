//! Small numbers for the groups that have flows, so that a frame can add flows up in a plain list.

use foldhash::HashMap;

/// As much of a name as rows are sorted by.
pub type Initials = [u8; 26];

pub fn initials(name: &[u8]) -> Initials {
    std::array::from_fn(|index| name.get(index).copied().unwrap_or(0))
}

pub struct Group {
    /// A hash of what its flows have in common. Unlike its number, that is never another group's later.
    pub key: u64,
    /// Its first flow's.
    pub initials: Initials,
    pub flows: u32,
}

#[derive(Default)]
pub struct Groups {
    pub slots: Vec<Group>,
    numbers: HashMap<u64, u32>,
    free: Vec<u32>,
}

impl Groups {
    pub fn number(&self, key: u64) -> Option<u32> {
        self.numbers.get(&key).copied()
    }

    pub fn join(&mut self, key: u64, name: &str) -> u32 {
        let number = *self.numbers.entry(key).or_insert_with(|| {
            let (group, number) = (Group { key, initials: initials(name.as_bytes()), flows: 0 }, self.free.pop());
            match number {
                Some(number) => self.slots[number as usize] = group,
                None => self.slots.push(group),
            }
            number.unwrap_or(self.slots.len() as u32 - 1)
        });
        self.slots[number as usize].flows += 1;
        number
    }

    pub fn leave(&mut self, number: u32) {
        let group = &mut self.slots[number as usize];
        group.flows -= 1;
        if group.flows == 0 {
            self.numbers.remove(&group.key);
            self.free.push(number);
        }
    }
}
