//! The webhook's certificates, and when each is made, served and dropped.
//!
//! Each signs itself, and the API server trusts all that have not expired. A new one is served only
//! once every API server has had time to learn of it, so replicas need not agree on the moment.

use std::time::Duration;

use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair, date_time_ymd};
use serde::{Deserialize, Serialize};

/// The name of the webhook's Service, of its Secret and of its main configurations.
pub const NAME: &str = "aliquot-webhook";

const HOUR: u64 = 60 * 60;
const DAY: u64 = 24 * HOUR;

const LIFETIME: u64 = 90 * DAY;
const RENEWED_AFTER: u64 = 60 * DAY;
const SERVED_AFTER: u64 = HOUR;

/// How far behind ours an API server's clock may be.
const SKEW: u64 = DAY;

/// Oldest first. Times are in seconds since the epoch.
#[derive(Default, Serialize, Deserialize)]
pub struct Certificates(Vec<Certificate>);

/// The certificate and its key are in PEM.
#[derive(Serialize, Deserialize)]
pub struct Certificate {
    issued: u64,
    pub certificate: String,
    pub key: String,
}

impl Certificate {
    fn new(host: &str, now: u64) -> Result<Self, rcgen::Error> {
        let time = |seconds| date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds);
        let mut params = CertificateParams::new([host.to_owned()])?;
        params.distinguished_name.push(DnType::CommonName, NAME);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.not_before = time(now.saturating_sub(SKEW));
        params.not_after = time(now + LIFETIME);
        let key = KeyPair::generate()?;
        Ok(Self {
            issued: now,
            certificate: params.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
        })
    }

    fn is_older_than(&self, age: u64, now: u64) -> bool {
        now.saturating_sub(self.issued) >= age
    }
}

impl Certificates {
    /// Drops those that have expired, and adds one if it is due. Returns whether it did either.
    pub fn renew(&mut self, host: &str, now: u64) -> Result<bool, rcgen::Error> {
        let count = self.0.len();
        self.0.retain(|one| !one.is_older_than(LIFETIME, now));
        let is_due = (self.0.last()).is_none_or(|last| last.is_older_than(RENEWED_AFTER, now));
        if is_due {
            self.0.push(Certificate::new(host, now)?);
        }
        Ok(is_due || self.0.len() != count)
    }

    /// What the API server is to trust.
    pub fn bundle(&self) -> String {
        self.0.iter().map(|one| &*one.certificate).collect()
    }

    pub fn served(&self, now: u64) -> Option<&Certificate> {
        // One in its last hour could expire before the next look at the time.
        let lasting = (self.0.iter()).filter(|one| !one.is_older_than(LIFETIME - HOUR, now));
        let is_known = |one: &&Certificate| one.is_older_than(SERVED_AFTER, now);
        lasting.clone().rfind(is_known).or(lasting.clone().next())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "webhook.example.svc";

    #[test]
    fn what_is_served_was_trusted_before_and_has_not_expired() {
        let mut certificates = Certificates::default();
        certificates.renew(HOST, 0).unwrap();
        let mut served = Vec::new();
        for now in (0..365 * 48).map(|step| step * HOUR / 2) {
            let trusted_before = certificates.bundle();
            certificates.renew(HOST, now).unwrap();
            let current = certificates.served(now).unwrap();
            assert!(trusted_before.contains(&current.certificate));
            assert!(now + HOUR < current.issued + LIFETIME);
            served.push(current.issued);
            assert!(certificates.0.len() <= 2);
        }
        served.dedup();
        assert_eq!(served.len(), 7);
    }

    #[test]
    fn after_a_long_outage_a_new_one_is_served_at_once() {
        for now in [LIFETIME - 1, 2 * LIFETIME] {
            let mut certificates = Certificates::default();
            certificates.renew(HOST, 0).unwrap();
            assert!(certificates.renew(HOST, now).unwrap());
            assert_eq!(certificates.served(now).unwrap().issued, now);
            assert!(!certificates.renew(HOST, now).unwrap());
        }
    }
}
