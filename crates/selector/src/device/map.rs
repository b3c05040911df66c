//! Makes a [`Device`] a map to the interpreter.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use aliquot_api::Attribute;
use cel::ExecutionError;
use cel::common::traits::{self, Container, Indexer, Iterable, Sizer};
use cel::common::types::{CelInt, CelString, MAP_TYPE, Type};
use cel::common::value::{CowVal, StaticVal, Val};

use super::{Device, FIELDS, Place};
use crate::library::int;

/// Every key as a CEL value, because the interpreter's iterator can only return references.
static KEYS: LazyLock<BTreeMap<&str, CelString<'static>>> = LazyLock::new(|| {
    let attributes = Attribute::ALL.map(|attribute| <[_; 2]>::from(attribute.name()));
    let names = attributes.into_iter().flatten().chain(FIELDS);
    let names = names.chain(["memory"]);
    names.map(|name| (name, name.into())).collect()
});

impl StaticVal for Device {}

impl Val for Device {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        &MAP_TYPE
    }

    fn as_container(&self) -> Option<&dyn Container> {
        Some(self)
    }

    fn as_indexer<'b, 'v>(&'b self) -> Option<&'b (dyn Indexer + 'v)>
    where
        Self: 'v,
    {
        Some(self)
    }

    fn as_iterable<'b, 'v>(&'b self) -> Option<&'b (dyn Iterable + 'v)>
    where
        Self: 'v,
    {
        Some(self)
    }

    fn as_sizer(&self) -> Option<&dyn Sizer> {
        Some(self)
    }

    fn equals(&self, other: &dyn Val) -> bool {
        let (Some(sizer), Some(other)) = (other.as_sizer(), other.as_indexer()) else {
            return false;
        };
        let agree = |key: &&str| match (self.get(&KEYS[key]), other.get(&KEYS[key])) {
            (Ok(ours), Ok(theirs)) => ours == theirs,
            _ => false,
        };
        self.size() == sizer.size() && self.keys().iter().all(agree)
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(self.clone())
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

impl Container for Device {
    fn contains(&self, key: &dyn Val) -> Result<bool, ExecutionError> {
        let key = key.try_into().unwrap_or("");
        Ok(match self.place {
            Place::Attributes(_) | Place::Capacity => self.find(key)?.is_some(),
            _ => self.keys().contains(&key),
        })
    }
}

impl Indexer for Device {
    fn get<'b, 'v>(&'b self, key: &dyn Val) -> Result<CowVal<'b, 'v>, ExecutionError>
    where
        Self: 'v,
    {
        let key = key.try_into().unwrap_or("");
        let value = self.find(key)?;
        let value = value.ok_or_else(|| ExecutionError::no_such_key(key))?;
        Ok(CowVal::Owned(value))
    }

    fn steal<'v>(self: Box<Self>, key: &dyn Val) -> Result<Box<dyn Val + 'v>, ExecutionError>
    where
        Self: 'v,
    {
        self.get(key).map(CowVal::into_owned)
    }
}

impl Sizer for Device {
    fn size(&self) -> CelInt {
        int(self.keys().len())
    }
}

impl Iterable for Device {
    fn iter<'b, 'v>(&'b self) -> Box<dyn traits::Iterator<'b, 'v> + 'b>
    where
        Self: 'v,
    {
        Box::new(Keys(self.keys().into_iter()))
    }
}

struct Keys(std::vec::IntoIter<&'static str>);

impl<'b, 'v> traits::Iterator<'b, 'v> for Keys {
    fn next(&mut self) -> Option<&'b (dyn Val + 'v)> {
        Some(&KEYS[self.0.next()?])
    }
}
