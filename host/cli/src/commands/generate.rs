//! `generate`.

use std::path::{Path, PathBuf};

use recipec_data::text;
use recipec_plan::schema::Reader;
use recipec_plan::{Code, Problem, Result, cells};
use recipec_store::files;
use recipec_train::{Decoding, Generator, Sampling, Stop};
use serde_json::json;

use crate::arguments::Generate;
use crate::console::Console;

const MAX_FILE_BYTES: u64 = 256 << 20;

pub fn generate(arguments: &Generate, console: &Console) -> Result<()> {
    let prompts = match &arguments.prompts {
        Some(path) => read_prompts(path)?,
        None => vec![arguments.prompt.clone()],
    };
    let read = |path: &PathBuf| {
        Ok((path.display().to_string(), files::read_limited(path, MAX_FILE_BYTES)?))
    };
    let pictures = arguments.images.iter().map(read).collect::<Result<Vec<_>>>()?;
    let trained = super::trained::load(
        &arguments.checkpoint,
        &arguments.checkpoint.inputs,
        Some(&arguments.engine.hardware()),
        console,
    )?;
    let generator = trained.generator()?;
    let sampling = |usual_temperature, index| Sampling {
        temperature: if arguments.greedy {
            0.0
        } else {
            arguments.temperature.unwrap_or(usual_temperature)
        },
        top_k: arguments.top_k.map(Into::into),
        top_p: arguments.top_p,
        seed: arguments.seed.unwrap_or(0).wrapping_add(index),
    };
    if let Some(count) = arguments.rows {
        return write_rows(&generator, count, &sampling(1.0, 0), console);
    }
    if let Reader::Table(_) = trained.plan.data.reader {
        let problem =
            Problem::error(Code::Conflict, "this model writes the rows of a table, not text");
        return Err(problem.hint("ask for some with `--rows N`").into());
    }
    let Generate { greedy, temperature, top_k, top_p, seed, .. } = arguments;
    let is_sampled =
        *greedy || temperature.or(*top_p).is_some() || top_k.is_some() || seed.is_some();
    let beams = arguments.beams.or(generator.usual_beams().filter(|_| !is_sampled));
    let is_answer = generator.replies();
    // Translations keep to the lines of their sources.
    let is_by_line = generator.usual_beams().is_some();
    let mut index = 0;
    for prompt in &prompts {
        if prompt.trim().is_empty() && arguments.prompts.is_some() {
            if is_by_line {
                console.result(
                    "",
                    &json!({ "prompt": prompt, "text": "", "tokens": 0, "ending": Stop::EndToken }),
                )?;
            }
            continue;
        }
        let decoding = beams.map_or(Decoding::Sampled(sampling(0.8, index)), Decoding::Beams);
        let start = console.reporting(|problems| generator.prompt(prompt, &pictures, problems))?;
        let stream = |text: &str| if console.json { Ok(()) } else { console.write(text) };
        stream(if index > 0 && !is_by_line { "\n" } else { "" })?;
        stream(if is_answer { "" } else { prompt })?;
        let mut text = String::new();
        let (tokens, stop) =
            generator.generate(start, arguments.max_tokens, &decoding, |piece| {
                // The space after "ASSISTANT:" belongs to the template.
                let piece = if is_answer && text.is_empty() { piece.trim_start() } else { piece };
                text.push_str(piece);
                stream(piece)
            })?;
        console.result(
            "",
            &json!({ "prompt": prompt, "text": text, "tokens": tokens, "ending": stop }),
        )?;
        index += 1;
    }
    Ok(())
}

/// As CSV, or with `--json` as an object for each row.
fn write_rows(
    generator: &Generator,
    count: u64,
    sampling: &Sampling,
    console: &Console,
) -> Result<()> {
    let mut header = None;
    generator.rows(count, sampling, |cells| {
        let is_header = header.is_none();
        let names = header.get_or_insert_with(|| cells.to_vec());
        if is_header && console.json {
            return Ok(());
        }
        let line = Vec::from_iter(cells.iter().map(|cell| csv_cell(cell))).join(",");
        let object = names.iter().cloned().zip(cells.iter().cloned()).collect();
        // A line without any text would be taken for no row.
        console.result(if line.is_empty() { "\"\"" } else { &line }, &object)
    })
}

/// An apostrophe keeps a spreadsheet from running text as a formula.
fn csv_cell(cell: &str) -> String {
    let is_amount = |comma| cells::number(&cells::Signed::of(cell).bare(comma), comma).is_some();
    let is_formula = cell.starts_with(['=', '+', '-', '@', '\t', '\r'])
        && cell != "-"
        && ![false, true].into_iter().any(is_amount);
    let text = format!("{}{cell}", if is_formula { "'" } else { "" });
    if text.contains([',', ';', '"', '\t', '\n', '\r']) {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text
    }
}

fn read_prompts(path: &Path) -> Result<Vec<String>> {
    let path = if path == "-" { Path::new("/dev/stdin") } else { path };
    let text = text::decode(&files::read_limited(path, MAX_FILE_BYTES)?).ok_or_else(|| {
        Problem::error(Code::BadEncoding, "the prompts are not UTF-8")
            .at(path.display())
            .hint("save them as UTF-8")
    })?;
    let prompts: Vec<_> =
        text.replace("\r\n", "\n").trim_end().split(['\n', '\r']).map(str::to_owned).collect();
    if text.trim().is_empty() {
        let problem =
            Problem::error(Code::EmptyData, "the file holds no prompt").at(path.display());
        return Err(problem.hint("write one on each line").into());
    }
    Ok(prompts)
}
