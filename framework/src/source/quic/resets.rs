//! Keys that outlast the process, with which a restarted server resets its former clients (RFC 9000, section 10.3).

use crate::driver::SharedDriver;
use aws_lc_rs::hmac::{self, HMAC_SHA256, Key};
use quinn_proto::{EndpointConfig, HashedConnectionIdGenerator};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, fs};

#[derive(Clone)]
pub(super) struct Secret(Arc<[u8]>);

impl Secret {
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    /// Linux draws a random id at each boot. Containers share that, and differ in their host names.
    fn of_machine() -> Option<Self> {
        let boot = fs::read("/proc/sys/kernel/random/boot_id").ok()?;
        let name = fs::read("/proc/sys/kernel/hostname").ok()?;
        Some(Self::new(&[boot, name].concat()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

pub(super) fn endpoint_config(secret: Option<&Secret>, driver: &SharedDriver, address: SocketAddr) -> EndpointConfig {
    let default = || if driver.is_simulated() { Some(Secret::new(b"simulated")) } else { Secret::of_machine() };
    let Some(secret) = secret.cloned().or_else(default) else { return EndpointConfig::default() };
    // With the same keys, one listener would give out the resets for another's live connections.
    let derive = |purpose| hmac::sign(&Key::new(HMAC_SHA256, &secret.0), format!("{purpose} {address}").as_bytes());
    let id_key = derive("QUIC connection ids");
    let id_key = u64::from_le_bytes(std::array::from_fn(|index| id_key.as_ref()[index]));

    let mut config = EndpointConfig::new(Arc::new(Key::new(HMAC_SHA256, derive("QUIC resets").as_ref())));
    config.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(id_key)));
    // All former clients need theirs at once. A reset answers only a longer packet with one of our ids, so it cannot
    // amplify.
    config.min_reset_interval(Duration::ZERO);
    config
}
