//! The generated bindings. Not a public interface.

use self::recipe::recipec::abi::types;
use crate::{Problem, Severity};

#[allow(unsafe_code)]
pub mod recipe {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "recipe",
        pub_export_macro: true,
        export_macro_name: "export_recipe",
        default_bindings_module: "::recipec_sdk::bindings::recipe",
    });
}

#[allow(unsafe_code)]
pub mod plugin {
    wit_bindgen::generate!({
        path: "../../wit",
        world: "plugin",
        pub_export_macro: true,
        export_macro_name: "export_plugin",
        default_bindings_module: "::recipec_sdk::bindings::plugin",
        with: {
            "recipec:abi/types@1.0.0": crate::bindings::recipe::recipec::abi::types,
            "recipec:abi/log@1.0.0": crate::bindings::recipe::recipec::abi::log,
            "recipec:abi/inputs@1.0.0": crate::bindings::recipe::recipec::abi::inputs,
        },
    });
}

pub(crate) fn lower(problem: Problem) -> types::Problem {
    let severity = match problem.severity {
        Severity::Error => types::Severity::Error,
        Severity::Warning => types::Severity::Warning,
        Severity::Note => types::Severity::Note,
    };
    let Problem { code, message, at, hint, .. } = problem;
    types::Problem { severity, code, message, at, hint }
}

#[cfg(target_family = "wasm")]
pub(crate) fn lift(raw: types::Problem) -> Problem {
    let severity = match raw.severity {
        types::Severity::Error => Severity::Error,
        types::Severity::Warning => Severity::Warning,
        types::Severity::Note => Severity::Note,
    };
    let mut problem = Problem::new(severity, raw.code, raw.message);
    problem.at = raw.at;
    problem.hint = raw.hint;
    problem
}
