//! `generate`.

use std::path::Path;

use recipec_data::{files, text};
use recipec_plan::{Code, Problem, Result};
use recipec_train::{Generator, Sampling};
use serde_json::json;

use crate::arguments::Generate;
use crate::console::Console;

const MAX_PROMPT_FILE_BYTES: u64 = 256 << 20;

pub fn generate(arguments: &Generate, console: &Console) -> Result<()> {
    let prompts = match &arguments.prompts {
        Some(path) => read_prompts(path)?,
        None => vec![arguments.prompt.clone()],
    };
    let generator = console.reporting(|problems| {
        Generator::load(&arguments.run, arguments.engine.kernels, problems)
    })?;
    for (index, prompt) in (0..).zip(&prompts) {
        let sampling = Sampling {
            temperature: if arguments.greedy { 0.0 } else { arguments.temperature },
            top_k: arguments.top_k.map(Into::into),
            top_p: arguments.top_p,
            seed: arguments.seed.wrapping_add(index),
        };
        let ids = console.reporting(|problems| generator.encode_prompt(prompt, problems))?;
        let stream = |text: &str| if console.json { Ok(()) } else { console.write(text) };
        stream(if index > 0 { "\n" } else { "" })?;
        stream(prompt)?;
        let mut text = String::new();
        let (tokens, stop) =
            generator.generate(&ids, arguments.max_tokens, &sampling, |piece| {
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
    let text =
        text::decode(&files::read_limited(path, MAX_PROMPT_FILE_BYTES)?).ok_or_else(|| {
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
