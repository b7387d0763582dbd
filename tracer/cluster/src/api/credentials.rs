//! What podpath proves itself to the API server with.

use anyhow::Result;
use kube::config::{Config, ExecInteractiveMode, KubeConfigOptions, Kubeconfig};

pub enum Credentials {
    File(Box<Kubeconfig>),
    ServiceAccount(Box<Config>),
}

impl Credentials {
    pub async fn config(self) -> Result<Config> {
        Ok(match self {
            Self::File(mut file) => {
                // The terminal is the TUI's.
                let commands = file.auth_infos.iter_mut().filter_map(|user| user.auth_info.as_mut()?.exec.as_mut());
                commands.for_each(|command| command.interactive_mode = Some(ExecInteractiveMode::Never));
                Config::from_custom_kubeconfig(*file, &KubeConfigOptions::default()).await?
            }
            Self::ServiceAccount(config) => *config,
        })
    }
}
