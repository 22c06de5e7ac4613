//! `report.html`: one file that loads nothing. The template escapes all that it is given, and the
//! page's policy lets no script run but its own.

use std::collections::BTreeSet;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use minijinja::{Environment, context};
use recipec_data::read_plan;
use recipec_plan::{Code, Plan, Problem, Result};
use recipec_store::{files, layout};
use sha2::{Digest, Sha256};

use crate::brief::{self, side_by_side};
use crate::chart::Chart;
use crate::curves::{Curve, Curves, QUANTITIES, title_of};
use crate::metrics::read_metrics;
use crate::samples::Samples;

const TEMPLATE: &str = include_str!("page/report.html");
const STYLE: &str = include_str!("page/report.css");
const SCRIPT: &str = include_str!("page/report.js");

pub(crate) struct RunView {
    pub name: String,
    pub plan_in_brief: Vec<(String, String)>,
    pub curves: Curves,
    pub samples: Samples,
}

impl RunView {
    /// Before its first step.
    pub fn new(run: &Path, plan: &Plan, samples: Samples) -> Self {
        Self {
            name: run.display().to_string(),
            plan_in_brief: brief::of_plan(plan),
            curves: Curves::default(),
            samples,
        }
    }

    pub fn read(run: &Path) -> Result<Self> {
        let mut view = Self::new(run, &read_plan(&run.join(layout::PLAN))?, Samples::read(run)?);
        read_metrics(run)?.for_each(|metrics| view.curves.add(&metrics));
        Ok(view)
    }
}

/// Writes the page for run folders, with their curves laid over each other.
pub fn write_report(out: &Path, runs: &[impl AsRef<Path>]) -> Result<()> {
    let views = runs.iter().map(|run| RunView::read(run.as_ref())).collect::<Result<Vec<_>>>()?;
    write_page(out, &render(&views, false)?, runs)
}

/// It shows the runs' samples, and so is as private as they are.
pub(crate) fn write_page(out: &Path, page: &str, runs: &[impl AsRef<Path>]) -> Result<()> {
    let samples = Vec::from_iter(runs.iter().map(|run| run.as_ref().join(layout::SAMPLES)));
    files::write_as_private_as(out, page.as_bytes(), &samples)
}

/// Whether the text is one such page, and nothing else.
pub fn is_report(text: &str) -> bool {
    text.starts_with(TEMPLATE.split("{%").next().unwrap_or_default())
        && text.split_once("</html>").is_some_and(|(_, rest)| rest.trim().is_empty())
}

/// A page that `is_live` reloads itself.
pub(crate) fn render(runs: &[RunView], is_live: bool) -> Result<String> {
    let usual = QUANTITIES.iter().enumerate().map(|(index, quantity)| {
        let curves = Vec::from_iter(runs.iter().map(|run| &run.curves.each[index]));
        Chart::of(quantity.title, quantity.may_spike, &curves)
    });
    let names = runs.iter().flat_map(|run| run.curves.named.keys());
    let absent = Curve::default();
    let named = BTreeSet::from_iter(names).into_iter().map(|name| {
        let curves = runs.iter().map(|run| run.curves.named.get(name).unwrap_or(&absent));
        Chart::of(&title_of(name), true, &Vec::from_iter(curves))
    });
    let charts = Vec::from_iter(usual.chain(named).flatten());
    let table = |facts: fn(&RunView) -> Vec<(String, String)>| {
        side_by_side(&Vec::from_iter(runs.iter().map(facts)))
    };
    let values = context! {
        is_live,
        style => STYLE,
        script => SCRIPT,
        script_digest => BASE64_STANDARD.encode(Sha256::digest(SCRIPT)),
        names => Vec::from_iter(runs.iter().map(|run| &run.name)),
        results => table(|run| brief::results(&run.curves)),
        charts,
        samples => Vec::from_iter(runs.iter().map(|run| &run.samples)),
        plan => table(|run| run.plan_in_brief.clone()),
    };
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    // The name's ending turns the escaping on.
    let page = environment.render_named_str(layout::REPORT, TEMPLATE, values);
    page.map_err(|error| {
        Problem::error(Code::Internal, format!("the report failed: {error}")).into()
    })
}
