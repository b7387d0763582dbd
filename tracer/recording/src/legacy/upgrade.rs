//! Converts the frozen types into the model's as they are read, and charges for their memory on the way.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::IpAddr,
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;
use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned, MapAccess, SeqAccess, Visitor},
};

use crate::{
    memory::{Meter, OverLimit, arc_allocation, tree_allocation},
    wire::{MAX_NAME_BYTES, MAX_TEXT_BYTES},
};

thread_local! {
    /// serde cannot hand a context to a `Deserialize`.
    static METER: RefCell<Meter> = RefCell::default();
}

/// Charges `meter` for what `read` deserializes.
pub fn metered<T>(meter: &mut Meter, read: impl FnOnce() -> T) -> Result<T, OverLimit> {
    METER.with_borrow_mut(|current| std::mem::swap(current, meter));
    let value = read();
    METER.with_borrow_mut(|current| std::mem::swap(current, meter));
    meter.charge(0).map(|()| value)
}

fn charge(bytes: usize) -> Result<(), OverLimit> {
    METER.with_borrow_mut(|meter| meter.charge(bytes))
}

/// A type of formats 1 and 2.
pub trait Upgrade: DeserializeOwned {
    type Model;

    fn upgrade(self) -> Self::Model;
}

/// Declares structs as they were, each with its conversion into the model's type of the same name. The fields that the
/// model has gained since get their values from `with { field: value }`.
macro_rules! frozen_structs {
    ($($name:ident { $($field:ident: $kind:ty),* $(,)? } $(with { $($added:ident: $value:expr),* $(,)? })?;)*) => {$(
        #[derive(Deserialize)]
        pub struct $name { $($field: $kind),* }

        impl Upgrade for $name {
            type Model = model::$name;

            fn upgrade(self) -> Self::Model {
                model::$name { $($field: self.$field.upgrade(),)* $($($added: $value),*)? }
            }
        }
    )*};
}

/// The same for enums. The values of a tuple variant are given names, and one that it has gained since comes after a
/// semicolon.
macro_rules! frozen_enums {
    ($($(#[$attribute:meta])* $name:ident {
        $($variant:ident $(($($item:ident: $item_kind:ty),* $(; $added:expr)?))? $({ $($field:ident: $kind:ty),* })?),* $(,)?
    })*) => {$(
        #[derive(Deserialize)]
        $(#[$attribute])*
        pub enum $name { $($variant $(($($item_kind),*))? $({ $($field: $kind),* })?),* }

        impl Upgrade for $name {
            type Model = model::$name;

            fn upgrade(self) -> Self::Model {
                match self {$(
                    Self::$variant $(($($item),*))? $({ $($field),* })? => {
                        model::$name::$variant $(($($item.upgrade()),* $(, $added)?))? $({ $($field: $field.upgrade()),* })?
                    }
                )*}
            }
        }
    )*};
}

/// The same for structs with one unnamed field.
macro_rules! frozen_newtypes {
    ($($name:ident($kind:ty)),* $(,)?) => {$(
        #[derive(Deserialize)]
        pub struct $name($kind);

        impl Upgrade for $name {
            type Model = model::$name;

            fn upgrade(self) -> Self::Model {
                model::$name(self.0.upgrade())
            }
        }
    )*};
}

macro_rules! unchanged {
    ($($name:ty),*) => {$(
        impl Upgrade for $name {
            type Model = Self;

            fn upgrade(self) -> Self {
                self
            }
        }
    )*};
}

unchanged!(bool, u8, u16, u32, u64, usize, i32, i64, [u8; 6], IpAddr, IpNet, Duration, RangeInclusive<u16>);

impl<T: Upgrade> Upgrade for Option<T> {
    type Model = Option<T::Model>;

    fn upgrade(self) -> Self::Model {
        self.map(T::upgrade)
    }
}

impl<A: Upgrade, B: Upgrade> Upgrade for (A, B) {
    type Model = (A::Model, B::Model);

    fn upgrade(self) -> Self::Model {
        (self.0.upgrade(), self.1.upgrade())
    }
}

/// Becomes an `Arc`.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct InArc<T>(T);

impl<T: Upgrade> Upgrade for InArc<T> {
    type Model = Arc<T::Model>;

    fn upgrade(self) -> Self::Model {
        // A refusal stays with the meter, and stops the reading at its next charge.
        let _ = charge(arc_allocation(size_of::<T::Model>()));
        Arc::new(self.0.upgrade())
    }
}

fn read_text<'de, D: Deserializer<'de>>(deserializer: D, max_bytes: usize) -> Result<String, D::Error> {
    let text = String::deserialize(deserializer)?;
    if text.len() > max_bytes {
        return Err(de::Error::invalid_length(text.len(), &"a shorter text"));
    }
    charge(arc_allocation(text.len())).map_err(de::Error::custom)?;
    Ok(text)
}

pub struct Text(String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        read_text(deserializer, MAX_TEXT_BYTES).map(Self)
    }
}

impl Upgrade for Text {
    type Model = String;

    fn upgrade(self) -> String {
        self.0
    }
}

pub struct Name(String);

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        read_text(deserializer, MAX_NAME_BYTES).map(Self)
    }
}

impl Upgrade for Name {
    type Model = Arc<str>;

    fn upgrade(self) -> Arc<str> {
        self.0.into()
    }
}

/// A list whose items are converted one by one, so that it is never in memory twice.
pub struct List<T: Upgrade>(Vec<T::Model>);

impl<'de, T: Upgrade> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de, T: Upgrade> Visitor<'de> for List<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<T>()? {
            METER.with_borrow_mut(|meter| meter.grow(&mut self.0)).map_err(de::Error::custom)?;
            self.0.push(item.upgrade());
        }
        Ok(self)
    }
}

impl<T: Upgrade> Upgrade for List<T> {
    type Model = Vec<T::Model>;

    fn upgrade(self) -> Self::Model {
        self.0
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
pub struct NetworkSet(List<IpNet>);

impl Upgrade for NetworkSet {
    type Model = BTreeSet<IpNet>;

    fn upgrade(self) -> Self::Model {
        BTreeSet::from_iter(self.0.upgrade())
    }
}

/// The same as [`List`], for a JSON object.
pub struct Map<T: Upgrade>(BTreeMap<String, T::Model>);

impl<'de, T: Upgrade> Deserialize<'de> for Map<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(BTreeMap::new()))
    }
}

impl<'de, T: Upgrade> Visitor<'de> for Map<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        let size = tree_allocation::<(String, T::Model)>;
        while let Some((key, value)) = entries.next_entry::<Text, T>()? {
            charge(size(self.0.len() + 1) - size(self.0.len())).map_err(de::Error::custom)?;
            self.0.insert(key.upgrade(), value.upgrade());
        }
        Ok(self)
    }
}

impl<T: Upgrade> Upgrade for Map<T> {
    type Model = BTreeMap<String, T::Model>;

    fn upgrade(self) -> Self::Model {
        self.0
    }
}
