//! Commands in the pod. Their output comes over exec, and never lands in the pod's log.

use std::{io::Read, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use kube::api::{AttachParams, AttachedProcess};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    sync::watch,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::io::SyncIoBridge;

use super::{AgentPod, RUNTIME, manifest, refusal};

const HEARTBEAT: Duration = Duration::from_secs(5);
const MAX_TEXT_BYTES: usize = 64 << 10;
/// The slowest upload that is waited for.
const MIN_BYTES_PER_SECOND: usize = 20_000;

/// Its end, if it is long.
async fn text(stream: Option<impl AsyncRead + Unpin>) -> String {
    let (Some(mut stream), mut bytes) = (stream, Vec::new()) else { return String::new() };
    while stream.read_buf(&mut bytes).await.is_ok_and(|length| length > 0) {
        bytes.drain(..bytes.len().saturating_sub(MAX_TEXT_BYTES));
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

impl AgentPod {
    async fn exec(&self, script: &str, arguments: &[String]) -> Result<AttachedProcess> {
        let command = ["sh", "-c", script, "podpath"].into_iter().chain(arguments.iter().map(String::as_str));
        let options = AttachParams::default()
            .container("podpath")
            .stdin(true)
            .max_stdin_buf_size(1 << 16)
            .max_stdout_buf_size(1 << 18);
        let started =
            timeout(self.launcher.patience, self.launcher.pods.exec(&self.name, command.collect::<Vec<_>>(), &options))
                .await;
        started.map_err(|_| anyhow!("the node's kubelet does not answer the API server"))?.map_err(refusal::of_exec)
    }

    /// Returns what it prints.
    pub(super) fn run(&self, script: &str, input: &[u8]) -> Result<String> {
        let limit = self.launcher.patience + Duration::from_secs((input.len() / MIN_BYTES_PER_SECOND) as u64);
        RUNTIME.block_on(async {
            let mut process = self.exec(script, &[]).await?;
            let (mut stdin, status) = process.stdin().zip(process.take_status()).context("exec gave no input")?;
            let (stdout, stderr) = (text(process.stdout()), text(process.stderr()));
            let all = async { tokio::join!(stdin.write_all(input), stdout, stderr, status) };
            let (_, stdout, stderr, status) =
                timeout(limit, all).await.map_err(|_| anyhow!("the node stopped answering"))?;
            let why = || Some(stderr.trim().to_owned()).filter(|text| !text.is_empty()).or(status.clone()?.message);
            ensure!(
                status.as_ref().is_some_and(|status| status.status.as_deref() == Some("Success")),
                "a command in the pod failed: {}",
                why().unwrap_or("the connection broke".to_owned())
            );
            Ok(stdout)
        })
    }

    /// Returns its stdout, and its last words on stderr. It is asked to stop when `stop` changes or its sender goes.
    pub fn podpath(
        &self,
        arguments: &[String],
        mut stop: watch::Receiver<()>,
    ) -> Result<(impl Read + Send + use<>, JoinHandle<String>)> {
        let mut process = RUNTIME.block_on(self.exec(manifest::RUN_SCRIPT, arguments))?;
        let (mut stdin, stdout) = process.stdin().zip(process.stdout()).context("exec gave no input")?;
        RUNTIME.spawn(async move {
            loop {
                tokio::select! {
                    () = sleep(HEARTBEAT) => stdin.write_all(b"\n").await?,
                    _ = stop.changed() => return stdin.write_all(b"stop\n").await,
                }
            }
        });
        let complaint = RUNTIME.spawn(async move {
            let notices = text(process.stderr()).await;
            // Dropping it would cut its output off.
            let _ = process.join().await;
            notices.lines().last().unwrap_or("the connection broke").trim_start_matches("podpath: ").to_owned()
        });
        Ok((SyncIoBridge::new_with_handle(stdout, RUNTIME.handle().clone()), complaint))
    }
}
