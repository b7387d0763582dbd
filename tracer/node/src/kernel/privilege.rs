use std::fs;

/// Whether the process may enter namespaces and read their firewalls. The same capabilities cover BPF.
pub fn is_privileged() -> bool {
    const CAP_NET_ADMIN: u64 = 1 << 12;
    const CAP_SYS_ADMIN: u64 = 1 << 21;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    // Without /proc there is no telling, and the first real refusal will say so.
    effective.is_none_or(|held| held & CAP_NET_ADMIN != 0 && held & CAP_SYS_ADMIN != 0)
}
