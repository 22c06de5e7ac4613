//! `report.html`, the profile and completions. `scripts/checks/showing.py` tries a browser and TensorBoard.

use crate::families::CONVERSATIONS;
use crate::support::{Scratch, assert_close, chat, json_lines, parse};

fn page(scratch: &Scratch, name: &str) -> String {
    String::from_utf8(scratch.read(name)).unwrap()
}

#[test]
fn runs_are_laid_over_each_other_without_their_data() {
    let scratch = Scratch::new();
    for (run, rate) in [("slow", "0.001"), ("fast", "0.02")] {
        scratch.build(&format!("--set optimizer.lr={rate}"));
        scratch.ok(&format!("run plan.json --out {run}"));
    }
    std::fs::remove_file(scratch.path("corpus.txt")).unwrap();
    let own = page(&scratch, "slow/report.html");
    scratch.ok("report slow");
    assert!(own == page(&scratch, "slow/report.html") && own.matches("<polyline").count() == 5);

    scratch.ok("report slow fast/checkpoints/step-8");
    let both = page(&scratch, "report.html");
    assert_eq!(both.matches("<polyline").count(), 10);
    assert_eq!(both.matches("Training samples").count(), 1);
    assert!(both.contains(
        r#"<tr class="differs"><th scope="row">optimizer.lr</th><td>0.001</td><td>0.02</td>"#
    ));
    scratch.fails("report slow -o plan.json", &["error[output-in-use]"]);
    scratch.fails("report fixtures", &["not a run folder"]);
}

#[test]
fn text_from_data_and_names_stays_text() {
    let (scratch, markup) = (Scratch::new(), "<b>\"</script>");
    scratch.write("<b>.jsonl", json_lines(vec![chat(markup, markup, &[]); 20]));
    scratch.ok("run finetune --input data=<b>.jsonl --set size=tiny --set train.steps=1 --set eval.answers=1 --out <b>");
    let page = page(&scratch, "<b>/report.html");
    assert!(page.contains("Held-out answers") && page.contains("&lt;b&gt;&quot;&lt;"));
    assert!(!page.contains("<b>") && page.matches("</script>").count() == 1);
}

#[test]
fn a_finished_run_gives_the_answers_that_it_still_owes() {
    for devices in [1, 2] {
        let scratch = Scratch::new();
        let run = |out: &str, answers: u64| {
            let settings = "--set size=tiny --set train.steps=1 --set train.micro_batch=1";
            let line = format!(
                "run finetune {settings} --set eval.answers={answers} --devices cpu:{devices} --out {out} --json"
            );
            parse(scratch.ok(&line).stdout)["answers"].take()
        };
        let at_once = run("at-once", 2);
        assert_eq!(at_once.as_array().map(Vec::len), Some(2));
        assert!(run("later", 0).is_null());
        assert!(!page(&scratch, "later/report.html").contains("Held-out answers"));
        assert_eq!(run("later", 2), at_once);
        assert!(page(&scratch, "later/report.html").contains("Held-out answers"));
    }
}

#[test]
fn pictures_are_shown_with_their_captions() {
    let scratch = Scratch::new();
    scratch.ok(&format!(
        "run llava --input model=fixtures/families/llava-clip {CONVERSATIONS} --out run"
    ));
    let page = page(&scratch, "run/report.html");
    assert!(
        page.contains("data:image/jpeg;base64,") && page.contains("<mark> March is the third.")
    );
}

#[test]
fn the_profile_and_the_flops_add_up_to_the_steps() {
    let scratch = Scratch::new();
    scratch.build("--set eval.every=1");
    let rows =
        parse(scratch.ok("run plan.json --out run --profile --json").stdout)["profile"].take();
    let rows = rows.as_array().unwrap();
    let calls = |name: &str| rows.iter().find(|row| row["name"] == name).unwrap()["calls"].clone();
    assert_eq!([calls("head_loss"), calls("attention_backward")], [8, 16]);

    let seconds =
        Vec::from_iter(scratch.metric("run", "tokens_per_s").iter().map(|speed| 96.0 / speed));
    let profiled = rows.iter().map(|row| row["seconds"].as_f64().unwrap()).sum();
    assert_close(&[profiled], &[seconds.iter().sum()], 1e-9);
    let flops = scratch
        .metric("run", "flops_per_s")
        .iter()
        .zip(seconds)
        .map(|(rate, seconds)| rate * seconds)
        .sum();
    assert_close(
        &[flops],
        &[parse(scratch.ok("explain run --json").stdout)["flops"].as_f64().unwrap()],
        1e-9,
    );
}

#[test]
fn every_command_has_an_example_and_is_completed() {
    let scratch = Scratch::new();
    let (help, script) = (scratch.ok("--help").stdout, scratch.ok("completions bash").stdout);
    let listed = help.split("Commands:\n").nth(1).unwrap().split("\n\n").next().unwrap();
    let names = listed.lines().filter_map(|line| line[2..].split(' ').next());
    let names = Vec::from_iter(names.filter(|name| !["", "help"].contains(name)));
    assert!(names.contains(&"report"));
    for name in names {
        assert!(
            scratch
                .ok(&format!("{name} --help"))
                .stdout
                .contains(&format!("Examples:\n  recipec {name} "))
        );
        assert!(script.contains(&format!("recipec,{name})")), "{name}");
    }
}

#[test]
fn samples_and_reports_are_as_private_as_the_data() {
    use std::os::unix::fs::PermissionsExt;
    let scratch = Scratch::new();
    scratch.write("vault/corpus.txt", scratch.read("corpus.txt"));
    scratch.build("--input data=vault/corpus.txt");
    for (number, (folder, file, expected)) in
        [(0o755, 0o644, 0o644), (0o755, 0o640, 0o640), (0o700, 0o644, 0o600), (0o755, 0o600, 0o600)]
            .into_iter()
            .enumerate()
    {
        for (name, mode) in [("corpus.txt", 0o644), ("vault", folder), ("vault/corpus.txt", file)] {
            std::fs::set_permissions(scratch.path(name), PermissionsExt::from_mode(mode)).unwrap();
        }
        for line in
            [format!("run plan.json --out {number}"), format!("report {number} -o page.html")]
        {
            assert_eq!(scratch.run_after("umask 022", &line).status, Some(0));
        }
        for name in
            [format!("{number}/samples.json"), format!("{number}/report.html"), "page.html".into()]
        {
            assert_eq!(
                scratch.path(&name).metadata().unwrap().permissions().mode() & 0o777,
                expected,
                "{name}"
            );
        }
    }
}
