#[path = "../../tracer-ebpf/compile.rs"]
mod compile;

use std::{env, error::Error, fs, path::Path};

use object::{
    build::elf::{Builder, SectionData},
    elf::SHT_STRTAB,
};

fn main() -> Result<(), Box<dyn Error>> {
    let programs = fs::read(compile::programs("podpath-ebpf", "../../tracer-ebpf"))?;
    fs::write(Path::new(&env::var("OUT_DIR")?).join("programs.o"), without_dwarf(&programs)?)?;
    Ok(())
}

/// The linker needs DWARF to make BTF, but the loader does not, and it is three quarters of the object.
fn without_dwarf(object: &[u8]) -> object::build::Result<Vec<u8>> {
    let mut elf = Builder::read(object)?;
    for section in &mut elf.sections {
        section.delete = section.name.starts_with(b".debug_") || section.name.starts_with(b".rel.debug_");
    }
    // LLVM keeps section names in the symbols' string table, but the writer wants a table of their own.
    let section_names = elf.sections.add();
    section_names.name = ".shstrtab".into();
    section_names.sh_type = SHT_STRTAB;
    section_names.data = SectionData::SectionString;

    let mut stripped = Vec::new();
    elf.write(&mut stripped)?;
    Ok(stripped)
}
