//! Other people's recipes and plugins. `scripts/checks/outsider.py` also compiles some.

use serde_json::json;

use crate::hostile::guest::{drafting, manifest};
use crate::support::{Scratch, repository};

#[test]
fn a_plugin_is_added_or_replaced_and_its_digest_recorded() {
    let (scratch, mut manifest) = (Scratch::new(), manifest());
    manifest["plugins"] = json!(["mine"]);
    let plugin = |name: &str| {
        std::fs::read(repository().join(format!("host/cli/components/plugins/{name}.wasm")))
            .unwrap()
    };
    scratch.write("guest.wasm", drafting(&manifest, "mine", |_| {}));
    scratch.write("mine.wasm", plugin("bytes"));
    assert!(
        scratch.ok("explain guest.wasm").stdout.contains("plugins: mine (add it with `--plugin`)")
    );
    assert!(scratch.ok("explain mine.wasm").stdout.contains("a plugin"));
    scratch.fails("build guest.wasm --input data=corpus.txt", &["--plugin mine=FILE"]);
    scratch.ok("run guest.wasm --input data=corpus.txt --plugin mine=mine.wasm --out run");
    let digests = ["guest.wasm", "mine.wasm"]
        .map(|name| recipec_store::digest::of_bytes(&scratch.read(name)));
    let recipe = &scratch.json("run/plan.json")["recipe"];
    assert_eq!(
        (&recipe["digest"], &recipe["plugins"]),
        (&json!(digests[0]), &json!({ "mine": digests[1] }))
    );

    scratch.write("other.wasm", plugin("hf-tokenizer"));
    scratch.fails("build gpt --plugin bytes=other.wasm", &["there is no tokenizer.json"]);
    scratch.fails("build gpt --plugin bytes=guest.wasm", &["is not a plugin"]);
    scratch.fails("build gpt --plugin byte=mine.wasm", &["never calls a plugin `byte`", "`bytes`"]);
    scratch.fails("run run --plugin mine=mine.wasm", &["error[no-effect]"]);
}

#[test]
fn a_repository_that_a_manifest_names_is_shown_and_can_be_overridden() {
    let (scratch, mut manifest) = (Scratch::new(), manifest());
    manifest["inputs"][0]["default"] = "hf:some/texts".into();
    scratch.write("guest.wasm", drafting(&manifest, "bytes", |_| {}));
    assert!(
        scratch
            .ok("explain guest.wasm")
            .stdout
            .contains("downloads: hf:some/texts (unless `data` is bound)")
    );
    scratch.fails("build guest.wasm", &["note[default-input]", "error[hub]", "HF_HUB_OFFLINE"]);
    scratch.ok("build guest.wasm --input data=corpus.txt");
}

#[test]
fn a_new_project_has_its_name_and_its_sdk() {
    let scratch = Scratch::new();
    for (arguments, name, files) in [
        ("--lang rust", "a-recipe", ["src/lib.rs", "sdk/recipes/sdk/Cargo.toml"]),
        ("--lang rust --plugin", "a-plugin", ["src/lib.rs", "sdk/host/schema/src/lib.rs"]),
        ("--lang python", "b-recipe", ["app.py", "sdk/recipec/__init__.py"]),
        ("--lang python --plugin", "b-plugin", ["app.py", "sdk/wit/recipec.wit"]),
    ] {
        scratch.ok(&format!("new {name} {arguments}"));
        let text = |file: &str| String::from_utf8(scratch.read(&format!("{name}/{file}"))).unwrap();
        assert!(
            text(files[0]).contains(name)
                && text("build.sh").contains(name)
                && !text(files[1]).is_empty()
        );
        scratch.fails(&format!("new {name} {arguments}"), &["error[output-in-use]"]);
    }
    scratch.fails("new 1st --lang rust", &["error[invalid-value]"]);
}
