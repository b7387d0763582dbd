//! A packet's mark, where rules that podpath cannot evaluate may have changed some of its bits.

use podpath_model::{Condition, Field, FirewallRule};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Mark {
    /// The bits that are surely set.
    pub value: u32,
    pub in_doubt: u32,
}

impl From<u32> for Mark {
    fn from(value: u32) -> Self {
        Self { value, in_doubt: 0 }
    }
}

impl Mark {
    pub fn may_be(self, mark: u32) -> bool {
        mark & !self.in_doubt == self.value
    }

    /// After `mark & keep ^ flip`.
    pub fn changed(self, keep: u32, flip: u32) -> Self {
        let in_doubt = self.in_doubt & keep;
        Self { value: (self.value & keep ^ flip) & !in_doubt, in_doubt }
    }

    /// Where two ways through the rules meet. `None` stands for a way that no packet takes.
    pub fn either(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        let (Some(one), Some(other)) = (one, other) else { return one.or(other) };
        let in_doubt = one.in_doubt | other.in_doubt | one.value ^ other.value;
        Some(Self { value: one.value & !in_doubt, in_doubt })
    }

    /// What follows for the bits in doubt from the rule having matched, or not.
    pub fn given(self, rule: &FirewallRule, has_matched: bool) -> Self {
        // Of several conditions, any may be the one that failed.
        if self.in_doubt == 0 || !has_matched && rule.conditions.len() > 1 {
            return self;
        }
        let word = |bytes: &[u8]| bytes.try_into().ok().map(u32::from_ne_bytes);
        let settle = |mark: Self, condition: &Condition| {
            let Condition::Compare { field: Field::Mark, mask, ranges, negated } = condition else { return None };
            let [(from, to)] = &ranges[..] else { return None };
            let (tested, value) = (mask.as_deref().map_or(Some(!0), word)?, word(from).filter(|_| from == to)?);
            let open = tested & mark.in_doubt;
            let bits = if has_matched != *negated { value } else { (tested.count_ones() == 1).then_some(!value)? };
            Some(mark.changed(!open, bits & open))
        };
        rule.conditions.iter().fold(self, |mark, condition| settle(mark, condition).unwrap_or(mark))
    }
}
