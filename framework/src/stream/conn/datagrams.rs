//! The output of a stream of datagrams. Its socket has them, and its queue only counts them.

use super::Conn;
use crate::base::error::{self, Error, Result};
use crate::driver::{Route, UdpCommand};
use crate::stream::limits::Level;
use crate::stream::state::Flags;
use crate::stream::transport::{Sent, UdpSocket};
use std::io::ErrorKind;
use std::net::SocketAddr;

pub fn control(conn: &mut Conn<'_>, command: UdpCommand) -> Result<(), Error> {
    conn.check_open()?;
    // Send queued datagrams first, because they were checked against the socket's current settings.
    send_queued(conn);
    let (id, token) = (conn.id(), conn.token());
    let socket = conn.stream.kind.udp().ok_or_else(|| Error::invalid(format_args!("{id} is not a UDP socket")))?;
    socket.control(&conn.shared.driver, token, command)
}

pub fn local_addr_for(conn: &mut Conn<'_>, peer: SocketAddr) -> Option<SocketAddr> {
    let token = conn.token();
    conn.stream.kind.udp()?.local_addr_for(&conn.shared.driver, token, peer)
}

pub fn send(conn: &mut Conn<'_>, route: Route, data: &[u8]) {
    if !conn.stream.takes_writes() {
        return;
    }
    conn.stream.state.set(Flags::WROTE);
    let queued = match conn.stream.kind.send_directly(data) {
        Some(sent) => sent.map(|()| conn.note_sent(data.len())),
        None => UdpSocket::check_families(route, data.len()).and_then(|()| {
            queue(conn, route, data).or_else(|_| {
                // That may make room, and it keeps errors in the order of the calls.
                send_queued(conn);
                queue(conn, route, data)
            })
        }),
    };
    if let Err(error) = queued {
        conn.report_error(error);
    }
}

fn queue(conn: &mut Conn<'_>, route: Route, data: &[u8]) -> Result<(), Error> {
    // At the limit of the memory budget there is room for only one batch.
    let most = if conn.shared.memory.level() == Level::Full { UdpSocket::LONGEST_BATCH } else { usize::MAX };
    let limit = conn.stream.options().queue_limit.min(most);
    let Some(socket) = conn.stream.kind.udp() else {
        let kind = error::ErrorKind::Io(ErrorKind::InvalidInput);
        return Err(UdpSocket::refusal(route, data.len(), kind, format_args!("the stream is not a UDP socket")));
    };
    // Datagrams that wait only for the end of the turn are no backlog.
    let may_wait = !socket.would_fill_batch(data.len()) && !conn.stream.state.has(Flags::FULL);
    socket.push(route, data, limit, &conn.shared.pool)?;
    let queued = socket.queued();
    conn.queue().set_held(queued);
    if !may_wait {
        send_queued(conn);
        conn.apply_backpressure(data.len());
    }
    Ok(())
}

/// Sends until there are none, the socket is full or the turn's limit is reached.
pub(super) fn send_queued(conn: &mut Conn<'_>) {
    let token = conn.token();
    let mut room = conn.shared.write_limit;
    while room > 0
        && !conn.stream.state.has(Flags::FULL)
        && let Some(socket) = conn.stream.kind.udp().filter(|socket| socket.queued() > 0)
        && let Some(queue) = &mut conn.stream.queue
    {
        let sent = socket.send(&conn.shared.driver, token, room);
        room = room.saturating_sub(queue.held() - socket.queued());
        queue.set_held(socket.queued());
        match sent {
            Sent::Bytes(count) => conn.note_sent(count),
            Sent::Failed(Some(error)) => conn.report_error(error),
            Sent::Failed(None) => {}
            Sent::Later(error) => _ = conn.waits_for_room(&error),
        }
    }
}
