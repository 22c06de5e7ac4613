//! Shows a problem with the lines that it is about.

mod origins;

use annotate_snippets::{AnnotationKind, Element, Group, Level, Origin, Renderer, Snippet};
use recipec_plan::wording::printable;
use recipec_plan::{Problem, Severity};

pub use self::origins::Origins;
use self::origins::Quote;

/// Any part may come from a guest or a data set, so all of it is made printable first.
pub fn render(problem: &Problem, origins: &Origins, is_coloured: bool) -> String {
    let level = match problem.severity {
        Severity::Error => Level::ERROR,
        Severity::Warning => Level::WARNING,
        Severity::Note => Level::NOTE,
    };
    let code = printable(&problem.code).replace('\n', " ");
    let mut group = Group::with_title(level.primary_title(printable(&problem.message)).id(code));
    let places: Vec<_> = problem.at.iter().flat_map(|at| at.lines()).map(shortened).collect();
    let quotes = match (places.first(), &problem.excerpt) {
        (Some(place), Some(record)) => Vec::from_iter(Quote::of_record(place, record)),
        (Some(place), None) => origins.quotes(place, &problem.message),
        (None, _) => Vec::new(),
    };
    let is_first_quoted = quotes.first().is_some_and(Quote::is_primary);
    if let Some(first) = places.first().filter(|_| !is_first_quoted) {
        group = group.element(Origin::path(printable(first)));
    }
    group = group.elements(quotes.into_iter().map(snippet));
    let others = places.iter().skip(1).map(|place| ("also", printable(place)));
    let footer = |(name, text): (&'static str, String)| Level::HELP.with_name(name).message(text);
    group = group.elements(
        others.chain(problem.hint.iter().map(|hint| ("hint", printable(hint)))).map(footer),
    );
    if is_coloured { Renderer::styled() } else { Renderer::plain() }.render(&[group])
}

fn snippet(Quote { place, text, marks }: Quote) -> Element<'static> {
    let marks = marks.into_iter().map(|mark| match mark.label {
        Some(label) => AnnotationKind::Primary.span(mark.span).label(label),
        None => AnnotationKind::Context.span(mark.span),
    });
    let snippet = Snippet::source(text).annotations(marks);
    match place {
        Some((path, line)) => snippet.path(printable(&path)).line_start(line).into(),
        None => snippet.path("command line").line_numbering(false).into(),
    }
}

/// Without the current folder.
fn shortened(place: &str) -> &str {
    let here = std::env::current_dir().unwrap_or_default();
    let within = here.to_str().and_then(|here| place.strip_prefix(here)?.strip_prefix('/'));
    within.filter(|_| here.is_absolute()).unwrap_or(place)
}
