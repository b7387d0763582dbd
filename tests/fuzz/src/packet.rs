//! The kernel programs' parser gives the same whatever lies behind the packet.

#![no_main]

use bytemuck::Zeroable;
use podpath_ebpf::{
    headers::Headers,
    parse::{ParseSettings, SNAP_LENGTH, Snap},
};

fn parse(packet: &[u8], leftovers: u8) -> Option<Headers> {
    let (mut snap, mut headers, captured) = (Snap::zeroed(), Headers::zeroed(), packet.len().min(SNAP_LENGTH));
    snap.bytes.fill(leftovers);
    snap.bytes[..captured].copy_from_slice(&packet[..captured]);
    (snap.captured, snap.length) = (captured as u16, packet.len() as u32);
    snap.parse(
        &ParseSettings {
            digest_secret: 7,
            vxlan_ports: [4789, 8472, 0, 0],
            geneve_ports: [6081, 0],
            ..Zeroable::zeroed()
        },
        &mut headers,
    )
    .then_some(headers)
}

libfuzzer_sys::fuzz_target!(|packet: &[u8]| assert_eq!(parse(packet, 0), parse(packet, 0x45)));
