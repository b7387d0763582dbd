//! What this kernel offers, found without loading anything.

use std::{fs, path::Path};

use podpath_model::Feature;

use super::{btf::Btf, error::BTF_PATH};
use crate::kernel::Symbols;

pub(super) fn has_kprobes() -> bool {
    Path::new("/sys/bus/event_source/devices/kprobe").exists()
}

pub(super) fn has_tcx(btf: &Btf) -> bool {
    btf.enumerators("bpf_attach_type").any(|(_, name)| name == "BPF_TCX_INGRESS")
}

pub(super) fn has_drop_reasons(btf: &Btf) -> bool {
    btf.tracepoint_arity("kfree_skb").is_some_and(|arity| arity > 2)
}

pub fn features() -> Vec<Feature> {
    let file = fs::read(BTF_PATH).unwrap_or_default();
    let btf = Btf::parse(&file);
    let is_locked_down =
        fs::read_to_string("/sys/kernel/security/lockdown").is_ok_and(|modes| modes.contains("[confidentiality]"));
    let features = [
        ("BTF", btf.is_some(), "tracing at all"),
        ("kernel reads", !is_locked_down, "tracing at all; lockdown can forbid them"),
        ("drop reasons", btf.as_ref().is_some_and(has_drop_reasons), "why each packet is dropped"),
        ("kernel symbols", Symbols::addresses_are_visible(), "where each packet is dropped"),
        ("kprobes", has_kprobes(), "routing rules, netfilter verdicts and VXLAN calls"),
        ("tcx", btf.as_ref().is_some_and(has_tcx), "tc programs; tracepoints are used instead"),
    ];
    features.map(|(name, available, needed_for)| Feature { name, available, needed_for }).into()
}
