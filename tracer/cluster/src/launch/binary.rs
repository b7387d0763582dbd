//! The static binaries that the plugin's archive has for the nodes.

use std::{
    collections::BTreeMap,
    env, fs,
    io::Write,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};
use object::Object;

#[derive(Default)]
pub struct Binaries(Mutex<BTreeMap<String, Arc<[u8]>>>);

impl Binaries {
    /// With gzip. `machine` is what `uname -m` prints on the node.
    pub fn packed(&self, machine: &str) -> Result<Arc<[u8]>> {
        let mut known = self.0.lock().expect("no holder panics");
        if let Some(packed) = known.get(machine) {
            return Ok(packed.clone());
        }
        anyhow::ensure!(
            ["x86_64", "aarch64"].contains(&machine),
            "podpath runs on x86_64 and aarch64, and the node is {machine:.20}"
        );
        let own = env::current_exe()?;
        let is_static =
            |bytes: Vec<u8>| object::File::parse(&*bytes).is_ok_and(|file| file.section_by_name(".interp").is_none());
        let is_fit = machine == env::consts::ARCH && fs::read(&own).is_ok_and(is_static);
        let path = if is_fit { own } else { own.with_file_name(format!("podpath-{machine}")) };
        let missing = || {
            format!(
                "the node needs the static binary {}, which is in the archives that `cargo xtask dist` builds",
                path.display()
            )
        };
        let mut gzip = GzEncoder::new(Vec::new(), Compression::new(3));
        gzip.write_all(&fs::read(&path).with_context(missing)?)?;
        Ok(known.entry(machine.to_owned()).or_insert(gzip.finish()?.into()).clone())
    }
}
