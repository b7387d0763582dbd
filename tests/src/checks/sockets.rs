//! Listeners that exist and still take no traffic.

use std::net::{SocketAddr, TcpListener, UdpSocket};

use anyhow::Result;
use serde_json::json;
use socket2::{Domain, SockRef, Socket, Type};

use super::expect;
use crate::{
    lab::Lab,
    namespace::Namespace,
    podpath::{self, Tracer},
    traffic::Traffic,
};

pub fn wrong_address_and_full_queue() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let _listeners = Namespace("web").enter(|| {
        let never_accepts = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        never_accepts.bind(&"0.0.0.0:7002".parse::<SocketAddr>()?.into())?;
        never_accepts.listen(2)?;
        Ok((TcpListener::bind("127.0.0.1:7000")?, TcpListener::bind("0.0.0.0:7001")?, never_accepts))
    })?;
    let _queue = (0..3).map(|_| "cart tcp 10.0.1.11:7002".parse::<Traffic>()?.connect()).collect::<Result<Vec<_>>>()?;
    let cases = [
        ("10.0.1.11:7000", "wrong-listen-address", "bound to 127.0.0.1:7000"),
        ("[fd00:1::11]:7001", "wrong-listen-address", "bound to 0.0.0.0:7001"),
        ("10.0.1.11:7002", "accept-queue-full", "The queue holds 3 connections"),
    ];
    cases.into_iter().try_for_each(|(target, cause, words)| {
        format!("cart tcp {target}").parse::<Traffic>()?.must_fail()?;
        expect(
            &podpath::why("n1", &format!("shop/cart {target} --timeout 1"))?,
            json!({"cause": cause, "summary": [words]}),
        )
    })
}

pub fn full_udp_buffer() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let never_reads = Namespace("web").enter(|| Ok(UdpSocket::bind("0.0.0.0:7003")?))?;
    SockRef::from(&never_reads).set_recv_buffer_size(1)?;
    let mut tracer = Tracer::record("n1", "")?;
    "cart udp-one-way 10.0.1.11:7003".parse::<Traffic>()?.must_work()?;
    tracer.await_finding(&json!({"cause": "udp-buffer-full", "summary": ["UDP port 7003 in shop/web", "unread"]}))?;
    tracer.finish().map(drop)
}
