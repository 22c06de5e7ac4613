//! Puts the source's serving settings into the plan, so that an export needs no source for them.

use recipec_data::export::{source_dtype, source_settings};
use recipec_plan::estimate::stored_decoder;
use recipec_plan::schema::{Dtype, Part, Reader};
use recipec_plan::{Plan, Result};

use crate::Arguments;
use crate::recipe_host::RecipeHost;

pub(crate) fn keep(plan: &mut Plan, host: &RecipeHost, arguments: &Arguments) -> Result<()> {
    let plugins = &host.plugins;
    let grants = plugins.sources_of_tokenizer(plan.data.reader.tokenizer());
    let decoder = plan.model.pretrained.iter().find(|it| it.parts.contains(&Part::Decoder));
    let model =
        host.grants.0.iter().find(|it| decoder.is_some_and(|weights| it.input == weights.input));
    let is_from = |input: &String| grants.iter().any(|grant| grant.input == *input);
    let is_the_model = model.is_some_and(|model| is_from(&model.input));
    let locations = Vec::from_iter(grants.iter().map(|grant| &grant.location));
    plan.source_settings = source_settings(&locations, is_the_model, arguments.links)?;
    if let Some((settings, model)) = plan.source_settings.as_mut().zip(model) {
        settings.dtype = source_dtype(&model.location, arguments.links)?;
        // An adapter's tokenizer keeps the model's ids.
        if plan.model.lora.iter().flat_map(|lora| &lora.adapter).any(is_from) {
            let own = source_settings(&[&model.location], true, arguments.links)?;
            settings.generation = own.unwrap_or_default().generation;
        }
    }
    let teacher_dtype = teacher_dtype(plan, host, arguments)?;
    plan.source_settings.iter_mut().for_each(|settings| settings.teacher_dtype = teacher_dtype);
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

fn teacher_dtype(plan: &Plan, host: &RecipeHost, arguments: &Arguments) -> Result<Option<Dtype>> {
    let stored = plan.teacher().and_then(|teacher| stored_decoder(&teacher.pretrained));
    let grant =
        stored.and_then(|weights| host.grants.0.iter().find(|it| it.input == weights.input));
    grant.map_or(Ok(None), |grant| source_dtype(&grant.location, arguments.links))
}

/// transformers serves a conversation that has tools with the template named `tool_use`.
fn with_template_for_tools(plan: &Plan) -> Option<String> {
    let for_tools = plan.source_settings.as_ref()?.templates.get("tool_use")?;
    let usual = plan.tokenizer().ok()?.chat_template.as_ref()?;
    // Jinja drops a template's last line end.
    let [for_tools, usual] = [for_tools, usual].map(|text| text.strip_suffix('\n').unwrap_or(text));
    Some(format!("{{% if tools is not none %}}\n{for_tools}{{%+ else %}}\n{usual}{{%+ endif %}}"))
}
