//! The host's side of the WIT imports.

use std::sync::Arc;

use recipec_plan::{Code, Problem, Problems, Severity};
use wasmtime::component::{Resource, ResourceTable};

use self::recipe::recipec::abi::{inputs, plugins, types};
use crate::limits::{Exceeded, Limits, Meter};
use crate::{GuestFile, GuestRecords, Host, Reply};

const MAX_READ_BYTES: u32 = 16 << 20;
const MAX_OPEN_FILES: usize = 64;
const MAX_PROBLEMS: usize = 200;

pub struct OpenFile(Box<dyn GuestFile>);
pub struct OpenRecords(Box<dyn GuestRecords>);

pub(crate) mod recipe {
    wasmtime::component::bindgen!({
        path: "../../wit",
        world: "recipe",
        imports: { default: trappable },
        with: {
            "recipec:abi/inputs.file": crate::bindings::OpenFile,
            "recipec:abi/inputs.records": crate::bindings::OpenRecords,
        },
    });
}

pub(crate) mod plugin {
    wasmtime::component::bindgen!({
        path: "../../wit",
        world: "plugin",
        imports: { default: trappable },
        with: {
            "recipec:abi/types": crate::bindings::recipe::recipec::abi::types,
            "recipec:abi/inputs": crate::bindings::recipe::recipec::abi::inputs,
        },
    });
}

pub(crate) struct State {
    host: Arc<dyn Host>,
    table: ResourceTable,
    open_files: usize,
    pub meter: Meter,
}

/// The outer error traps the guest; the inner one is handed to it.
type Answer<T> = wasmtime::Result<Result<T, types::Problem>>;

impl State {
    pub fn new(host: Arc<dyn Host>, limits: Limits) -> Self {
        Self { host, table: ResourceTable::new(), open_files: 0, meter: Meter::new(limits) }
    }

    fn hold<T: Send + 'static>(&mut self, opened: Result<T, Problems>) -> Answer<Resource<T>> {
        if self.open_files == MAX_OPEN_FILES {
            return Err(Exceeded(format!("{MAX_OPEN_FILES} open files")).into());
        }
        self.open_files += usize::from(opened.is_ok());
        match opened {
            Ok(opened) => Ok(Ok(self.table.push(opened)?)),
            Err(problems) => Ok(Err(lower_first(problems))),
        }
    }

    fn release<T: 'static>(&mut self, resource: Resource<T>) -> wasmtime::Result<()> {
        self.table.delete(resource)?;
        self.open_files -= 1;
        Ok(())
    }
}

impl types::Host for State {}

impl inputs::Host for State {
    fn entries(&mut self, source: String, path: String) -> Answer<Vec<String>> {
        self.meter.host_call()?;
        Ok(self.host.entries(&source, &path).map_err(lower_first))
    }

    fn open(&mut self, source: String, path: String) -> Answer<Resource<OpenFile>> {
        self.meter.host_call()?;
        self.hold(self.host.open(&source, &path).map(OpenFile))
    }

    fn open_records(
        &mut self,
        source: String,
        path: String,
        options: String,
    ) -> Answer<Resource<OpenRecords>> {
        self.meter.host_call()?;
        self.hold(self.host.open_records(&source, &path, &options).map(OpenRecords))
    }
}

impl inputs::HostFile for State {
    fn size(&mut self, file: Resource<OpenFile>) -> wasmtime::Result<u64> {
        self.meter.host_call()?;
        Ok(self.table.get(&file)?.0.size())
    }

    fn read(&mut self, file: Resource<OpenFile>, offset: u64, len: u32) -> Answer<Vec<u8>> {
        self.meter.host_call()?;
        if len > MAX_READ_BYTES {
            return Err(Exceeded(format!("{} MiB in one read", MAX_READ_BYTES >> 20)).into());
        }
        Ok(self.table.get_mut(&file)?.0.read(offset, len).map_err(lower_first))
    }

    fn drop(&mut self, file: Resource<OpenFile>) -> wasmtime::Result<()> {
        self.release(file)
    }
}

impl inputs::HostRecords for State {
    fn next(&mut self, records: Resource<OpenRecords>, limit: u32) -> Answer<Option<String>> {
        self.meter.host_call()?;
        Ok(self.table.get_mut(&records)?.0.next(limit).map_err(lower_first))
    }

    fn drop(&mut self, records: Resource<OpenRecords>) -> wasmtime::Result<()> {
        self.release(records)
    }
}

impl plugins::Host for State {
    fn describe(&mut self, plugin: String, request: String) -> wasmtime::Result<types::Reply> {
        self.meter.plugin_call()?;
        let Reply { value, problems } = self.host.describe(&plugin, &request);
        Ok(types::Reply { value, problems: problems.into_iter().map(lower).collect() })
    }
}

/// The WIT has room for one problem, so the rest join its message.
fn lower_first(problems: Problems) -> types::Problem {
    let joined = problems.into_iter().reduce(|mut first, next| {
        first.message = format!("{}\n{}", first.message, next.message);
        first
    });
    lower(joined.unwrap_or_else(|| Problem::error(Code::Internal, "a failure without a cause")))
}

/// The same severity on each side of the interface.
const SEVERITIES: [(Severity, types::Severity); 3] = [
    (Severity::Error, types::Severity::Error),
    (Severity::Warning, types::Severity::Warning),
    (Severity::Note, types::Severity::Note),
];

fn lower(problem: Problem) -> types::Problem {
    let Problem { severity, code, message, at, hint, .. } = problem;
    types::Problem { severity: SEVERITIES[severity as usize].1, code, message, at, hint }
}

pub(crate) fn lift(reply: types::Reply) -> wasmtime::Result<Reply> {
    if reply.problems.len() > MAX_PROBLEMS {
        return Err(Exceeded(format!("{MAX_PROBLEMS} problems in one reply")).into());
    }
    let mut problems = Problems::default();
    for raw in reply.problems {
        let mut problem = Problem::new(SEVERITIES[raw.severity as usize].0, raw.code, raw.message);
        (problem.at, problem.hint) = (raw.at, raw.hint);
        problems.push(problem);
    }
    Ok(Reply { value: reply.value, problems })
}
