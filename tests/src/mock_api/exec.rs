//! The pod's `exec` subresource: a WebSocket whose messages start with the number of a stream.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, TryRecvError},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use serde_json::json;
use tungstenite::{Message, WebSocket, handshake::derive_accept_key, protocol::Role};

use super::{Shared, http::Request, simulated, tmp_of};
use crate::{lab, namespace::on_own_thread, podpath};

pub const STDIN: u8 = 0;
pub const STDOUT: u8 = 1;
const STDERR: u8 = 2;
pub const STATUS: u8 = 3;
/// How long a read of the WebSocket keeps the command's output waiting.
const READ_TIMEOUT: Duration = Duration::from_millis(10);
/// `sh -c SCRIPT NAME`. Any further words are podpath's arguments.
const SHELL_WORDS: usize = 4;

pub fn serve(mut stream: TcpStream, request: &Request, pod: &str, shared: &Shared) -> Result<()> {
    let node = shared.lock().pods.get(pod).context("there is no such pod")?.clone();
    let key = request.headers.get("sec-websocket-key").context("it is not a WebSocket")?;
    write!(
        stream,
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Protocol: v4.channel.k8s.io\r\nSec-WebSocket-Accept: {}\r\n\r\n",
        derive_accept_key(key.as_bytes())
    )?;
    let mut socket = WebSocket::from_raw_socket(stream, Role::Server, None);
    let mut words: Vec<_> = request.parameter("command").collect();
    if simulated::is_simulated(&node) {
        return simulated::play(&mut socket, &node, &words);
    }
    if let Some(machine) = shared.lock().machines.get(&node) {
        words.iter_mut().for_each(|word| *word = word.replace("uname -m", &format!("echo {machine}")));
    }
    socket.get_mut().set_read_timeout(Some(READ_TIMEOUT))?;

    let mut child = start(pod, &node, words)?;
    let relayed = relay(&mut socket, &mut child, || shared.lock().pods.contains_key(pod));
    if relayed.is_err() {
        killpg(Pid::from_raw(child.id().try_into()?), Signal::SIGKILL)?;
    }
    let status = json!({"status": if child.wait()?.success() { "Success" } else { "Failure" }});
    relayed?;
    socket.send(Message::binary([&[STATUS], status.to_string().as_bytes()].concat()))?;
    // Closing with input unread would reset the connection, and could lose the output.
    socket.get_mut().set_read_timeout(None)?;
    while socket.read().is_ok() {}
    Ok(())
}

/// Runs the command in the node's network namespace, with the pod's own `/tmp`.
fn start(pod: &str, node: &str, mut words: Vec<String>) -> Result<Child> {
    // A real pod has the node's files at /host.
    if words.len() > SHELL_WORDS {
        words.insert(SHELL_WORDS, format!("--host-root={}", lab::root_of(node).display()));
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    on_own_thread(|| {
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(Some(&tmp_of(pod)), "/tmp", None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
        podpath::spawn_on(node, &mut command)
    })
}

/// Returns once the command has closed its output. It fails if the client leaves or the pod is deleted before that.
fn relay(socket: &mut WebSocket<TcpStream>, child: &mut Child, pod_exists: impl Fn() -> bool) -> Result<()> {
    let mut stdin = child.stdin.take().expect("it is piped");
    let (sender, output) = mpsc::channel();
    forward(STDOUT, child.stdout.take().expect("it is piped"), sender.clone());
    forward(STDERR, child.stderr.take().expect("it is piped"), sender);
    loop {
        ensure!(pod_exists(), "the pod was deleted");
        match output.try_recv() {
            Ok(message) => socket.send(Message::binary(message))?,
            Err(TryRecvError::Disconnected) => return Ok(()),
            Err(TryRecvError::Empty) => match socket.read() {
                // The command may have stopped reading.
                Ok(Message::Binary(bytes)) if bytes.first() == Some(&STDIN) => _ = stdin.write_all(&bytes[1..]),
                Ok(_) => {}
                Err(tungstenite::Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error.into()),
            },
        }
    }
}

fn forward(stream_number: u8, mut pipe: impl Read + Send + 'static, sender: mpsc::Sender<Vec<u8>>) {
    thread::spawn(move || {
        let mut buffer = [0; 1 << 14];
        while let Ok(length @ 1..) = pipe.read(&mut buffer) {
            if sender.send([&[stream_number], &buffer[..length]].concat()).is_err() {
                return;
            }
        }
    });
}
