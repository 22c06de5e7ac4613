//! Keeps a run's metrics, events and report up to date as it trains.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use recipec_data::Prepared;
use recipec_plan::Result;
use recipec_store::layout;

use crate::events::Events;
use crate::metrics::{MetricsLog, read_metrics};
use crate::page::{RunView, render, write_page};
use crate::samples::Samples;
use crate::{Answer, StepMetrics};

const REFRESH_EVERY: Duration = Duration::from_secs(10);

pub struct Journal {
    run: PathBuf,
    log: MetricsLog,
    events: Events,
    view: RunView,
    refreshed: Option<Instant>,
}

impl Journal {
    /// Forgets the steps after `done`, which are about to be taken again. The report calls
    /// the run by `name`.
    pub fn resume(run: &Path, name: &Path, prepared: &Prepared, done: u64) -> Result<Self> {
        let log = MetricsLog::resume(run, done)?;
        let mut view = RunView::new(name, &prepared.plan, Samples::of(prepared)?);
        view.samples.write(run, prepared)?;
        let mut events = Events::replace(run)?;
        for metrics in read_metrics(run)? {
            view.curves.add(&metrics);
            events.append(&metrics)?;
        }
        events.flush()?;
        Ok(Self { run: run.to_owned(), log, events, view, refreshed: None })
    }

    pub fn append(&mut self, metrics: &StepMetrics) -> Result<()> {
        self.log.append(metrics)?;
        self.events.append(metrics).and_then(|()| self.events.flush())?;
        self.view.curves.add(metrics);
        if self.refreshed.is_none_or(|then| then.elapsed() >= REFRESH_EVERY) {
            self.refresh(true)?;
            self.refreshed = Some(Instant::now());
        }
        Ok(())
    }

    /// A checkpoint must not reach the disk before the lines that lead up to it.
    pub fn sync(&self) -> Result<()> {
        self.log.sync()
    }

    /// Writes the page a last time, however the run has ended.
    pub fn close(mut self, prepared: &Prepared, answers: &[Answer]) -> Result<()> {
        if !answers.is_empty() {
            self.view.samples.add_answers(prepared, answers)?;
            self.view.samples.write(&self.run, prepared)?;
        }
        self.refresh(false)
    }

    fn refresh(&self, is_live: bool) -> Result<()> {
        let page = render(std::slice::from_ref(&self.view), is_live)?;
        write_page(&self.run.join(layout::REPORT), &page, &[&self.run])
    }
}
