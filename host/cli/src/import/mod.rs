//! Translates another trainer's config. Each key is translated, known to leave what is learned as
//! it is, or refused.

mod axolotl;
mod axolotl_data;
mod config;
mod llama_factory;
mod llama_factory_data;
mod translation;

use recipec_plan::{Code, Problem, Result};
use recipec_store::files;

use self::config::{Config, Refusals};
use self::translation::Translation;
use crate::arguments::Import;
use crate::settings_file::Contents;
use crate::yaml::YamlFile;

pub fn translate(Import { config: path, out, drop, gpus }: &Import) -> Result<Contents> {
    let (file, keys) = YamlFile::read(path)?;
    let refusal = |message: &str, hint: &str| {
        Err(Problem::error(Code::UnsupportedInput, message).at(path.display()).hint(hint).into())
    };
    let Ok(keys) = serde_json::to_value(keys) else {
        return refusal("a key is a list or a map", "correct the file's indentation");
    };
    let refusals = Refusals::default();
    let mut config = Config::new(keys, "", &refusals);
    let mut translation = Translation::new(files::parent(out), (*gpus).into());
    if config.has("base_model") {
        axolotl::translate(&mut config, &mut translation);
    } else if config.has("model_name_or_path") && config.flag("do_train") == Some(true) {
        llama_factory::translate(&mut config, &mut translation)?;
    } else {
        let hint = "give it one with Axolotl's `base_model`, or with LLaMA-Factory's `model_name_or_path` and `do_train`";
        return refusal("this is no training config that recipec knows", hint);
    }
    let dropped = refusals.settle(&file, drop)?;
    translation.finish(path, &dropped)
}
