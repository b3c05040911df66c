//! The classes that a pod's claims name, and that are not Aliquot's.

use aliquot_api::GpuCatalog;
use k8s_openapi::api::resource::v1::DeviceClass;
use kube::{Api, Client};

/// A sentence for each class that is not Aliquot's.
#[derive(Default)]
pub struct OtherClasses {
    pub missing: Vec<String>,
    pub other_drivers: Vec<String>,
    /// The classes that the user may not read, which may be missing or another driver's.
    pub unknown: Vec<String>,
}

impl OtherClasses {
    /// `exists` is `None` if the class could not be looked up.
    pub fn add(&mut self, name: &str, exists: Option<bool>, ours: &[String]) {
        let missing = format!("there is no DeviceClass {name}{}", nearest(name, ours));
        match exists {
            Some(true) => {
                (self.other_drivers).push(format!("DeviceClass {name} is not one of Aliquot's"))
            }
            Some(false) => self.missing.push(missing),
            None => (self.unknown).push(format!("Unless another driver has it, {missing}")),
        }
    }
}

/// Looks `classes` up in the catalog, which any tenant may read, and among the DeviceClasses if the
/// user may read them.
pub async fn other_classes(client: &Client, classes: &[String]) -> OtherClasses {
    let mut other_classes = OtherClasses::default();
    let catalogs = Api::<GpuCatalog>::all(client.clone());
    let Ok(catalog) = catalogs.get(GpuCatalog::NAME).await else {
        return other_classes;
    };
    let ours = Vec::from_iter(catalog.spec.classes.into_iter().map(|class| class.name));
    let all = Api::<DeviceClass>::all(client.clone());
    for name in classes.iter().filter(|name| !ours.contains(name)) {
        let found = all.get_metadata_opt(name).await.ok();
        other_classes.add(name, found.map(|class| class.is_some()), &ours);
    }
    other_classes
}

fn nearest(name: &str, ours: &[String]) -> String {
    let nearest = (ours.iter()).min_by_key(|own| strsim::damerau_levenshtein(name, own));
    nearest.map_or_else(String::new, |nearest| {
        format!("; the nearest of Aliquot's is {nearest}, and kubectl aliquot catalog lists them")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_class_is_given_the_nearest() {
        let ours = ["gpu.aliquot.dev", "large", "small"].map(String::from);
        assert!(nearest("smlal", &ours).contains(" is small,"));
        assert!(nearest("gpu.nvidia.com", &ours).contains(" is gpu.aliquot.dev,"));
    }
}
