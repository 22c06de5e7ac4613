//! `generate`.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use recipec_compiler::pictures_folder;
use recipec_data::{Before, Prompt, Prompts, Sample, text};
use recipec_plan::schema::Reader;
use recipec_plan::{Code, Problem, Problems, Result};
use recipec_store::files::{self, IoContext};
use recipec_store::inputs::{Binding, LinkPolicy};
use recipec_store::{Cache, Environment};
use recipec_train::{Decoding, Generator, Progress, Request, Sampling, Stored, Trained};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::pretrained::Material;
use super::rows::write_rows;
use super::trained::open;
use crate::arguments::Generate;
use crate::console::Console;

const MAX_FILE_BYTES: u64 = 256 << 20;
const STANDARD_INPUT: &str = "standard input";

enum Asked {
    One(String),
    Lines(Vec<String>),
    Records(Prompts),
    Chat,
}

fn unused(what: &str, why: &str) -> Problems {
    Problem::error(Code::NoEffect, format!("`{what}` has no effect: {why}"))
        .hint("leave it out")
        .into()
}

pub fn generate(arguments: &Generate, console: &Console) -> Result<()> {
    let subject = &arguments.subject;
    let read = |path: &PathBuf| {
        Ok((path.display().to_string(), files::read_limited(path, MAX_FILE_BYTES)?))
    };
    let pictures = arguments.images.iter().map(read).collect::<Result<Vec<_>>>()?;
    let (images, inputs): (Vec<_>, Vec<_>) =
        subject.checkpoint.inputs.iter().cloned().partition(|it| it.name == "images");
    let chats = arguments.chat || arguments.system.is_some();
    let has_records = |path: &PathBuf| Material::of(path, &[]) == Material::Conversations;
    let needs_template = chats || arguments.prompts.as_ref().is_some_and(has_records);
    let material = if needs_template { Material::Conversations } else { Material::Either };
    let stored = open((subject, &inputs), material, &arguments.sandboxing, console)?;
    if chats && stored.chat.is_none() {
        let flag = if arguments.chat { "--chat" } else { "--system" };
        return Err(unused(flag, "this model was not trained on conversations"));
    }
    if subject.batch.is_some() && arguments.prompts.is_none() {
        return Err(unused("--batch", "only `--prompts` gives several"));
    }
    let asked = read_asked(arguments, &stored, &images, console)?;
    match asked {
        Asked::Records(_) if !pictures.is_empty() => {
            Err(unused("--image", "records name their own"))
        }
        Asked::Records(_) => Ok(()),
        _ if !images.is_empty() => Err(unused("images", "only records name pictures in a folder")),
        _ => Ok(()),
    }?;

    let trained = console
        .reporting(|problems| Trained::load(stored, &subject.engine.hardware(), problems))?;
    let before = Before { system: arguments.system.clone(), exchanges: Vec::new() };
    let generator = trained.generator()?.with_batch(subject.batch.map(Into::into));
    let mut writer = Writer { arguments, console, generator, pictures, before };
    if let Some(count) = arguments.rows {
        return write_rows(&writer.generator, count, &writer.sampling(1.0), console);
    }
    if let Reader::Table(_) = trained.stored.plan.data.reader {
        let problem =
            Problem::error(Code::Conflict, "this model writes the rows of a table, not text");
        return Err(problem.hint("ask for some with `--rows N`").into());
    }
    match asked {
        Asked::One(prompt) => writer.reply_to(&prompt).map(drop),
        Asked::Lines(prompts) => writer.reply_to_lines(&prompts),
        Asked::Records(records) => writer.answer_all(&records, &trained.stored),
        Asked::Chat => writer.chat(),
    }
}

fn read_asked(
    arguments: &Generate,
    stored: &Stored,
    images: &[Binding],
    console: &Console,
) -> Result<Asked> {
    let Some(named) = &arguments.prompts else {
        return Ok(if arguments.chat { Asked::Chat } else { Asked::One(arguments.prompt.clone()) });
    };
    let (source, name) = match named == "-" {
        true => (Path::new("/dev/stdin"), Path::new(STANDARD_INPUT)),
        false => (&**named, &**named),
    };
    // A pipe can be read only once.
    let spooled = (!source.is_file() || named == "-").then(|| -> Result<_> {
        let bytes = files::read_limited(source, MAX_FILE_BYTES)?;
        NamedTempFile::new()
            .and_then(|mut file| file.write_all(&bytes).map(|()| file))
            .or_cannot("copy", name)
    });
    let spooled = spooled.transpose()?;
    let path = spooled.as_ref().map_or(source, NamedTempFile::path);

    let links = LinkPolicy::allowing(&arguments.subject.links.allow_read)?;
    let folder = pictures_folder(&stored.plan, &stored.folder, images, &links)?;
    let environment = Environment { cache: &Cache::from_environment()?, progress: console };
    match Prompts::read((path, name), &stored.plan, folder, environment)? {
        Some(records) => Ok(Asked::Records(records)),
        None => read_lines(path, name).map(Asked::Lines),
    }
}

