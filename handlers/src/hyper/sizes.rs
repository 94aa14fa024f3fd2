//! What the server and the client allow their peers.

/// What hyper may buffer in each direction: for a connection of HTTP/1, and for each response in HTTP/2.
pub(super) const BUFFER: usize = 64 * 1024;
/// Requests on one connection of HTTP/2. Servers are advised to allow this many (RFC 9113, section 6.5.2).
pub(super) const MOST_STREAMS: u32 = 100;
/// What a peer may send of one body in HTTP/2 before that is read.
pub(super) const STREAM_WINDOW: u32 = 256 * 1024;
/// Bodies that are not being read, such as uploads that wait for a lock, must not stop the others.
pub(super) const CONNECTION_WINDOW: u32 = MOST_STREAMS * STREAM_WINDOW;
