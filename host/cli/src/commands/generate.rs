//! `generate`.

use std::path::{Path, PathBuf};

use recipec_data::{files, text};
use recipec_plan::{Code, Problem, Result};
use recipec_train::Sampling;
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
        &arguments.checkpoint.run,
        &arguments.checkpoint.inputs,
        Some(&arguments.engine.hardware()),
        console,
    )?;
    let generator = trained.generator()?;
    let is_answer = trained.chat.is_some();
    for (index, prompt) in (0..).zip(&prompts) {
        let sampling = Sampling {
            temperature: if arguments.greedy { 0.0 } else { arguments.temperature },
            top_k: arguments.top_k.map(Into::into),
            top_p: arguments.top_p,
            seed: arguments.seed.wrapping_add(index),
        };
        let start = console.reporting(|problems| generator.prompt(prompt, &pictures, problems))?;
        let stream = |text: &str| if console.json { Ok(()) } else { console.write(text) };
        stream(if index > 0 { "\n" } else { "" })?;
        stream(if is_answer { "" } else { prompt })?;
        let mut text = String::new();
        let (tokens, stop) =
            generator.generate(start, arguments.max_tokens, &sampling, |piece| {
                // The space after "ASSISTANT:" belongs to the template.
                let piece = if is_answer && text.is_empty() { piece.trim_start() } else { piece };
                text.push_str(piece);
                stream(piece)
            })?;
        console.result(
            "",
            &json!({ "prompt": prompt, "text": text, "tokens": tokens, "stop": stop }),
        )?;
    }
    Ok(())
}

fn read_prompts(path: &Path) -> Result<Vec<String>> {
    let text = text::decode(&files::read_limited(path, MAX_FILE_BYTES)?).ok_or_else(|| {
        Problem::error(Code::BadEncoding, "the prompts are not UTF-8")
            .at(path.display())
            .hint("save them as UTF-8")
    })?;
    let prompts: Vec<_> = text
        .split(['\n', '\r'])
        .filter(|line| !line.trim().is_empty())
        .map(str::to_owned)
        .collect();
    if prompts.is_empty() {
        let problem =
            Problem::error(Code::EmptyData, "the file holds no prompt").at(path.display());
        return Err(problem.hint("write one on each line").into());
    }
    Ok(prompts)
}
