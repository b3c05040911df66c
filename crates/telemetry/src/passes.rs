//! Remembers which tokens were lately allowed which paths.
//!
//! Denials are not kept, so bad tokens cannot push good ones out, and a new right counts at once.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ring::digest::{Context, SHA256};

use crate::review::Question;

/// A pass is trusted for as long as the kubelet trusts a TokenReview.
const FRESH: Duration = Duration::from_secs(120);

/// While the API server is away, a pass is renewed by `RETRY` at a time, until it is this old.
/// Otherwise every target would go down just when the metrics are wanted.
const OLDEST: Duration = Duration::from_secs(3600);
const RETRY: Duration = Duration::from_secs(10);

const MOST_PASSES: usize = 256;

/// A digest of a [`Question`], so that no token is kept.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key([u8; 32]);

impl From<Question<'_>> for Key {
    fn from(question: Question<'_>) -> Self {
        let mut digest = Context::new(&SHA256);
        for part in [
            question.token,
            question.audience.unwrap_or(""),
            question.path,
        ] {
            digest.update(&part.len().to_le_bytes());
            digest.update(part.as_bytes());
        }
        let digest = digest.finish();
        Self(digest.as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

#[derive(Debug, PartialEq)]
pub enum Standing {
    Valid,
    /// The token was allowed, but has to be reviewed again.
    Lapsed,
    Unknown,
}

struct Pass {
    allowed: Instant,
    lapses: Instant,
}

#[derive(Default)]
pub struct Passes(HashMap<Key, Pass>);

impl Passes {
    pub fn standing(&self, key: Key, now: Instant) -> Standing {
        match self.0.get(&key).filter(|pass| now < pass.allowed + OLDEST) {
            Some(pass) if now < pass.lapses => Standing::Valid,
            Some(_) => Standing::Lapsed,
            None => Standing::Unknown,
        }
    }

    pub fn allow(&mut self, key: Key, now: Instant) {
        let (allowed, lapses) = (now, now + FRESH);
        self.0.insert(key, Pass { allowed, lapses });
        if self.0.len() > MOST_PASSES
            && let Some((&oldest, _)) = self.0.iter().min_by_key(|(_, pass)| pass.allowed)
        {
            self.0.remove(&oldest);
        }
    }

    pub fn revoke(&mut self, key: Key) {
        self.0.remove(&key);
    }

    /// Call this when the API server has not answered. Returns whether the key has a valid pass now.
    pub fn extend(&mut self, key: Key, now: Instant) -> bool {
        if let Some(pass) = self.0.get_mut(&key) {
            pass.lapses = now + RETRY;
        }
        self.standing(key, now) == Standing::Valid
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(token: &str) -> Key {
        Key::from(Question {
            token,
            audience: None,
            path: "/metrics",
        })
    }

    #[test]
    fn a_pass_lapses_and_outlasts_only_a_short_outage() {
        let (mut passes, start, key) = (Passes::default(), Instant::now(), key("a"));
        assert!(!passes.extend(key, start));
        passes.allow(key, start);
        assert_eq!(passes.standing(key, start + FRESH / 2), Standing::Valid);
        let later = start + FRESH;
        assert_eq!(passes.standing(key, later), Standing::Lapsed);
        assert!(passes.extend(key, later));
        assert_eq!(passes.standing(key, later + RETRY), Standing::Lapsed);
        assert!(!passes.extend(key, start + OLDEST));
    }

    #[test]
    fn the_oldest_pass_makes_room() {
        let (mut passes, mut now) = (Passes::default(), Instant::now());
        for token in 0..=MOST_PASSES {
            now += Duration::from_millis(1);
            passes.allow(key(&token.to_string()), now);
        }
        assert_eq!(passes.standing(key("0"), now), Standing::Unknown);
        assert_eq!(passes.standing(key("1"), now), Standing::Valid);
    }
}
