//! The options that say which plugins run, and within what limits.

use clap::Args;
use recipec_compiler::Component;
use recipec_plan::schema::Provenance;
use recipec_plan::wording::listed;
use recipec_plan::wording::parse_byte_size;
use recipec_plan::{Code, Problem, Problems, Result};
use recipec_sandbox::Limits;
use recipec_store::files;
use recipec_store::inputs::Binding;

use crate::builtins;

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Sandbox")]
pub struct Sandboxing {
    /// Add a plugin, or replace a built-in one
    #[arg(long = "plugin", value_name = "NAME=FILE")]
    plugins: Vec<Binding>,
    /// About the instructions in one call [default: 4e9, and 5,000 for each byte that it opens]
    #[arg(long, value_name = "N", value_parser = count)]
    sandbox_fuel: Option<u64>,
    /// The time that one call computes [default: 60, and 10 for each MB that it opens]
    #[arg(long, value_name = "N", value_parser = count)]
    sandbox_seconds: Option<u64>,
    /// The memory of one call, and of compiling a component [default: 768MiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    sandbox_memory: Option<u64>,
    /// One reply, and all plugins' replies together [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    sandbox_reply: Option<u64>,
    /// Calls to the host in one call [default: 100000, and 1 for each kB that it opens]
    #[arg(long, value_name = "N", value_parser = count)]
    sandbox_host_calls: Option<u64>,
    /// What one call prints [default: 64KiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    sandbox_log: Option<u64>,
    /// A component's file [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    sandbox_component_size: Option<u64>,
    /// The time to compile a component, which happens once [default: 300]
    #[arg(long, value_name = "N", value_parser = count)]
    sandbox_compile_seconds: Option<u64>,
}

fn count(text: &str) -> Result<u64, &'static str> {
    let number = text.parse::<f64>().ok().filter(|n| *n >= 1.0 && n.fract() == 0.0);
    number.map(|n| n as u64).ok_or("expected a whole number of 1 or more")
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    parse_byte_size(text).map(|bytes| bytes as u64).ok_or("expected a size, as in 512KiB or 2GiB")
}

impl Sandboxing {
    pub fn limits(&self) -> Limits {
        let usual = Limits::USUAL;
        Limits {
            fuel: self.sandbox_fuel.unwrap_or(usual.fuel),
            seconds: self.sandbox_seconds.unwrap_or(usual.seconds),
            memory_bytes: self.sandbox_memory.unwrap_or(usual.memory_bytes),
            reply_bytes: self.sandbox_reply.unwrap_or(usual.reply_bytes),
            host_calls: self.sandbox_host_calls.unwrap_or(usual.host_calls),
            log_bytes: self.sandbox_log.unwrap_or(usual.log_bytes),
            component_bytes: self.sandbox_component_size.unwrap_or(usual.component_bytes),
            compile_seconds: self.sandbox_compile_seconds.unwrap_or(usual.compile_seconds),
        }
    }

    /// No more of it than the sandbox needs to refuse one that is too large.
    pub fn read(&self, name: String, path: &std::path::Path) -> Result<Component> {
        Ok(Component {
            name,
            bytes: files::read_start(path, self.limits().component_bytes.saturating_add(1))?,
        })
    }

    /// The user's come first, and the last of a name before the others.
    pub fn plugins(&self) -> Result<Vec<Component>> {
        let own = self
            .plugins
            .iter()
            .rev()
            .map(|Binding { name, source }| self.read(name.clone(), source));
        own.chain(builtins::plugins().into_iter().map(Ok)).collect()
    }

    pub fn require_all_used(&self, Provenance { plugins: used, .. }: &Provenance) -> Result<()> {
        let mut problems = Problems::default();
        for Binding { name, .. } in
            self.plugins.iter().filter(|plugin| !used.contains_key(&plugin.name))
        {
            let problem =
                Problem::error(Code::NoEffect, format!("the recipe never calls a plugin `{name}`"));
            problems.push(
                problem
                    .at("--plugin")
                    .hint(format!("with these inputs it calls {}", listed(used.keys()))),
            );
        }
        problems.stop_on_error()
    }

    /// For a command that starts no guest.
    pub fn require_unused(&self) -> Result<()> {
        let problem = Problem::error(
            Code::NoEffect,
            "no recipe or plugin runs here, so `--plugin` and the sandbox's limits change nothing",
        );
        if *self == Self::default() {
            Ok(())
        } else {
            Err(problem.hint("give them to `recipec build`").into())
        }
    }
}
