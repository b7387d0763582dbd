//! What the kernel programs and user space share: events, map entries, and the logic that can be tested on a host.
#![no_std]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch))]

pub mod counter;
pub mod event;
pub mod glance;
pub mod headers;
pub mod key;
pub mod layout;
pub mod parse;
pub mod settings;
pub mod table;
