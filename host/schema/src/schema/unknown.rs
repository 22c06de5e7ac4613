use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The fields that a later release has added. A guest hands them on as they came, and the host
/// never has any.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct UnknownFields(Map<String, Value>);

/// A field that is new since 0.1.0 is written only where it says something, so that what needs
/// none of them can still be given to a guest of that release.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
