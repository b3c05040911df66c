//! Kubernetes' semantic version library.

use cel::common::types::{CelBool, CelInt, CelString};
use cel::{DeclarationError, Env, ExecutionError, add_member_overload, add_overload};
use semver::{BuildMetadata, Version};

use super::int;

/// Holds no build metadata, which plays no part in comparisons.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Semver(Version);

super::ordered_type!(Semver, "kubernetes.Semver");

impl Semver {
    /// The bytes that it holds beyond its three numbers.
    pub fn text_len(&self) -> usize {
        self.0.pre.len()
    }
}

impl From<[u64; 3]> for Semver {
    fn from([major, minor, patch]: [u64; 3]) -> Self {
        Self(Version::new(major, minor, patch))
    }
}

pub(super) fn register(env: &mut Env) -> Result<(), DeclarationError> {
    add_overload!(env, fn semver: (CelString) -> Result<Semver>)?;
    add_overload!(env, fn lenient: (CelString, CelBool) -> Result<Semver>, name = "semver")?;
    add_overload!(env, fn is_semver: (CelString) -> CelBool)?;
    add_overload!(env, fn is_lenient: (CelString, CelBool) -> CelBool, name = "isSemver")?;
    add_member_overload!(env, fn major: (Semver) -> CelInt)?;
    add_member_overload!(env, fn minor: (Semver) -> CelInt)?;
    add_member_overload!(env, fn patch: (Semver) -> CelInt)?;
    register_comparisons(env)
}

fn semver(text: &CelString) -> Result<Semver, ExecutionError> {
    let text = text.inner();
    let mut version = Version::parse(text).map_err(|_| {
        let problem = format!("{text:?} is not a semantic version, such as 9.0.0");
        ExecutionError::function_error("semver", problem)
    })?;
    version.build = BuildMetadata::EMPTY;
    Ok(Semver(version))
}

/// With `normalize`, also takes a leading `v`, leading zeros, and a missing minor or patch.
fn lenient(text: &CelString, normalize: &CelBool) -> Result<Semver, ExecutionError> {
    if !normalize.inner() {
        return semver(text);
    }
    let bare = text.strip_prefix('v').unwrap_or(text);
    let mut parts: Vec<_> = bare.splitn(3, '.').map(without_leading_zeros).collect();
    parts.resize(3, "0");
    semver(&parts.join(".").into())
}

fn without_leading_zeros(part: &str) -> &str {
    let digits = part.bytes().take_while(u8::is_ascii_digit).count();
    let zeros = part.bytes().take_while(|byte| *byte == b'0').count();
    &part[zeros.min(digits.saturating_sub(1))..]
}

fn is_semver(text: &CelString) -> CelBool {
    semver(text).is_ok().into()
}

fn is_lenient(text: &CelString, normalize: &CelBool) -> CelBool {
    lenient(text, normalize).is_ok().into()
}

fn major(this: &Semver) -> CelInt {
    int(this.0.major)
}

fn minor(this: &Semver) -> CelInt {
    int(this.0.minor)
}

fn patch(this: &Semver) -> CelInt {
    int(this.0.patch)
}
