//! `selectors` and `firstAvailable` in a config, where they mean the same as in a request.
//!
//! They are for claims that another program reads too: Kueue admits no request that has either
//! field.

use serde::Deserialize;

use super::{GpuConfig, InvalidConfig};

// Kubernetes' limits on the same fields of a request.
const MAX_SELECTORS: usize = 32;
const MAX_ALTERNATIVES: usize = 8;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[serde(expecting = "a map, such as {cel: {expression: ...}}")]
pub(super) struct DeviceSelector {
    cel: Cel,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a map, such as {expression: ...}")]
struct Cel {
    expression: String,
}

impl GpuConfig {
    /// The acceptable configs, best first. Each is this config overridden by one entry of its
    /// `firstAvailable`. There is always at least one.
    pub fn alternatives(mut self) -> Result<Vec<Self>, InvalidConfig> {
        let listed = self.first_available.take().unwrap_or_default();
        if listed.len() > MAX_ALTERNATIVES {
            let problem = format!("may list at most {MAX_ALTERNATIVES} alternatives");
            return Err(InvalidConfig::field("firstAvailable", problem));
        }
        if let Some(at) = listed.iter().position(|one| one.first_available.is_some()) {
            return Err(InvalidConfig::field(
                format!("firstAvailable[{at}].firstAvailable"),
                "an alternative cannot have alternatives",
            ));
        }
        let mut all = Vec::from_iter(listed.iter().map(|one| self.overridden_by(one)));
        if all.is_empty() {
            all.push(self);
        }
        if (all.iter()).any(|one| one.selectors().count() > MAX_SELECTORS) {
            let problem = format!("a request's configs may have at most {MAX_SELECTORS}");
            return Err(InvalidConfig::field("selectors", problem));
        }
        Ok(all)
    }

    /// The CEL expressions of its `selectors`, and not of its alternatives'.
    pub fn selectors(&self) -> impl Iterator<Item = &str> {
        let selectors = self.selectors.iter().flatten();
        selectors.map(|selector| selector.cel.expression.as_str())
    }

    #[must_use]
    pub fn without_selectors(self) -> Self {
        Self {
            selectors: None,
            ..self
        }
    }

    pub fn first_available(&self) -> &[Self] {
        self.first_available.as_deref().unwrap_or_default()
    }

    /// Refuses the fields that only a claim's config may have.
    pub fn check_as_class(&self) -> Result<(), InvalidConfig> {
        if self.selectors.is_some() {
            let problem = "a DeviceClass has them in spec.selectors";
            return Err(InvalidConfig::field("selectors", problem));
        }
        if self.first_available.is_some() {
            let problem = "only a claim may set this";
            return Err(InvalidConfig::field("firstAvailable", problem));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::config::tests::config;

    const A: &str = "{cel: {expression: a}}";
    const B: &str = "{cel: {expression: b}}";

    #[test]
    fn an_alternative_overrides_the_fields_beside_it_and_adds_its_selectors() {
        let written = config(&format!(
            "memory: 1Gi\nselectors: [{A}]\nfirstAvailable: [{{memory: 2Gi, selectors: [{B}]}}, {{}}]"
        ));
        assert_eq!(
            config("compute: 5").overridden_by(&written).alternatives(),
            Ok(vec![
                config(&format!("compute: 5\nmemory: 2Gi\nselectors: [{A}, {B}]")),
                config(&format!("compute: 5\nmemory: 1Gi\nselectors: [{A}]")),
            ])
        );
    }

    #[test]
    fn what_a_request_could_not_say_is_refused() {
        for (yaml, start) in [
            (
                format!("firstAvailable: [{}]", "{},".repeat(9)),
                "firstAvailable: may list at most 8",
            ),
            (
                "firstAvailable: [{}, {firstAvailable: [{}]}]".into(),
                "firstAvailable[1].firstAvailable: ",
            ),
            (
                format!("selectors: [{}]", [A; 33].join(",")),
                "selectors: a request's configs may have at most 32",
            ),
        ] {
            let error = config(&yaml).alternatives().unwrap_err().to_string();
            assert!(error.starts_with(start), "{error}");
        }
    }

    #[test]
    fn a_class_has_neither() {
        for class in [&format!("selectors: [{A}]"), "firstAvailable: [{}]"] {
            let error = config("").under_class(&config(class)).unwrap_err();
            assert_eq!(error.to_string().split(':').next(), class.split(':').next());
        }
    }
}
