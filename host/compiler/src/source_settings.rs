//! Puts the source's serving settings into the plan, so that an export needs no source for them.

use recipec_data::export::source_settings;
use recipec_plan::schema::{Part, Reader};
use recipec_plan::{Plan, Result};

use crate::Arguments;
use crate::plugins::Plugins;

pub(crate) fn keep(plan: &mut Plan, plugins: &Plugins, arguments: &Arguments) -> Result<()> {
    let grants = plugins.sources_of_tokenizer(plan.data.reader.tokenizer());
    let mut decoders = plan.model.pretrained.iter().filter(|it| it.parts.contains(&Part::Decoder));
    let is_the_model =
        decoders.any(|weights| grants.iter().any(|grant| grant.input == weights.input));
    let locations = Vec::from_iter(grants.iter().map(|grant| &grant.location));
    plan.source_settings = source_settings(&locations, is_the_model, arguments.links)?;
    for (key, value) in plugins.tokenizer_defaults(plan.data.reader.tokenizer()) {
        plan.source_settings.get_or_insert_default().tokenizer.entry(key).or_insert(value);
    }

    let earlier = arguments.resumed.and_then(|plan| plan.data.reader.conversations());
    let template =
        with_template_for_tools(plan).filter(|_| earlier.is_none_or(|it| it.template.is_some()));
    if let Reader::Conversations(reader) = &mut plan.data.reader {
        reader.template = reader.template.take().or(template);
    }
    Ok(())
}

/// transformers serves a conversation that has tools with the template named `tool_use`.
fn with_template_for_tools(plan: &Plan) -> Option<String> {
    let for_tools = plan.source_settings.as_ref()?.templates.get("tool_use")?;
    let usual = plan.tokenizer().ok()?.chat_template.as_ref()?;
    // Jinja drops a template's last line end.
    let [for_tools, usual] = [for_tools, usual].map(|text| text.strip_suffix('\n').unwrap_or(text));
    Some(format!("{{% if tools is not none %}}\n{for_tools}{{%+ else %}}\n{usual}{{%+ endif %}}"))
}
