//! The devices that a rule can test a packet for.

use podpath_model::{IfIndex, Link, LinkKind, Netns};

#[derive(Clone)]
pub enum Slot {
    Empty,
    Unknown,
    Device { index: IfIndex, name: String },
}

impl Slot {
    pub fn of(link: Option<&Link>) -> Self {
        link.map_or(Self::Empty, |link| Self::Device { index: link.index, name: link.name.clone() })
    }

    /// The device that IP rules see, which is the bridge in place of a port, and the port.
    pub fn with_port(netns: &Netns, index: Option<IfIndex>) -> (Self, Self) {
        let link = index.and_then(|index| netns.link(index));
        let is_bridge = |link: &&Link| link.kind == LinkKind::Bridge;
        match index.and_then(|port| netns.bridge_of(port)) {
            Some(bridge) => (Self::of(Some(bridge)), Self::of(link)),
            None => (Self::of(link), link.filter(is_bridge).map_or(Self::Empty, |_| Self::Unknown)),
        }
    }

    /// As in a register, where no device is number 0.
    pub fn index(&self) -> Option<IfIndex> {
        match self {
            Self::Empty => Some(IfIndex(0)),
            Self::Unknown => None,
            Self::Device { index, .. } => Some(*index),
        }
    }

    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Empty => Some(""),
            Self::Unknown => None,
            Self::Device { name, .. } => Some(name),
        }
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Empty)
    }
}
