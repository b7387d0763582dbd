//! What `check` says to its own listeners: a few bytes, then a full-size segment out, then one back.
//!
//! Each message is a single segment. Several at once would travel as one offloaded buffer, which a veth or a bridge
//! passes whatever its MTU.

use std::{io, time::Duration};

use podpath_model::connectivity::Outcome;
use socket2::SockRef;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::timeout,
};

/// The message's length, and whether it asks for a full-size answer.
const HEADER_LENGTH: usize = 3;
const MESSAGES: usize = 3;
/// Linux sends a lost segment again after 200 ms, so this allows four tries.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// `why` holds its connection open while it tests.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(15);
/// Anybody can connect while it listens.
const MAX_CONNECTIONS: usize = 256;

pub async fn serve(listener: TcpListener) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else { return };
        while connections.try_join_next().is_some() {}
        if connections.len() < MAX_CONNECTIONS {
            connections.spawn(timeout(CONNECTION_LIFETIME, answer(stream)));
        }
    }
}

async fn answer(mut stream: TcpStream) -> io::Result<()> {
    for _ in 0..MESSAGES {
        let is_large = receive(&mut stream).await?;
        send(&mut stream, is_large, false).await?;
    }
    // The client closes first, so that no TIME_WAIT is left on the port.
    stream.read_u8().await.map(drop)
}

pub async fn ask(mut stream: TcpStream) -> Outcome {
    let steps: [_; MESSAGES] = [
        (false, false, Outcome::Failed("connected, and then nothing came".to_owned())),
        (true, false, Outcome::LargeRequestLost),
        (false, true, Outcome::LargeReplyLost),
    ];
    // Closing sends a reset, so that the kernel does not go on repeating a lost segment in the pod.
    let _ = SockRef::from(&stream).set_linger(Some(Duration::ZERO));
    for (is_large, wants_large, if_silent) in steps {
        let exchange = async {
            send(&mut stream, is_large, wants_large).await?;
            receive(&mut stream).await
        };
        match timeout(ANSWER_TIMEOUT, exchange).await {
            Ok(Ok(_)) => {}
            Ok(Err(error)) => return Outcome::Failed(error.to_string()),
            Err(_) => return if_silent,
        }
    }
    let _ = SockRef::from(&stream).set_linger(None);
    Outcome::Passed { at_full_size: true }
}

async fn send(stream: &mut TcpStream, is_large: bool, wants_large: bool) -> io::Result<()> {
    let length = if is_large { SockRef::from(&*stream).tcp_mss()?.min(u16::MAX.into()) } else { HEADER_LENGTH as u32 };
    let mut message = [&(length as u16).to_be_bytes()[..], &[wants_large.into()]].concat();
    message.resize(length as usize, 0);
    stream.set_nodelay(true)?;
    stream.write_all(&message).await
}

/// Returns whether the message asks for a full-size answer.
async fn receive(stream: &mut TcpStream) -> io::Result<bool> {
    let (length, wants_large) = (stream.read_u16().await?, stream.read_u8().await?);
    stream.read_exact(&mut vec![0; usize::from(length).saturating_sub(HEADER_LENGTH)]).await?;
    Ok(wants_large == 1)
}
