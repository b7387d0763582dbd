//! The static binaries that the plugin's archive has for the nodes.

use std::{collections::BTreeMap, env, fs, io::Write, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, write::GzEncoder};
use object::Object;
use tokio::sync::Mutex;

/// Each is compressed once, however many nodes need it.
#[derive(Default)]
pub struct Binaries(Mutex<BTreeMap<String, Arc<[u8]>>>);

impl Binaries {
    /// `machine` is what `uname -m` prints on the node.
    pub async fn gzipped(&self, machine: &str) -> Result<Arc<[u8]>> {
        ensure!(
            ["x86_64", "aarch64"].contains(&machine),
            "podpath runs on x86_64 and aarch64, and the node is {machine:.20}"
        );
        let mut known = self.0.lock().await;
        if let Some(gzipped) = known.get(machine) {
            return Ok(gzipped.clone());
        }
        let owned = machine.to_owned();
        let gzipped = tokio::task::spawn_blocking(move || compress(&owned)).await??;
        known.insert(machine.to_owned(), gzipped.clone());
        Ok(gzipped)
    }
}

fn compress(machine: &str) -> Result<Arc<[u8]>> {
    let path = path_for(machine)?;
    let binary = fs::read(&path).with_context(|| {
        format!(
            "the node needs the static binary {}, which is in the archives that `cargo xtask dist` builds",
            path.display()
        )
    })?;
    let mut gzip = GzEncoder::new(Vec::new(), Compression::new(3));
    gzip.write_all(&binary)?;
    Ok(gzip.finish()?.into())
}

/// The running binary, if it can run on such a node; otherwise the one that lies beside it.
fn path_for(machine: &str) -> Result<PathBuf> {
    // On macOS this can be the link that kubectl found, and the other binaries lie beside its target.
    let own = env::current_exe()?.canonicalize()?;
    let is_static =
        |bytes: Vec<u8>| object::File::parse(&*bytes).is_ok_and(|file| file.section_by_name(".interp").is_none());
    if cfg!(target_os = "linux") && machine == env::consts::ARCH && fs::read(&own).is_ok_and(is_static) {
        return Ok(own);
    }
    Ok(own.with_file_name(format!("podpath-{machine}")))
}
