//! Which software the node runs, as far as its files tell. Nothing is executed.

use std::{io::Read, path::Path};

use object::{Object, ObjectSection, ReadCache};

use super::Host;

const MAX_FILE_BYTES: u64 = 1 << 20;

pub(super) fn text(host: &Host, path: &Path) -> Option<String> {
    let mut text = String::new();
    host.file(path).ok()?.take(MAX_FILE_BYTES).read_to_string(&mut text).ok().map(|_| text)
}

pub fn os_image(host: &Host) -> Option<String> {
    let release = text(host, Path::new("/etc/os-release"))?;
    Some(release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="))?.trim_matches(['"', '\'']).to_owned())
}

/// systemd's version, from the file name of its private library.
pub fn systemd(host: &Host) -> Option<String> {
    let own = format!("/usr/lib/{}-linux-gnu/systemd", std::env::consts::ARCH);
    let mut files = ["/usr/lib/systemd", "/usr/lib64/systemd", &own].into_iter().flat_map(|folder| host.list(folder));
    files.find_map(|(name, _)| Some(name.to_str()?.strip_prefix("libsystemd-shared-")?.strip_suffix(".so")?.to_owned()))
}

/// The CNI plugins that the runtime uses, with their versions. Nothing else of the CNI configuration is kept.
pub fn cni(host: &Host) -> Option<String> {
    let folder = "/etc/cni/net.d";
    let names = host.list(folder).into_iter().map(|(name, _)| Path::new(folder).join(name));
    let first = names
        .filter(|path| path.extension().is_some_and(|end| end == "conflist" || end == "conf" || end == "json"))
        .min()?;
    let network: serde_json::Value = serde_json::from_str(&text(host, &first)?)
        .inspect_err(|error| log::debug!("cannot parse {first:?}: {error}"))
        .ok()?;
    let plugins = network["plugins"].as_array().map_or(std::slice::from_ref(&network), Vec::as_slice);
    let describe =
        |name: &str| plugin_version(host, name).map_or_else(|| name.to_owned(), |version| format!("{name} {version}"));
    let plugins: Vec<_> = plugins.iter().filter_map(|plugin| plugin["type"].as_str()).map(describe).collect();
    (!plugins.is_empty()).then(|| plugins.join(", "))
}

fn plugin_version(host: &Host, name: &str) -> Option<String> {
    let file = ReadCache::new(host.file(&Path::new("/opt/cni/bin").join(name)).ok()?);
    let program = object::File::parse(&file).ok()?;
    version_in(&String::from_utf8_lossy(program.section_by_name(".go.buildinfo")?.data().ok()?))
}

/// Go's build information has the linker flags, by which most projects set their version, and the main module's version.
fn version_in(build_info: &str) -> Option<String> {
    let from_flags = build_info.split_whitespace().find_map(|word| {
        let (name, value) = word.rsplit_once('=')?;
        name.to_lowercase().ends_with("version").then_some(value.trim_matches(['"', '\'']))
    });
    let from_module = build_info.lines().find_map(|line| line.strip_prefix("mod\t")?.split('\t').nth(1));
    from_flags
        .into_iter()
        .chain(from_module)
        .find(|version| version.contains('.') && version.len() < 64)
        .map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_comes_from_the_linker_or_the_module() {
        let module = |version| format!("path\tx/bridge\nmod\tx\t{version}\t\ndep\ty\tv0.3.0\th1:a=\n");
        let flags = "build\t-ldflags=\"-s -X x/buildversion.BuildVersion=v1.5.1\"\n";
        assert_eq!(version_in(&(module("(devel)") + flags)).unwrap(), "v1.5.1");
        assert_eq!(version_in(&module("v1.9.0")).unwrap(), "v1.9.0");
        assert_eq!(version_in(&module("(devel)")), None);
    }
}
