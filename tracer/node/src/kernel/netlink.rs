//! Netlink requests. They block, because they are made by short-lived threads inside pod namespaces, where an async
//! task cannot go.

use std::io;

use bytes::Buf;
use netlink_packet_core::{
    NLA_HEADER_SIZE, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use netlink_sys::{Socket, SocketAddr};
use nix::libc;
use zeroize::Zeroize;

use super::error::{changed_while_read, retry_on_change, unknown_format};

const HEADER_LENGTH: usize = 16;
/// The most that the kernel puts in one datagram of a dump.
pub const DATAGRAM_LENGTH: usize = 64 << 10;

pub struct Netlink {
    socket: Socket,
    /// The kernel's answers hold keys, so they are wiped once they have been parsed.
    has_secrets: bool,
}

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let socket = Socket::new(protocol)?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self { socket, has_secrets: false })
    }

    pub fn open_for_secrets(protocol: isize) -> io::Result<Self> {
        Ok(Self { has_secrets: true, ..Self::open(protocol)? })
    }

    /// Every object of a kind that `parse` accepts. The dump starts again if a change interrupts it.
    pub fn dump<T>(&self, kind: u16, request: &[u8], parse: impl Fn(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
        retry_on_change(|| self.dump_once(kind, request, &parse).inspect_err(|_| self.discard_unread()))
    }

    /// Fails as soon as a change interrupts the dump. The rest of the dump is then unread, so the socket cannot be
    /// used again.
    pub fn dump_once<T>(&self, kind: u16, request: &[u8], parse: impl Fn(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
        let mut found = Vec::new();
        self.exchange(kind, NLM_F_DUMP, request, |payload| found.extend(parse(payload)))?;
        Ok(found)
    }

    pub fn get<T>(&self, kind: u16, request: &[u8], parse: impl Fn(&[u8]) -> Option<T>) -> io::Result<T> {
        let mut found = None;
        self.exchange(kind, 0, request, |payload| found = parse(payload))?;
        found.ok_or_else(unknown_format)
    }

    /// The kernel queues a dump's next datagram during each receive, so an empty queue means that the dump is over.
    fn discard_unread(&self) {
        let mut datagram = Vec::with_capacity(DATAGRAM_LENGTH);
        while self.socket.recv(&mut datagram, libc::MSG_DONTWAIT).is_ok() {
            datagram.clear();
        }
        self.wipe(&mut datagram);
    }

    fn exchange(&self, kind: u16, flags: u16, request: &[u8], each: impl FnMut(&[u8])) -> io::Result<()> {
        let mut datagram = [&[0; HEADER_LENGTH], request].concat();
        let mut header = NetlinkBuffer::new(&mut datagram);
        header.set_length((HEADER_LENGTH + request.len()) as u32);
        header.set_message_type(kind);
        header.set_flags(NLM_F_REQUEST | flags);
        self.socket.send(&datagram, 0)?;

        let mut datagram = Vec::with_capacity(DATAGRAM_LENGTH);
        let result = self.receive(flags, &mut datagram, each);
        self.wipe(&mut datagram);
        result
    }

    fn wipe(&self, datagram: &mut Vec<u8>) {
        if self.has_secrets {
            datagram.zeroize();
        }
    }

    fn receive(&self, flags: u16, datagram: &mut Vec<u8>, mut each: impl FnMut(&[u8])) -> io::Result<()> {
        loop {
            datagram.clear();
            self.socket.recv(datagram, 0)?;
            for message in messages(datagram) {
                if message.flags() & NLM_F_DUMP_INTR != 0 {
                    return Err(changed_while_read());
                }
                if matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    return match message.payload().try_get_i32_ne() {
                        Ok(code @ ..0) => Err(io::Error::from_raw_os_error(-code)),
                        _ => Ok(()),
                    };
                }
                each(message.payload());
                if flags & NLM_F_DUMP == 0 {
                    return Ok(());
                }
            }
        }
    }
}

pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        datagram = datagram.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// A list of attributes, for the messages that netlink-packet-route does not cover or parses too strictly.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        NlasIterator::new(self.0).map_while(Result::ok).map(|attribute| {
            let (kind, length) = (attribute.kind(), usize::from(attribute.length()));
            (kind, &attribute.into_inner()[NLA_HEADER_SIZE..length])
        })
    }

    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        self.iter().find(|(found, _)| *found == kind).map(|(_, value)| value)
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.bytes(kind)?.try_into().ok()
    }

    /// A 32-bit number in network byte order, which is how netfilter sends them.
    pub fn number(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_be_bytes)
    }

    /// The list is empty if the attribute is absent.
    pub fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind).unwrap_or_default())
    }

    pub fn text(self, kind: u16) -> Option<String> {
        self.bytes(kind).map(c_text)
    }
}

/// The text up to the first NUL byte.
pub fn c_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// Encodes one attribute, with its padding.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = NLA_HEADER_SIZE + value.len();
    let mut bytes = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(length.next_multiple_of(4), 0);
    bytes
}