fn read_lines(path: &Path, name: &Path) -> Result<Vec<String>> {
    let text = text::decode(&files::read_limited(path, MAX_FILE_BYTES)?).ok_or_else(|| {
        Problem::error(Code::BadEncoding, "the prompts are not UTF-8")
            .at(name.display())
            .hint("save them as UTF-8")
    })?;
    if text.trim().is_empty() {
        let problem =
            Problem::error(Code::EmptyData, "the file holds no prompt").at(name.display());
        return Err(problem.hint("write one on each line").into());
    }
    Ok(text.replace("\r\n", "\n").trim_end().split(['\n', '\r']).map(str::to_owned).collect())
}

struct Writer<'a> {
    arguments: &'a Generate,
    console: &'a Console,
    generator: Generator<'a>,
    pictures: Vec<(String, Vec<u8>)>,
    before: Before,
}

struct Heading {
    /// Shown in front of the text.
    lead: String,
    /// What was asked.
    fields: Value,
}

impl Writer<'_> {
    fn sampling(&self, usual_temperature: f64) -> Sampling {
        let Generate { greedy, temperature, top_k, top_p, seed, .. } = *self.arguments;
        Sampling {
            temperature: if greedy { 0.0 } else { temperature.unwrap_or(usual_temperature) },
            top_k: top_k.map(Into::into),
            top_p,
            seed: seed.unwrap_or(0).wrapping_add(self.before.exchanges.len() as u64),
        }
    }

    fn decoding(&self) -> Decoding {
        let Generate { greedy, temperature, top_k, top_p, seed, beams, .. } = *self.arguments;
        let is_sampled =
            greedy || temperature.or(top_p).is_some() || top_k.is_some() || seed.is_some();
        let beams = beams.or(self.generator.usual_beams().filter(|_| !is_sampled));
        beams.map_or(Decoding::Sampled(self.sampling(0.8)), Decoding::Beams)
    }

    /// Translations keep to the lines of their sources.
    fn is_by_line(&self) -> bool {
        self.generator.usual_beams().is_some()
    }

    /// Returns the last text.
    fn write(
        &self,
        prompts: impl IntoIterator<Item = Result<(Sample, Heading)>>,
    ) -> Result<String> {
        let (console, max_tokens) = (self.console, self.arguments.max_tokens);
        let stream = |text: &str| if console.json { Ok(()) } else { console.write(text) };
        let requests = (prompts.into_iter())
            .map(|asked| asked.map(|(prompt, label)| Request { label, prompt, max_tokens }));
        let (mut text, mut gap) = (String::new(), "");
        self.generator.generate(requests, self.decoding(), |heading, progress| match progress {
            Progress::Start => {
                text.clear();
                stream(gap).and_then(|()| stream(&heading.lead))
            }
            Progress::Text(piece) => {
                // The space after "ASSISTANT:" belongs to the template.
                let is_first = self.generator.replies() && text.is_empty();
                let piece = if is_first { piece.trim_start() } else { piece };
                text.push_str(piece);
                stream(piece)
            }
            Progress::End(tokens, stop) => {
                gap = if self.is_by_line() { "" } else { "\n" };
                let mut fields = heading.fields.clone();
                (fields["text"], fields["tokens"], fields["ending"]) =
                    (json!(text), json!(tokens), json!(stop));
                console.result("", &fields)
            }
        })?;
        Ok(text)
    }

    fn start_of(&self, prompt: &str) -> Result<(Sample, Heading)> {
        let start = self.console.reporting(|problems| {
            self.generator.prompt((&self.before, prompt), &self.pictures, problems)
        })?;
        let lead = if self.generator.replies() { String::new() } else { prompt.to_owned() };
        Ok((start, Heading { lead, fields: json!({ "prompt": prompt }) }))
    }

    fn reply_to(&self, prompt: &str) -> Result<String> {
        self.write([self.start_of(prompt)])
    }

    fn reply_to_lines(&self, prompts: &[String]) -> Result<()> {
        let start_of = |prompt: &String| match prompt.trim().is_empty() {
            true => self.is_by_line().then(|| {
                let fields = json!({ "prompt": prompt });
                Ok((Sample::default(), Heading { lead: String::new(), fields }))
            }),
            false => Some(self.start_of(prompt)),
        };
        self.write(prompts.iter().filter_map(start_of)).map(drop)
    }

    fn answer_all(&self, records: &Prompts, stored: &Stored) -> Result<()> {
        let system = self.arguments.system.as_deref();
        let each =
            || stored.chat.iter().flat_map(|chat| records.each((chat, &stored.codec), system));
        // A bad record is not to end the work half way.
        let mut faults = Problems::default();
        for prompt in each() {
            let Some(Prompt { sample, place, .. }) = faults.recover(prompt) else { continue };
            faults.extend(self.generator.require_answerable(&sample).err().map(|it| it.at(place)));
        }
        faults.stop_on_error()?;
        let start_of = |Prompt { id, text, sample, .. }| {
            let lead = if id.is_null() { String::new() } else { format!("{id}: ") };
            (sample, Heading { lead, fields: json!({ "id": id, "prompt": text }) })
        };
        self.write(each().map(|prompt| prompt.map(start_of))).map(drop)
    }

    fn chat(&mut self) -> Result<()> {
        let invite = || _ = io::stdin().is_terminal().then(|| io::stderr().write_all(b"> "));
        invite();
        for line in io::stdin().lines() {
            let line = line.or_cannot("read", Path::new(STANDARD_INPUT))?;
            if !line.trim().is_empty() {
                let answer = self.reply_to(&line)?;
                self.before.exchanges.push([line, answer]);
            }
            invite();
        }
        Ok(())
    }
}
