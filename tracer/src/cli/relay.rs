//! `podpath relay`, by which the plugin talks to a server from a node.

use std::{
    io,
    net::{Shutdown, SocketAddr, TcpStream},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};

use super::Exit;

/// The plugin only shakes hands over it, so it ends when the server has been silent for this long.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Copies stdin to a TCP connection, and that to stdout.
pub fn run(server: SocketAddr) -> Result<Exit> {
    let mut stream =
        TcpStream::connect_timeout(&server, TIMEOUT).with_context(|| format!("cannot connect to {server}"))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut sending = stream.try_clone()?;
    thread::spawn(move || pass_on(&mut io::stdin(), &mut sending).and_then(|()| sending.shutdown(Shutdown::Write)));
    pass_on(&mut stream, &mut io::stdout())?;
    Ok(Exit::Healthy)
}

/// `io::copy` would leave what has no line end in stdout's buffer.
fn pass_on(from: &mut impl io::Read, to: &mut impl io::Write) -> io::Result<()> {
    let mut buffer = [0; 1 << 14];
    while let length @ 1.. = from.read(&mut buffer)? {
        to.write_all(&buffer[..length])?;
        to.flush()?;
    }
    Ok(())
}
