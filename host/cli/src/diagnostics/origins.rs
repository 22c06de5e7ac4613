//! Finds where the user wrote what a problem is about: in a `--set`, a settings file or the plan.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use recipec_data::text;
use recipec_plan::overrides::Setting;
use recipec_plan::wording::printable;
use recipec_store::files;
use serde_json::value::RawValue;

use crate::yaml::YamlFile;

/// Larger plans are nearly all vocabulary, and would be read again for each problem.
const MOST_PLAN_BYTES: u64 = 32 << 20;
const MOST_MARKED_BYTES: usize = 70;
const CONTEXT_BYTES: usize = 40;
const MOST_QUOTED_PROBLEMS: usize = 20;

#[derive(Default)]
pub struct Origins {
    pub settings: Vec<Setting>,
    /// With the keys that flags set in its place.
    pub file: Option<(YamlFile, Vec<String>)>,
    plan: Option<PathBuf>,
    plan_text: OnceCell<Option<String>>,
    searches: Cell<usize>,
}

/// One printable line, with some of it marked.
pub(super) struct Quote {
    /// Its file and line; none for the command line.
    pub place: Option<(String, usize)>,
    pub text: String,
    pub marks: Vec<Mark>,
}

pub(super) struct Mark {
    pub span: Range<usize>,
    /// Only the problem's own place has one.
    pub label: Option<String>,
}

impl Quote {
    pub fn is_primary(&self) -> bool {
        self.marks.iter().any(|mark| mark.label.is_some())
    }

    /// `place` is a file and a line, perhaps with the record's number after it.
    pub fn of_record(place: &str, record: &str) -> Option<Self> {
        let (path, rest) = place.rsplit_once(':')?;
        let (line, number) = rest.split_once(' ').unwrap_or((rest, ""));
        let mut quote = Self {
            place: Some((path.into(), line.parse().ok()?)),
            text: String::new(),
            marks: Vec::new(),
        };
        quote.mark(record, Some(number.trim_matches(['(', ')'])));
        Some(quote)
    }

    fn mark(&mut self, text: &str, label: Option<&str>) {
        let start = self.text.len();
        let kept = text.floor_char_boundary(MOST_MARKED_BYTES);
        self.text += &printable(&text[..kept]).replace('\n', " ");
        self.text += if kept < text.len() { "…" } else { "" };
        self.marks.push(Mark { span: start..self.text.len(), label: label.map(printable) });
    }
}

impl Origins {
    pub fn point_into(&mut self, plan: &Path) {
        self.plan = Some(plan.to_owned());
        self.plan_text = OnceCell::new();
    }

    /// Of the field at `place`, and then of the others that the message names.
    pub(super) fn quotes(&self, place: &str, message: &str) -> Vec<Quote> {
        let named = message
            .split('`')
            .skip(1)
            .step_by(2)
            .filter(|name| name.contains('.') && *name != place);
        let fields =
            [(place, Some(place))].into_iter().chain(named.take(4).map(|name| (name, None)));
        let mut typed = Quote { place: None, text: String::new(), marks: Vec::new() };
        let mut quotes = Vec::new();
        self.searches.set(self.searches.get() + 1);
        for (field, label) in fields {
            let setting = self.setting_of(field);
            if let Some(quote) = self.in_file(setting.map_or(field, |it| &it.key), label) {
                quotes.push(quote);
                continue;
            }
            let Some(Setting { key, text }) = setting else {
                quotes.extend(self.in_plan(field, label));
                continue;
            };
            typed.text += if typed.text.is_empty() { "--set " } else { " --set " };
            typed.mark(&format!("{key}={text}"), label.map(|at| if at == key { "" } else { at }));
        }
        quotes.extend(Some(typed).filter(|typed| !typed.marks.is_empty()));
        quotes.sort_by_key(|quote| !quote.is_primary());
        if !quotes.first().is_some_and(Quote::is_primary) {
            quotes.clear();
        }
        quotes
    }

    /// The field's own, a recipe's parameter of its name, or one within the section.
    fn setting_of(&self, field: &str) -> Option<&Setting> {
        let is_inside = |inner: &str, outer: &str| {
            inner.strip_prefix(outer).is_some_and(|rest| rest.starts_with(['.', '[']))
        };
        let last = |is_it: &dyn Fn(&str) -> bool| {
            self.settings.iter().rfind(|setting| is_it(&setting.key))
        };
        last(&|key| key == field || is_inside(field, key))
            .or_else(|| last(&|key| field.rsplit('.').next() == Some(key)))
            .or_else(|| last(&|key| field.contains('.') && is_inside(key, field)))
    }

    fn in_file(&self, key: &str, label: Option<&str>) -> Option<Quote> {
        let (file, flagged) =
            self.file.as_ref().filter(|_| self.searches.get() <= MOST_QUOTED_PROBLEMS)?;
        let is_set = key.starts_with("inputs.") || self.settings.iter().any(|it| it.key == key);
        let line = file.line_of(key).filter(|_| is_set && !flagged.iter().any(|it| it == key))?;
        let place = Some((file.path.display().to_string(), line));
        let mut quote = Quote { place, text: String::new(), marks: Vec::new() };
        quote.mark(
            file.text.lines().nth(line - 1)?.trim(),
            label.map(|at| if at == key { "" } else { at }),
        );
        Some(quote)
    }

    fn in_plan(&self, field: &str, label: Option<&str>) -> Option<Quote> {
        let path = self.plan.as_ref().filter(|_| self.searches.get() <= MOST_QUOTED_PROBLEMS)?;
        let read = || text::decode(&files::read_limited(path, MOST_PLAN_BYTES).ok()?);
        let plan = self.plan_text.get_or_init(read).as_ref()?;
        let span = locate(plan, field, label.is_some())?;
        let line_start = plan[..span.start].rfind('\n').map_or(0, |end| end + 1);
        let before = &plan[line_start
            .max(plan.ceil_char_boundary(span.start.saturating_sub(CONTEXT_BYTES)))
            ..span.start];
        let line = 1 + plan[..span.start].matches('\n').count();
        let mut quote = Quote {
            place: Some((path.display().to_string(), line)),
            text: printable(before),
            marks: Vec::new(),
        };
        quote.mark(plan[span].lines().next()?, label);
        Some(quote)
    }
}

/// The bytes of a field's key and value. For one that is absent, those of what should hold it may do.
fn locate(plan: &str, field: &str, parent_will_do: bool) -> Option<Range<usize>> {
    let (mut value, mut found) = (plan, None);
    for step in field.split(['.', '[']) {
        let child = match step.strip_suffix(']').and_then(|index| index.parse::<usize>().ok()) {
            Some(index) => serde_json::from_str::<Vec<&RawValue>>(value).ok()?.get(index).copied(),
            None => serde_json::from_str::<BTreeMap<String, &RawValue>>(value).ok()?.remove(step),
        };
        let Some(child) = child else { return found.filter(|_| parent_will_do) };
        value = child.get();
        let start = value.as_ptr() as usize - plan.as_ptr() as usize;
        let before = plan[..start].trim_end().trim_end_matches(':').trim_end();
        let key = before.strip_suffix(&format!("\"{step}\"")).map(str::len);
        found = Some(key.unwrap_or(start)..start + value.len());
    }
    found
}
