//! What the kernel programs and user space share: events, map entries, and the logic that can be tested on a host.
#![no_std]

pub mod counter;
pub mod event;
pub mod headers;
pub mod layout;
pub mod parse;
pub mod settings;
