//! The kernel's function names.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    sync::LazyLock,
};

const KALLSYMS: &str = "/proc/kallsyms";

static SYMBOLS: LazyLock<Symbols> = LazyLock::new(|| {
    let file = File::open(KALLSYMS).inspect_err(|error| log::debug!("cannot read {KALLSYMS}: {error}"));
    file.map(|file| Symbols::parse(BufReader::new(file))).unwrap_or_default()
});

#[derive(Default)]
pub struct Symbols {
    /// Each function's address and its range in `names`, sorted by address.
    functions: Vec<(u64, u32, u32)>,
    names: String,
}

impl Symbols {
    /// Reads the symbols on first use, which takes tens of milliseconds.
    pub fn get() -> &'static Self {
        &SYMBOLS
    }

    /// False when `kernel.kptr_restrict` zeroes the addresses.
    pub fn addresses_are_visible() -> bool {
        let Ok(file) = File::open(KALLSYMS) else { return false };
        let mut lines = BufReader::new(file).lines().map_while(Result::ok);
        lines.find_map(|line| function(&line).map(|(address, _)| address != 0)).unwrap_or(false)
    }

    fn parse(mut file: impl BufRead) -> Self {
        let mut symbols = Self::default();
        let mut line = String::new();
        while file.read_line(&mut line).is_ok_and(|length| length > 0) {
            if let Some((address, name)) = function(&line) {
                let start = symbols.names.len() as u32;
                symbols.names.push_str(name);
                symbols.functions.push((address, start, symbols.names.len() as u32));
            }
            line.clear();
        }
        symbols.functions.sort_unstable();
        symbols
    }

    fn name(&self, &(_, start, end): &(u64, u32, u32)) -> &str {
        &self.names[start as usize..end as usize]
    }

    /// The function that a return address lies in.
    pub fn function_at(&self, address: u64) -> Option<&str> {
        let next = self.functions.partition_point(|&(start, ..)| start < address);
        let found = self.functions.get(next.checked_sub(1)?).filter(|(start, ..)| *start != 0)?;
        // An address further than this from any symbol is in a module that was loaded after the symbols were read.
        (address - found.0 < 1 << 17).then(|| self.name(found))
    }

    /// True if the kernel's symbols could not be read.
    pub fn is_empty(&self) -> bool {
        self.functions.is_empty()
    }

    pub fn has_function(&self, name: &str) -> bool {
        self.functions.iter().any(|found| self.name(found) == name)
    }
}

/// The name loses suffixes such as `.cold` and `.constprop.0`, which the compiler adds.
fn function(line: &str) -> Option<(u64, &str)> {
    let mut words = line.split_ascii_whitespace();
    let (address, kind, name) = (words.next()?, words.next()?, words.next()?);
    let is_function = matches!(kind, "t" | "T") && !name.starts_with("__pfx_");
    is_function.then_some((u64::from_str_radix(address, 16).ok()?, name.split('.').next()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_the_function_around_an_address() {
        let listing = "ffff2000 t ip_rcv_finish_core.constprop.0\nffff1000 T ip_rcv\nffff2100 r data\n\
                       ffff3000 t vxlan_rcv\t[vxlan]\n";
        let symbols = Symbols::parse(listing.as_bytes());
        assert_eq!(symbols.function_at(0xffff_2180), Some("ip_rcv_finish_core"));
        assert_eq!(symbols.function_at(0xffff_2000), Some("ip_rcv"), "a call can be a function's last instruction");
        assert_eq!(symbols.function_at(0xffff_3010), Some("vxlan_rcv"));
        assert_eq!(symbols.function_at(0x10), None);
    }

    #[test]
    fn hidden_addresses_name_nothing() {
        let symbols = Symbols::parse("00000000 T ip_rcv\n".as_bytes());
        assert_eq!(symbols.function_at(0x40), None);
        assert!(symbols.has_function("ip_rcv"));
    }
}
