//! Lists the files that `recipec new` copies into a project, so that the binary embeds them.

use std::path::Path;
use std::{env, fs, io};

const PARTS: [&str; 7] = [
    "Cargo.toml",
    "host/schema/Cargo.toml",
    "host/schema/src",
    "python",
    "recipes",
    "templates",
    "wit",
];

fn list(root: &Path, name: &str, entries: &mut Vec<String>) -> io::Result<()> {
    let path = root.join(name);
    if path.is_file() {
        // Cargo keeps this list when the checkout moves, so it holds no absolute path.
        let place = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/../../", {name:?})"#);
        entries.push(format!("({name:?}, include_str!({place})),\n"));
        return Ok(());
    }
    for child in fs::read_dir(path)? {
        let child = child?.file_name().to_string_lossy().into_owned();
        let is_litter =
            child == "__pycache__" || (child.starts_with('.') && !child.ends_with(".in"));
        if !is_litter {
            list(root, &format!("{name}/{child}"), entries)?;
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (root, mut entries) =
        (Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../.."), Vec::new());
    for part in PARTS {
        println!("cargo::rerun-if-changed=../../{part}");
        list(&root, part, &mut entries)?;
    }
    entries.sort();
    Ok(fs::write(
        Path::new(&env::var("OUT_DIR")?).join("sources.rs"),
        format!("&[{}]", entries.concat()),
    )?)
}
