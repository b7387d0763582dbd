//! Just enough of a BTF reader for field offsets, enum names and tracepoint arities.
//!
//! aya's reader hides struct members, and the others either copy every type or are not permissively licensed.

use bytes::Buf;
use foldhash::HashMap;

const MAGIC: u16 = 0xeb9f;
const HEADER_LENGTH: usize = 24;
/// Bounds the walk through typedefs and anonymous members, so that a damaged file cannot make it endless.
const MAX_DEPTH: usize = 16;

mod kind {
    pub const INT: u32 = 1;
    pub const POINTER: u32 = 2;
    pub const ARRAY: u32 = 3;
    pub const STRUCT: u32 = 4;
    pub const UNION: u32 = 5;
    pub const ENUM: u32 = 6;
    pub const TYPEDEF: u32 = 8;
    pub const VOLATILE: u32 = 9;
    pub const CONST: u32 = 10;
    pub const RESTRICT: u32 = 11;
    pub const FUNCTION: u32 = 12;
    pub const PROTOTYPE: u32 = 13;
    pub const VARIABLE: u32 = 14;
    pub const SECTION: u32 = 15;
    pub const DECLARATION_TAG: u32 = 17;
    pub const TYPE_TAG: u32 = 18;
    pub const ENUM64: u32 = 19;
}

pub struct Btf<'a> {
    types: Vec<Type<'a>>,
    strings: &'a [u8],
    /// The offset of the first string. A module's come after the kernel's.
    first_string: usize,
    /// The structs, enums, typedefs and BPF functions by name. Several types can have the same name.
    named: HashMap<&'a [u8], Vec<usize>>,
}

#[derive(Clone, Copy)]
struct Type<'a> {
    kind: u32,
    has_bitfields: bool,
    /// A size or a type id, depending on the kind.
    size_or_type: u32,
    /// The members, values or parameters.
    items: &'a [u8],
}

