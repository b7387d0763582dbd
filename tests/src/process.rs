use std::process::{Child, Command};

use anyhow::Result;

use crate::namespace::Namespace;

/// A process in one of the lab's namespaces, which is killed when this is dropped.
pub struct Process(Child);

impl Process {
    pub fn start(netns: &str, command: &mut Command) -> Result<Self> {
        Namespace(netns).enter(|| Ok(Self(command.spawn()?)))
    }

    /// A process that only sleeps, like a pod's pause container.
    pub fn pause(netns: &str) -> Result<Self> {
        Self::start(netns, Command::new("sleep").arg("600"))
    }

    pub fn has_ended(&mut self) -> Result<bool> {
        Ok(self.0.try_wait()?.is_some())
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
