//! How a node is to be traced, apart from the filter.

#[derive(Clone, Copy, Debug, Default)]
pub struct TraceOptions {
    /// Keep the devices' tracepoints attached.
    pub always_follows: bool,
    /// Send back the packets with which another node's `why` tests a size. Nothing else is ever sent.
    pub echoes: bool,
}

impl TraceOptions {
    /// For the far nodes of a `why`, whose every hop is shown.
    pub const FOR_WHY: Self = Self { always_follows: true, echoes: false };
}
