//! Handlers across machines. `contract.rs` runs against the server in memory in a simulation, and against a real server.
//! What needs `nats-server` is ignored unless `scripts/test-nats` asks for it.

mod contract;
mod server;
mod world;
