//! An OCI archive for both architectures, made without a container engine. It has Debian's static busybox.

use std::{fs, os::unix::fs::symlink, path::Path};

use anyhow::Result;
use serde_json::{Value, json};
use xshell::{Shell, cmd};

use super::{VERSION, sha256};
use crate::{
    debian::{self, Architecture},
    setup,
};

/// `binaries` is the folder with podpath for each architecture. Without it the image is only busybox.
pub fn write(shell: &Shell, archive: &Path, binaries: Option<&Path>, command: &[&str]) -> Result<()> {
    setup::packages(shell, &[("busybox-static", "busybox")])?;
    let (scratch, applets) = (shell.create_temp_dir()?, cmd!(shell, "busybox --list").quiet().read()?);
    let _inside = shell.push_dir(scratch.path());
    let (blobs, pending) = (shell.create_dir("blobs/sha256")?, scratch.path().join("pending"));
    let store = |file: &Path, kind: &str| {
        let (digest, size) = (sha256(shell, file)?, file.metadata()?.len());
        fs::rename(file, blobs.join(&digest))?;
        anyhow::Ok(json!({"mediaType": media_type(kind), "digest": format!("sha256:{digest}"), "size": size}))
    };
    let store_json = |value: Value, kind| {
        shell.write_file(&pending, value.to_string()).map_err(Into::into).and_then(|()| store(&pending, kind))
    };
    let mut manifests = Vec::new();
    for architecture in Architecture::ALL {
        let (tree, root) = (
            debian::tree(shell, ("busybox", "bookworm"), architecture, &["busybox-static"])?,
            shell.create_dir(architecture.platform())?,
        );
        cmd!(shell, "mkdir -p {root}/bin {root}/licenses").quiet().run()?;
        cmd!(shell, "mkdir -m 1777 {root}/tmp").quiet().run()?;
        shell.copy_file(tree.join("bin/busybox"), root.join("bin"))?;
        shell.copy_file(tree.join("usr/share/doc/busybox-static/copyright"), root.join("licenses/busybox"))?;
        applets
            .lines()
            .filter(|name| *name != "busybox")
            .try_for_each(|name| symlink("busybox", root.join("bin").join(name)))?;
        if let Some(binaries) = binaries {
            shell.copy_file(binaries.join(format!("podpath-{architecture}")), root.join("bin/podpath"))?;
            shell.write_file(root.join("licenses/podpath"), include_str!("../../../LICENSE-MIT"))?;
        }
        cmd!(shell, "tar --create --owner=0 --group=0 --sort=name --mtime=@0 --file {pending} --directory {root} .")
            .quiet()
            .run()?;
        let unpacked = format!("sha256:{}", sha256(shell, &pending)?);
        cmd!(shell, "gzip --no-name {pending}").quiet().run()?;
        let layer = store(&pending.with_extension("gz"), "layer.v1.tar+gzip")?;
        let platform = json!({"os": "linux", "architecture": architecture.platform()});
        let mut config = platform.clone();
        config["config"] = json!({"Env": ["PATH=/bin"], "Cmd": command});
        config["rootfs"] = json!({"type": "layers", "diff_ids": [unpacked]});
        let config = store_json(config, "config.v1+json")?;
        let manifest =
            json!({"schemaVersion": 2, "mediaType": media_type(MANIFEST), "config": config, "layers": [layer]});
        manifests.push_mut(store_json(manifest, MANIFEST)?)["platform"] = platform;
    }
    let index =
        |manifests: Vec<Value>| json!({"schemaVersion": 2, "mediaType": media_type(INDEX), "manifests": manifests});
    let mut image = store_json(index(manifests), INDEX)?;
    image["annotations"] = json!({"org.opencontainers.image.ref.name": VERSION});
    shell.write_file("index.json", index(vec![image]).to_string())?;
    shell.write_file("oci-layout", json!({"imageLayoutVersion": "1.0.0"}).to_string())?;
    Ok(cmd!(shell, "tar --create --owner=0 --group=0 --file {archive} oci-layout index.json blobs").quiet().run()?)
}

const MANIFEST: &str = "manifest.v1+json";
const INDEX: &str = "index.v1+json";

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}
