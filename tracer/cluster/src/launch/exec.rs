//! Commands in a pod. Their output comes over exec, and never lands in the pod's log.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    api::{AttachParams, AttachedProcess},
};
use podpath_model::{Endpoint, spec::Briefing};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::{mpsc, oneshot, watch},
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{errors, manifest};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
const MAX_TEXT_BYTES: usize = 64 << 10;
/// The slowest upload that is waited for.
const MIN_BYTES_PER_SECOND: usize = 20_000;
const CONNECTION_BROKE: &str = "the connection broke";

/// The container of a running pod.
#[derive(Clone)]
pub struct Container {
    pub pods: Api<Pod>,
    pub pod_name: String,
    /// How long the node gets to start a command.
    pub timeout: Duration,
}

/// podpath, running in a pod.
pub struct RemoteProcess {
    pub stdout: Box<dyn AsyncRead + Send + Unpin>,
    /// Sending on this, or dropping it, asks podpath to stop.
    pub stop: oneshot::Sender<()>,
    /// The last line on its stderr, once it has ended.
    pub last_message: JoinHandle<String>,
}

/// podpath, reading and writing lines in a pod. It ends when this is dropped.
pub struct Conversation {
    /// Each text is one line, without its end.
    pub input: mpsc::UnboundedSender<String>,
    pub output: Box<dyn AsyncRead + Send + Unpin>,
    pub last_message: JoinHandle<String>,
}

/// The last line on podpath's stderr, once it has ended.
async fn last_message(mut process: AttachedProcess) -> String {
    let stderr = read_text(process.stderr()).await;
    // Dropping the process would cut its stdout off.
    let _ = process.join().await;
    stderr.lines().last().unwrap_or(CONNECTION_BROKE).trim_start_matches("podpath: ").to_owned()
}

/// Reads a stream to its end. Of a long text, only the end is kept.
async fn read_text(stream: Option<impl AsyncRead + Unpin>) -> String {
    let Some(mut stream) = stream else { return String::new() };
    let mut bytes = Vec::new();
    while stream.read_buf(&mut bytes).await.is_ok_and(|length| length > 0) {
        bytes.drain(..bytes.len().saturating_sub(MAX_TEXT_BYTES));
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Container {
    async fn exec(&self, script: &str, arguments: &[String]) -> Result<AttachedProcess> {
        let mut command = vec!["sh", "-c", script, "podpath"];
        command.extend(arguments.iter().map(String::as_str));
        let options = AttachParams::default()
            .container(manifest::CONTAINER)
            .stdin(true)
            .max_stdin_buf_size(1 << 16)
            .max_stdout_buf_size(1 << 18);
        match timeout(self.timeout, self.pods.exec(&self.pod_name, command, &options)).await {
            Ok(started) => started.map_err(errors::explain_exec),
            Err(_) => bail!("the node's kubelet does not answer the API server"),
        }
    }

    /// Runs a script to its end, and returns what it prints.
    pub async fn run(&self, script: &str, input: &[u8]) -> Result<String> {
        let limit = self.timeout + Duration::from_secs((input.len() / MIN_BYTES_PER_SECOND) as u64);
        let mut process = self.exec(script, &[]).await?;
        let mut stdin = process.stdin().context("exec gave no input")?;
        let status = process.take_status().context("exec gave no status")?;
        let stdout = read_text(process.stdout());
        let stderr = read_text(process.stderr());
        let all = async { tokio::join!(stdin.write_all(input), stdout, stderr, status) };
        let (_, stdout, stderr, status) =
            timeout(limit, all).await.map_err(|_| anyhow!("the node stopped answering"))?;

        let status = status.unwrap_or_default();
        if status.status.as_deref() == Some("Success") {
            return Ok(stdout);
        }
        let reason = match stderr.trim() {
            "" => status.message.as_deref().unwrap_or(CONNECTION_BROKE),
            message => message,
        };
        bail!("a command in the pod failed: {reason}")
    }

    /// podpath gets the briefing, and each later one.
    pub async fn start_podpath(
        &self,
        arguments: &[String],
        mut briefing: watch::Receiver<Briefing>,
    ) -> Result<RemoteProcess> {
        let mut process = self.exec(manifest::RELAY_SCRIPT, &[&["--briefed".to_owned()], arguments].concat()).await?;
        let mut stdin = process.stdin().context("exec gave no input")?;
        let stdout = Box::new(process.stdout().context("exec gave no output")?);
        let (stop, mut stop_requested) = oneshot::channel();
        tokio::spawn(async move {
            loop {
                let line = serde_json::to_string(&*briefing.borrow_and_update())? + "\n";
                stdin.write_all(line.as_bytes()).await?;
                tokio::select! {
                    Ok(()) = briefing.changed() => {}
                    // Older API servers cannot pass the end of the input on.
                    _ = &mut stop_requested => return stdin.write_all(b"stop\n").await,
                }
            }
        });
        Ok(RemoteProcess { stdout, stop, last_message: tokio::spawn(last_message(process)) })
    }

    /// The conversation carries heartbeats for as long as it lasts.
    pub async fn converse(&self, arguments: &[String]) -> Result<Conversation> {
        let mut process = self.exec(manifest::CONVERSATION_SCRIPT, arguments).await?;
        let mut stdin = process.stdin().context("exec gave no input")?;
        let output = Box::new(process.stdout().context("exec gave no output")?);
        let (input, mut lines) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Some(line) = timeout(HEARTBEAT_INTERVAL, lines.recv()).await.unwrap_or(Some(String::new())) {
                stdin.write_all((line + "\n").as_bytes()).await?;
            }
            std::io::Result::Ok(())
        });
        Ok(Conversation { input, output, last_message: tokio::spawn(last_message(process)) })
    }

    /// A TCP connection from the node. The process that relays it must be kept for as long as it is used.
    pub async fn connect(
        &self,
        server: Endpoint,
    ) -> Result<(impl AsyncRead + AsyncWrite + Unpin + use<>, AttachedProcess)> {
        let mut process = self.exec(manifest::RELAY_SCRIPT, &["relay".to_owned(), server.to_string()]).await?;
        let stdout = process.stdout().context("exec gave no output")?;
        let stdin = process.stdin().context("exec gave no input")?;
        Ok((tokio::io::join(stdout, stdin), process))
    }

    /// Keeps the container's watchdog from ending it, for as long as this future is polled.
    ///
    /// The heartbeats have a connection of their own, so they go on while the pod waits for other nodes, and while its
    /// output is held back. The connection is made late, since most runs are over by then, and again if it breaks.
    pub async fn keep_alive(self) {
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            if let Err(error) = self.send_heartbeats().await {
                log::debug!("sending heartbeats to {}: {error:#}", self.pod_name);
            }
        }
    }

    async fn send_heartbeats(&self) -> Result<()> {
        let mut process = self.exec(manifest::HEARTBEAT_SCRIPT, &[]).await?;
        let mut stdin = process.stdin().context("exec gave no input")?;
        let mut ended = std::pin::pin!(process.join());
        loop {
            stdin.write_all(b"\n").await?;
            if let Ok(result) = timeout(HEARTBEAT_INTERVAL, &mut ended).await {
                return Ok(result?);
            }
        }
    }
}
