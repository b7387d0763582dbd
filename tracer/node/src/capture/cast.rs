//! Links the programs to `bpf_rdonly_cast`, with which they load the kernel's memory without calling a helper.

use podpath_ebpf::layout::CAST_PLACEHOLDER;

use super::btf::Btf;

const CALL: u64 = 0x85;
/// `BPF_PSEUDO_KFUNC_CALL`, in an instruction's source register.
const OF_KERNEL_FUNCTION: u64 = 2 << 12;
const PLACEHOLDER_CALL: u64 = (CAST_PLACEHOLDER as u64) << 32 | CALL;

#[derive(Clone, Copy)]
pub struct Cast {
    function: u32,
    /// Any struct would do that starts with an integer of eight bytes.
    pub struct_id: u32,
}

impl Cast {
    /// Linux has had it since 6.2.
    pub fn find(btf: &Btf) -> Option<Self> {
        Some(Self { function: btf.function_id("bpf_rdonly_cast")?, struct_id: btf.struct_id("timespec64")? })
    }

    /// The object with its calls linked. It is held as words, since aya needs it aligned.
    pub fn link(self, object: &[u8]) -> Vec<u64> {
        let mut words: Vec<u64> = bytemuck::pod_collect_to_vec(object);
        for call in words.iter_mut().filter(|word| **word == PLACEHOLDER_CALL) {
            *call = u64::from(self.function) << 32 | OF_KERNEL_FUNCTION | CALL;
        }
        words
    }
}

#[cfg(test)]
mod tests {
    use object::{Object, ObjectSection, SectionKind};

    use super::{super::PROGRAMS, *};

    #[test]
    fn every_placeholder_is_linked_and_only_code_changes() {
        let linked = Cast { function: 7, struct_id: 1 }.link(PROGRAMS);
        let [before, after] = [PROGRAMS, bytemuck::cast_slice(&linked)].map(|file| object::File::parse(file).unwrap());
        let placeholders = |code: &[u8]| code.chunks(8).filter(|word| **word == PLACEHOLDER_CALL.to_le_bytes()).count();
        let mut found = 0;
        for (old, new) in before.sections().zip(after.sections()) {
            let (is_code, old, new) = (old.kind() == SectionKind::Text, old.data().unwrap(), new.data().unwrap());
            found += placeholders(old);
            assert!(if is_code { placeholders(new) == 0 } else { old == new });
        }
        assert!(found > 0);
    }
}
