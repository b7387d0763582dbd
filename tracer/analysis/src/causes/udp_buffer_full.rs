//! A UDP socket's process reads more slowly than packets come.

use podpath_model::Protocol;

use super::{Cause, Class};
use crate::{Basis, Culprit, Diagnosis, Note, PermanentFix, Task, Verdict, case::Case, flow::DropKind};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("udp-buffer-full", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let packet = &case.last().packet;
    let is_udp = packet.tuple.protocol == Protocol::Udp && packet.tunnel.is_none();
    if case.drop_kind()? != DropKind::ReceiveBufferFull || !is_udp {
        return None;
    }
    let port = packet.tuple.dst.port;
    let mut sockets = case.snapshot().into_iter().flat_map(|snapshot| snapshot.listeners.items());
    let unread = sockets.find(|socket| (socket.protocol, socket.endpoint.port) == (Protocol::Udp, port));
    let unread = unread.map(|socket| socket.queued).filter(|&bytes| bytes > 0);
    // Without drop reasons, a bad checksum and a socket's filter are freed in the same function.
    if case.drop_basis() == Basis::Inferred && unread.is_none() {
        return None;
    }
    // A client's port differs from one socket to the next.
    let culprit = Culprit::ReceiveBuffer { place: case.place(), port: case.is_request().then_some(port) };
    let diagnosis = Diagnosis::new(Verdict::Dropped, case.drop_confidence(), culprit)
        .so(case.dropped())
        .note(unread.map(Note::UnreadBytes))
        .quick_fix(Task::RestartOrScale)
        .permanent_fix(PermanentFix::RaiseReceiveBuffer);
    Some(diagnosis)
}
