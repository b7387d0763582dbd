//! Which packets the kernel programs follow.

use bytemuck::Zeroable;
use podpath_ebpf::{
    counter::{Counter, REFRESH_INTERVAL},
    headers::{Headers, content, tcp},
};

fn segment(tcp_flags: u8, seq: u32, payload: u32) -> Headers {
    Headers { content: content::TCP, tcp_flags, seq, payload, length: payload + 40, ..Headers::zeroed() }
}

fn follows(counter: &mut Counter, headers: Headers, now: u64) -> bool {
    let is_notable = counter.is_notable(&headers, now);
    counter.count(&headers, now);
    is_notable && counter.take_quota(&headers, now)
}

#[test]
fn every_packet_is_counted_and_only_notable_ones_are_followed() {
    let (mut counter, start) = (Counter::zeroed(), u32::MAX - 150);
    let data = |index: u32| segment(tcp::ACK, start.wrapping_add(1 + index * 100), 100);
    let packets = [
        segment(tcp::SYN, start, 0),
        segment(tcp::SYN, start, 0),
        data(0),
        data(1),
        data(2),
        data(1),
        segment(tcp::ACK, 150, 0),
    ];
    assert_eq!(
        packets.map(|headers| follows(&mut counter, headers, 5)),
        [true, true, false, false, false, true, false]
    );
    assert_eq!((counter.packets, counter.bytes, counter.retransmissions), (7, 680, 2));

    assert!(follows(&mut counter, data(3), 5 + REFRESH_INTERVAL));
    assert!(follows(&mut counter, segment(tcp::SYN, 77, 0), 6 + REFRESH_INTERVAL));
    assert_eq!((counter.packets, counter.retransmissions), (1, 0), "a new connection starts afresh");
}

#[test]
fn the_packet_after_a_hole_is_followed() {
    let mut counter = Counter::zeroed();
    let followed = [0, 100, 300, 400].map(|seq| follows(&mut counter, segment(tcp::ACK, seq, 100), 5));
    assert_eq!(followed, [true, false, true, false]);
}

#[test]
fn a_large_packet_is_followed_if_it_is_the_longest_so_far() {
    let mut counter = Counter::zeroed();
    let datagram = |length| Headers { content: content::UDP, length, ..Headers::zeroed() };
    let followed = [50, 500, 1200, 1200, 800, 1400].map(|length| follows(&mut counter, datagram(length), 5));
    assert_eq!(followed, [true, false, true, false, false, true]);
}

#[test]
fn a_storm_of_retransmissions_is_followed_a_few_times_a_second() {
    let mut counter = Counter::zeroed();
    let followed = (0..3000)
        .filter(|tick| follows(&mut counter, segment(tcp::ACK, 1, 100), tick * REFRESH_INTERVAL / 1000))
        .count();
    assert_eq!(followed, 3 * 8);
}
