//! The cache: who can read it, how large it gets, and its command.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use recipec_store::files::{children, name_of};

use crate::support::{SMALL, Scratch, chat, json_lines, parse, prose};

/// The bits for the group and for others, of all that holds data below `folder`.
fn shared_modes(folder: &Path, found: &mut Vec<u32>) {
    for child in children(folder).unwrap() {
        if !["components-", "shared-"].iter().any(|start| name_of(&child).starts_with(start)) {
            found.push(child.metadata().unwrap().mode() & 0o066);
            child.is_dir().then(|| shared_modes(&child, found));
        }
    }
}

fn modes_after_building(scratch: &Scratch, umask: &str) -> Vec<u32> {
    scratch.write(
        "chats.jsonl",
        json_lines((0..30).map(|it| chat(&format!("Secret {it}?"), "Yes", &[]))),
    );
    for line in ["finetune --input data=chats.jsonl", "tabular", "gpt", "translate"] {
        assert_eq!(
            scratch.run_after(&format!("umask {umask}"), &format!("build {line}")).status,
            Some(0)
        );
    }
    let mut modes = Vec::new();
    shared_modes(&scratch.path(".cache"), &mut modes);
    assert!(modes.len() > 30);
    modes.dedup();
    modes
}

#[test]
fn the_cache_is_its_owners_alone_until_it_is_shared() {
    let scratch = Scratch::new();
    // As an earlier release left it.
    fs::create_dir_all(scratch.path(".cache/scans")).unwrap();
    fs::set_permissions(scratch.path(".cache/scans"), Permissions::from_mode(0o755)).unwrap();
    assert_eq!(modes_after_building(&scratch, "000"), [0]);

    scratch.write(".cache/diary.txt", "mine");
    scratch.fails("cache share", &["`diary.txt` is no part of the cache"]);
    fs::remove_file(scratch.path(".cache/diary.txt")).unwrap();
    let shown = parse(scratch.ok("cache share --json").stdout);
    assert!(shown["shared"] == true && shown["bytes"] == 0);
    assert_eq!(modes_after_building(&scratch, "077"), [0o060]);
}

#[test]
fn what_was_used_longest_ago_is_evicted_and_never_what_is_in_use() {
    let mut scratch = Scratch::new();
    scratch.variables.push(("RECIPEC_CACHE_LIMIT", "500kB".into()));
    // Each takes 210 kB.
    let build = |number: usize| {
        scratch.write("data.txt", prose(3300 + number));
        scratch.ok(&format!("build gpt --input data=data.txt {SMALL}"));
        scratch.list(".cache/tokens")
    };
    let first = build(0);
    let in_use = scratch.open_plan();
    let second = Vec::from_iter(build(1).into_iter().filter(|name| !first.contains(name)));
    let left = build(2);
    assert!(left.len() == 2 && left.contains(&first[0]) && !left.contains(&second[0]));
    // Using it again makes it the newest.
    build(0);
    drop(in_use);
    assert!(build(3).contains(&first[0]));
    assert!(!build(4).contains(&first[0]));

    let _in_use = scratch.open_plan();
    scratch.write(".cache/tokens/notes.txt", "mine");
    let left = parse(scratch.ok("cache clear --json").stdout);
    assert!(
        left["kinds"].as_object().unwrap().len() == 1 && left["kinds"]["tokens"]["entries"] == 1
    );
    assert!(left["limit_bytes"] == 500_000 && scratch.path(".cache/tokens/notes.txt").exists());
    scratch.variables.push(("RECIPEC_CACHE_LIMIT", "plenty".into()));
    scratch.fails("cache", &["RECIPEC_CACHE_LIMIT"]);
}

#[test]
fn no_write_follows_a_link_out_of_the_cache() {
    let scratch = Scratch::new();
    scratch.write("mine/notes.txt", "mine");
    scratch.build("");
    let key = scratch.list(".cache/tokens").remove(0);
    let line = format!("build gpt --input data=corpus.txt {SMALL}");
    for (link, target, is_refused) in [
        (format!("tokens/{key}"), "mine", false),
        (format!("staging/{key}"), "mine", false),
        (format!("locks/{key}"), "mine/notes.txt", true),
        ("tokens".to_owned(), "mine", true),
    ] {
        fs::remove_dir_all(scratch.path(".cache/tokens")).unwrap();
        scratch.link(&format!(".cache/{link}"), target);
        assert_eq!(scratch.run(&line).status, Some(is_refused.into()), "{link}");
        assert!(scratch.list("mine") == ["notes.txt"] && scratch.read("mine/notes.txt") == b"mine");
        _ = fs::remove_file(scratch.path(&format!(".cache/{link}")));
    }
}