impl<'a> Btf<'a> {
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        Self::parse_module(file, 0)
    }

    /// Only the module's enums can be used, since its other types refer to the kernel's.
    pub fn parse_module(file: &'a [u8], kernel_string_bytes: usize) -> Option<Self> {
        let mut header = file.get(..HEADER_LENGTH)?;
        if header.get_u16_ne() != MAGIC {
            return None;
        }
        header.advance(2);
        let body = file.get(header.get_u32_ne() as usize..)?;
        let mut section = || body.get(header.get_u32_ne() as usize..)?.get(..header.get_u32_ne() as usize);
        let (mut rest, strings) = (section()?, section()?);
        let mut btf = Self { types: Vec::new(), strings, first_string: kernel_string_bytes, named: HashMap::default() };
        while !rest.is_empty() {
            let mut head = rest.split_off(..12)?;
            let (name, info, size_or_type) = (head.get_u32_ne(), head.get_u32_ne(), head.get_u32_ne());
            let (kind, count) = (info >> 24 & 0x1f, info as usize & 0xffff);
            let length = match kind {
                kind::INT | kind::VARIABLE | kind::DECLARATION_TAG => 4,
                kind::ARRAY => 12,
                kind::STRUCT | kind::UNION | kind::SECTION | kind::ENUM64 => 12 * count,
                kind::ENUM | kind::PROTOTYPE => 8 * count,
                _ => 0,
            };
            let is_indexed = match kind {
                kind::FUNCTION => btf.string_starts_with(name, b"bpf_"),
                _ => matches!(kind, kind::STRUCT | kind::ENUM | kind::TYPEDEF),
            };
            if name != 0 && name as usize >= kernel_string_bytes && is_indexed {
                btf.named.entry(btf.string(name)?).or_default().push(btf.types.len());
            }
            let items = rest.split_off(..length)?;
            btf.types.push(Type { kind, has_bitfields: info >> 31 == 1, size_or_type, items });
        }
        Some(btf)
    }

    pub fn string_bytes(&self) -> usize {
        self.strings.len()
    }

    /// The offset in bits of a path such as `net.ns.inum` or `nf_conn.tuplehash.1.tuple`.
    pub fn bit_offset(&self, path: &str) -> Option<u32> {
        let (name, fields) = path.split_once('.')?;
        self.named(name, kind::STRUCT).find_map(|root| {
            let descend = |(parent, base): (Type<'a>, u32), field: &str| {
                let (child, offset) = match field.parse::<u32>() {
                    Ok(index) => self.element(parent, index)?,
                    Err(_) => self.member(parent, field, 0)?,
                };
                Some((child, base.checked_add(offset)?))
            };
            fields.split('.').try_fold((root, 0), descend).map(|(_, offset)| offset)
        })
    }

    pub fn enumerators(&self, name: &str) -> impl Iterator<Item = (u32, &'a str)> {
        self.named(name, kind::ENUM).flat_map(|found| found.items.chunks_exact(8)).filter_map(|mut item| {
            let name = str::from_utf8(self.string(item.get_u32_ne())?).ok()?;
            Some((item.get_u32_ne(), name))
        })
    }

    /// How many arguments a raw tracepoint has.
    pub fn tracepoint_arity(&self, name: &str) -> Option<usize> {
        let alias = self.named(&format!("btf_trace_{name}"), kind::TYPEDEF).next()?;
        let pointer = self.resolve(alias.size_or_type).filter(|pointer| pointer.kind == kind::POINTER)?;
        let prototype = self.resolve(pointer.size_or_type).filter(|prototype| prototype.kind == kind::PROTOTYPE)?;
        // The first parameter is the program itself.
        (prototype.items.len() / 8).checked_sub(1)
    }

    pub fn struct_id(&self, name: &str) -> Option<u32> {
        self.id(name, kind::STRUCT)
    }

    pub fn function_id(&self, name: &str) -> Option<u32> {
        self.id(name, kind::FUNCTION)
    }

    fn id(&self, name: &str, kind: u32) -> Option<u32> {
        let index = self.named.get(name.as_bytes())?.iter().find(|&&index| self.types[index].kind == kind)?;
        u32::try_from(index + 1).ok()
    }

    fn string_starts_with(&self, offset: u32, start: &[u8]) -> bool {
        let rest = (offset as usize).checked_sub(self.first_string).and_then(|offset| self.strings.get(offset..));
        rest.is_some_and(|rest| rest.starts_with(start))
    }

    fn named(&self, name: &str, kind: u32) -> impl Iterator<Item = Type<'a>> + use<'_, 'a> {
        let indices = self.named.get(name.as_bytes()).into_iter().flatten();
        indices.map(|&index| self.types[index]).filter(move |found| found.kind == kind)
    }

    fn string(&self, offset: u32) -> Option<&'a [u8]> {
        self.strings.get((offset as usize).checked_sub(self.first_string)?..)?.split(|&byte| byte == 0).next()
    }

    /// The type behind any typedefs and qualifiers.
    fn resolve(&self, mut id: u32) -> Option<Type<'a>> {
        for _ in 0..MAX_DEPTH {
            let found = *self.types.get((id as usize).checked_sub(1)?)?;
            match found.kind {
                kind::TYPEDEF | kind::VOLATILE | kind::CONST | kind::RESTRICT | kind::TYPE_TAG => {
                    id = found.size_or_type
                }
                _ => return Some(found),
            }
        }
        None
    }

    fn member(&self, parent: Type<'a>, name: &str, depth: usize) -> Option<(Type<'a>, u32)> {
        if !matches!(parent.kind, kind::STRUCT | kind::UNION) || depth > MAX_DEPTH {
            return None;
        }
        parent.items.chunks_exact(12).find_map(|mut item| {
            let (own_name, member) = (self.string(item.get_u32_ne())?, self.resolve(item.get_u32_ne())?);
            let offset = item.get_u32_ne() & if parent.has_bitfields { 0xff_ffff } else { u32::MAX };
            if own_name.is_empty() {
                let (inner, within) = self.member(member, name, depth + 1)?;
                Some((inner, offset.checked_add(within)?))
            } else {
                (own_name == name.as_bytes()).then_some((member, offset))
            }
        })
    }

    /// An element of an array of structs.
    fn element(&self, mut array: Type<'a>, index: u32) -> Option<(Type<'a>, u32)> {
        if array.kind != kind::ARRAY {
            return None;
        }
        let element = self.resolve(array.items.get_u32_ne()).filter(|element| element.kind == kind::STRUCT)?;
        Some((element, element.size_or_type.checked_mul(index)?.checked_mul(8)?))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `struct pair { int a; union { int b; int c:3; }; }; struct outer { int a; pair_t pairs[2]; }; enum why { LOST = 7 }`
    fn sample() -> Vec<u8> {
        let strings = b"\0int\0a\0b\0c\0pair\0pair_t\0outer\0pairs\0why\0LOST\0";
        let name = |text: &str| {
            let needle = format!("\0{text}\0");
            strings.windows(needle.len()).position(|window| window == needle.as_bytes()).unwrap() as u32 + 1
        };
        let types: Vec<u32> = [
            &[name("int"), kind::INT << 24, 4, 32][..],
            &[0, 1 << 31 | kind::UNION << 24 | 2, 4, name("b"), 1, 0, name("c"), 1, 3 << 24 | 5],
            &[name("pair"), kind::STRUCT << 24 | 2, 8, name("a"), 1, 0, 0, 2, 32],
            &[name("pair_t"), kind::TYPEDEF << 24, 3],
            &[0, kind::ARRAY << 24, 0, 4, 1, 2],
            &[name("outer"), kind::STRUCT << 24 | 2, 20, name("a"), 1, 0, name("pairs"), 5, 32],
            &[name("why"), kind::ENUM << 24 | 1, 4, name("LOST"), 7],
        ]
        .concat();
        let length = types.len() as u32 * 4;
        let header = [u32::from(MAGIC) | 1 << 16, 24, 0, length, length, strings.len() as u32];
        [bytemuck::cast_slice(&header), bytemuck::cast_slice(&types), &strings[..]].concat()
    }

    #[test]
    fn finds_fields_through_typedefs_arrays_unions_and_bitfields() {
        let file = sample();
        let btf = Btf::parse(&file).unwrap();
        assert_eq!(btf.bit_offset("pair.b"), Some(32));
        assert_eq!(btf.bit_offset("outer.pairs.1.c"), Some(32 + 64 + 32 + 5));
        assert_eq!(btf.bit_offset("outer.b"), None);
        assert_eq!(btf.enumerators("why").collect::<Vec<_>>(), [(7, "LOST")]);
    }

    #[test]
    fn a_modules_names_come_after_the_kernels() {
        let types = [100, kind::STRUCT << 24, 0, 1000, kind::ENUM << 24 | 2, 4, 1004, 7, 200, 8];
        let header = [u32::from(MAGIC) | 1 << 16, 24, 0, 40, 40, 9];
        let file = [bytemuck::cast_slice(&header), bytemuck::cast_slice(&types), &b"why\0LOST\0"[..]].concat();
        assert_eq!(Btf::parse_module(&file, 1000).unwrap().enumerators("why").collect::<Vec<_>>(), [(7, "LOST")]);
    }

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn a_cut_file_is_refused(length in 0..sample().len()) {
            prop_assert!(Btf::parse(&sample()[..length]).is_none());
        }

        #[test]
        fn damage_never_invents_a_field(at in 0..sample().len(), byte: u8) {
            let mut file = sample();
            file[at] = byte;
            if let Some(btf) = Btf::parse(&file) {
                prop_assert_eq!(btf.bit_offset("outer.pairs.1.missing"), None);
                prop_assert_eq!(btf.tracepoint_arity("missing"), None);
            }
        }
    }
}
