//! The host's side of the WIT imports.

use std::sync::Arc;

use recipec_plan::{Code, Problem, Problems, Severity};
use wasmtime::component::{Resource, ResourceTable};

use self::recipe::recipec::abi::{inputs, log, plugins, types};
use crate::limits::{Exceeded, Limits};
use crate::meter::Meter;
use crate::{GuestFile, GuestRecords, Host, Reply};

const MAX_READ_BYTES: u32 = 16 << 20;
const MAX_OPEN_FILES: usize = 64;
const MAX_PROBLEMS: usize = 200;
const MAX_PROBLEM_BYTES: usize = 16 << 10;
/// What the host's work counts as, in bytes that are only copied.
const ENTRY_BYTES: usize = 1000;
const HEAD_BYTES: usize = 1 << 18;
const PARSING_COST: usize = 10;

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
            "recipec:abi/log": crate::bindings::recipe::recipec::abi::log,
            "recipec:abi/inputs": crate::bindings::recipe::recipec::abi::inputs,
        },
    });
}

pub(crate) struct State {
    host: Arc<dyn Host>,
    table: ResourceTable,
    open_files: usize,
    pub meter: Meter,
    pub random_draws: u64,
}

/// The outer error traps the guest; the inner one is handed to it.
type Answer<T> = wasmtime::Result<Result<T, types::Problem>>;

impl State {
    pub fn new(host: Arc<dyn Host>, limits: Limits) -> Self {
        Self {
            host,
            table: ResourceTable::new(),
            open_files: 0,
            meter: Meter::new(limits),
            random_draws: 0,
        }
    }

    fn hold<T: Send + 'static>(&mut self, opened: Result<T, Problems>) -> Answer<Resource<T>> {
        if self.open_files == MAX_OPEN_FILES {
            return Err(Exceeded::fixed(format!("{MAX_OPEN_FILES} open files")).into());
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
        self.meter.file_call()?;
        let names = self.host.entries(&source, &path);
        let bytes = names.iter().flatten().map(|name| name.len() + ENTRY_BYTES).sum::<usize>();
        self.meter.transfer(source.len() + path.len() + bytes)?;
        Ok(names.map_err(lower_first))
    }

    fn open(&mut self, source: String, path: String) -> Answer<Resource<OpenFile>> {
        self.meter.file_call()?;
        self.meter.transfer(source.len() + path.len())?;
        let file = self.host.open(&source, &path);
        self.meter.credit(source, &path, file.as_ref().map_or(0, |file| file.size()));
        self.hold(file.map(OpenFile))
    }

    fn open_records(
        &mut self,
        source: String,
        path: String,
        options: String,
    ) -> Answer<Resource<OpenRecords>> {
        self.meter.file_call()?;
        let bytes = self.host.size_of_records(&source, &path);
        self.meter.credit(source.clone(), &path, bytes);
        let head = HEAD_BYTES.min(bytes as usize);
        self.meter.transfer(source.len() + path.len() + options.len() + head)?;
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
            return Err(Exceeded::fixed(format!("{} MiB in one read", MAX_READ_BYTES >> 20)).into());
        }
        let bytes = self.table.get_mut(&file)?.0.read(offset, len);
        self.meter.transfer(bytes.as_ref().map_or(0, Vec::len))?;
        Ok(bytes.map_err(lower_first))
    }

    fn drop(&mut self, file: Resource<OpenFile>) -> wasmtime::Result<()> {
        self.release(file)
    }
}

impl inputs::HostRecords for State {
    fn next(&mut self, records: Resource<OpenRecords>, limit: u32) -> Answer<Option<String>> {
        self.meter.host_call()?;
        let batch = self.table.get_mut(&records)?.0.next(limit);
        self.meter
            .transfer(PARSING_COST * batch.iter().flatten().map(String::len).sum::<usize>())?;
        Ok(batch.map_err(lower_first))
    }

    fn drop(&mut self, records: Resource<OpenRecords>) -> wasmtime::Result<()> {
        self.release(records)
    }
}

impl log::Host for State {
    fn write(&mut self, text: String) -> wasmtime::Result<()> {
        self.meter.host_call()?;
        self.meter.write_log(text.bytes())
    }
}

impl plugins::Host for State {
    fn describe(&mut self, plugin: String, request: String) -> wasmtime::Result<types::Reply> {
        self.meter.plugin_call()?;
        self.meter.transfer(PARSING_COST * (plugin.len() + request.len()))?;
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
        return Err(Exceeded::fixed(format!("{MAX_PROBLEMS} problems in one reply")).into());
    }
    let mut problems = Problems::default();
    for raw in reply.problems {
        let texts = [&raw.code, &raw.message].into_iter().chain(&raw.at).chain(&raw.hint);
        if texts.map(String::len).sum::<usize>() > MAX_PROBLEM_BYTES {
            return Err(
                Exceeded::fixed(format!("{} KiB in one problem", MAX_PROBLEM_BYTES >> 10)).into()
            );
        }
        let mut problem = Problem::new(SEVERITIES[raw.severity as usize].0, raw.code, raw.message);
        problem.at = raw.at;
        problem.hint = raw.hint;
        problems.push(problem);
    }
    Ok(Reply { value: reply.value, problems })
}
