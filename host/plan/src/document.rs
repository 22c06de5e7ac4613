//! The plan as a JSON document: its version, its schema, reading and writing.

use std::sync::LazyLock;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::Value;

use crate::schema::{ImageProcessor, Processor, Tokenizer};
use crate::wording::brief;
use crate::{Code, Plan, Problem, Problems, json, validate};

/// The plan format that this release writes.
pub const FORMAT: u32 = 1;

/// The JSON Schema of a plan.
pub fn json_schema() -> &'static Value {
    static SCHEMA: LazyLock<Value> = LazyLock::new(schema_of::<Plan>);
    &SCHEMA
}

/// The schema of `T` in the form that [`json::check`] takes: no references, no unknown keys.
pub fn schema_of<T: JsonSchema>() -> Value {
    let close = |schema: &mut Schema| {
        let is_object = schema.get("type").is_some_and(|name| name == "object");
        if is_object && schema.get("additionalProperties").is_none() {
            schema.insert("additionalProperties".to_owned(), false.into());
        }
    };
    SchemaSettings::draft2020_12()
        .with(|settings| settings.inline_subschemas = true)
        .with_transform(RecursiveTransform(close))
        .into_generator()
        .into_root_schema_for::<T>()
        .to_value()
}

impl Plan {
    /// Checks a document and reports all that is wrong with it.
    ///
    /// A plan may come back along with errors, so that its inputs can be checked in the same
    /// pass. Only a plan without errors may be run.
    pub fn from_json(mut document: Value, problems: &mut Problems) -> Option<Plan> {
        if let Some(problem) = unsupported_format(&document) {
            problems.push(problem);
            return None;
        }
        let mut misshapen = Problems::default();
        let fits = json::check(&mut document, json_schema(), "", &mut misshapen);
        problems.extend(misshapen.clone());
        let plan: Plan = serde_json::from_value(fits.then_some(document)?)
            .map_err(|error| problems.push(Problem::error(Code::InvalidValue, error.to_string())))
            .ok()?;

        if let Some(problem) = validate::oversized(&plan.model) {
            problems.push(problem);
            return None;
        }

        // A rejected field now holds its default, which the user did not write.
        let follows_from_repair = |problem: &Problem| {
            let places = misshapen.iter().filter_map(|rejected| rejected.at.as_deref());
            let mut rejected = places.filter_map(|place| place.split('[').next());
            rejected.any(|field| {
                problem.at.as_deref() == Some(field)
                    || problem.message.contains(&format!("`{field}`"))
            })
        };
        problems.extend(validate::all(&plan).into_iter().filter(|p| !follows_from_repair(p)));
        Some(plan)
    }

    pub fn to_json(&self) -> Value {
        serde_json::to_value(self).expect("a plan has only string keys")
    }

    /// The bytes of `plan.json`.
    pub fn to_text(&self) -> String {
        json::pretty(&self.to_json())
    }

    /// The tokenizer that the data is read with. A valid plan has one.
    pub fn tokenizer(&self) -> crate::Result<&Tokenizer> {
        self.tokenizer_named(self.data.reader.tokenizer(), "data.reader.tokenizer")
    }

    /// The tokenizer of what the encoder reads, if the plan reads pairs.
    pub fn source_tokenizer(&self) -> crate::Result<Option<&Tokenizer>> {
        let id = self.data.reader.pairs().map(|pairs| &pairs.source_tokenizer);
        id.map(|id| self.tokenizer_named(id, "data.reader.source_tokenizer")).transpose()
    }

    fn tokenizer_named(&self, id: &str, at: &str) -> crate::Result<&Tokenizer> {
        self.tokenizers.get(id).ok_or_else(|| {
            Problem::error(Code::UnknownReference, format!("the plan has no tokenizer `{id}`"))
                .at(at)
                .hint(crate::wording::suggestion(id, self.tokenizers.keys()))
                .into()
        })
    }

    /// The processor that pictures are read with, if the plan has pictures.
    pub fn processor(&self) -> crate::Result<Option<&ImageProcessor>> {
        let Some(id) =
            self.data.reader.conversations().and_then(|reader| reader.processor.as_ref())
        else {
            return Ok(None);
        };
        let Processor::Image(processor) = self.processors.get(id).ok_or_else(|| {
            Problem::error(Code::UnknownReference, format!("the plan has no processor `{id}`"))
                .at("data.reader.processor")
                .hint(crate::wording::suggestion(id, self.processors.keys()))
        })?;
        Ok(Some(processor))
    }
}

fn unsupported_format(document: &Value) -> Option<Problem> {
    let (message, hint) = match document["format"].as_u64() {
        Some(format) if format == u64::from(FORMAT) => return None,
        Some(format) if format > u64::from(FORMAT) => (
            format!("the plan has format {format}, and this release reads up to {FORMAT}"),
            "upgrade recipec",
        ),
        _ => (
            format!("this is not a plan: its `format` is {}", brief(&document["format"])),
            "make one with `recipec build`",
        ),
    };
    Some(Problem::error(Code::UnsupportedFormat, message).at("format").hint(hint))
}
