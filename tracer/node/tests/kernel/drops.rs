//! Which of the packets that the kernel frees are reported.

use std::net::{TcpListener, TcpStream, UdpSocket};

use anyhow::Result;
use podpath_model::{Point, Record, Selection};
use podpath_node::capture::{Capacity, Capture};

use crate::node::Node;

pub fn spare_copies_are_reported_once(node: Node) -> Result<()> {
    let mut capture = Capture::start(Capacity::FEW_CONNECTIONS)?;
    capture.configure(node.watcher.state(), &Selection::default(), None, true);
    capture.settle();
    let mut drops_of_a_round = || -> Result<[usize; 2]> {
        let listener = TcpListener::bind("10.0.0.1:0")?;
        let client = TcpStream::connect(listener.local_addr()?)?;
        // The server's FIN is still in the client's socket when that closes.
        drop(listener.accept()?);
        client.peek(&mut [0])?;
        drop(client);
        UdpSocket::bind("10.0.0.1:0")?.send_to(b"for nobody", "10.0.0.1:9")?;
        let (mut spare, mut lost) = (0, 0);
        capture.read(|record, _| {
            if let Record::Packet(event) = record
                && let Point::Drop(site) = &event.point
            {
                *if site.frees_spare_copy() { &mut spare } else { &mut lost } += 1;
            }
        });
        Ok([spare, lost])
    };
    assert_eq!([drops_of_a_round()?, drops_of_a_round()?], [[1, 1], [0, 1]]);
    Ok(())
}
