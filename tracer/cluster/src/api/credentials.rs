//! What podpath proves itself to the API server with.

use std::path::Path;

use anyhow::{Result, anyhow};
use kube::config::{Config, ExecInteractiveMode, KubeConfigOptions, Kubeconfig, KubeconfigError};

/// One set of credentials to try on a node.
pub struct Credentials(Origin);

enum Origin {
    File(Box<Kubeconfig>),
    ServiceAccount(Box<Config>),
}

pub(super) fn read_kubeconfig(path: &Path) -> Result<Kubeconfig> {
    Kubeconfig::read_from(path).map_err(|error| match error {
        KubeconfigError::ReadConfig(error, _) => anyhow!("cannot read {}: {error}", path.display()),
        // The parser's own message can quote a line with a key in it.
        _ => anyhow!("{} is not a valid kubeconfig; `kubectl config view` says where", path.display()),
    })
}

impl Credentials {
    pub fn from_path(path: &Path) -> Result<Self> {
        Ok(Self(Origin::File(read_kubeconfig(path)?.into())))
    }

    /// Those of `$KUBECONFIG`, and then those of the pod's service account.
    pub fn from_environment() -> Vec<Self> {
        let mut found = Vec::new();
        if let Ok(Some(file)) = Kubeconfig::from_env() {
            found.push(Self(Origin::File(file.into())));
        }
        if let Ok(config) = Config::incluster() {
            found.push(Self(Origin::ServiceAccount(config.into())));
        }
        found
    }

    /// Parses a kubeconfig of the node's, whose paths and commands are the node's too.
    ///
    /// `root` is where podpath sees the node's files, and `locate` turns one of the file's paths into one it can open.
    pub fn from_node_file(text: &str, root: &str, locate: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let mut file = Kubeconfig::from_yaml(text).ok()?;
        let relocate = |path: &mut Option<String>| *path = path.as_deref().and_then(&locate);
        for cluster in file.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
            relocate(&mut cluster.certificate_authority);
        }
        for user in file.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
            relocate(&mut user.client_certificate);
            relocate(&mut user.client_key);
            relocate(&mut user.token_file);
            if let Some(exec) = &mut user.exec
                && root != "/"
            {
                let mut arguments = vec![root.to_owned()];
                arguments.extend(exec.command.replace("chroot".to_owned()));
                arguments.extend(exec.args.take().unwrap_or_default());
                exec.args = Some(arguments);
            }
        }
        Some(Self(Origin::File(file.into())))
    }

    pub(super) async fn config(self) -> Result<Config> {
        match self.0 {
            Origin::File(mut file) => {
                // A command that fetches a token must not prompt, since the TUI may have the terminal.
                let commands = file.auth_infos.iter_mut().filter_map(|user| user.auth_info.as_mut()?.exec.as_mut());
                commands.for_each(|command| command.interactive_mode = Some(ExecInteractiveMode::Never));
                Ok(Config::from_custom_kubeconfig(*file, &KubeConfigOptions::default()).await?)
            }
            Origin::ServiceAccount(config) => Ok(*config),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nodes_kubeconfig_uses_the_nodes_files_and_commands() {
        let text = "users: [{name: kubelet, user: {client-key: key.pem, exec: {command: aws, args: [token]}}}]";
        let credentials = Credentials::from_node_file(text, "/host/", |path| Some(format!("/opened/{path}")));
        let Some(Credentials(Origin::File(file))) = credentials else { panic!("it is a kubeconfig") };
        let user = file.auth_infos[0].auth_info.as_ref().unwrap();
        assert_eq!(user.client_key.as_deref(), Some("/opened/key.pem"));
        let exec = user.exec.as_ref().unwrap();
        assert_eq!(exec.command.as_deref(), Some("chroot"));
        assert_eq!(exec.args.as_deref().unwrap(), ["/host/", "aws", "token"]);
    }
}
