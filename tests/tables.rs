//! The `tabular` recipe: fitting, reading, and the rows that it generates.

use serde_json::{Value, json};

use crate::support::{Scratch, parse};

const QUICK: &str = "--set size=tiny --set train.steps=2 --set data.split=100";

fn columns(scratch: &Scratch) -> Vec<Value> {
    scratch.json("plan.json")["tokenizers"]["tokenizer-1"]["codec"]["columns"]
        .as_array()
        .unwrap()
        .clone()
}

fn generated(scratch: &Scratch, count: usize) -> Vec<Value> {
    scratch.ok(&format!("generate run --rows {count} --json")).stdout.lines().map(parse).collect()
}

#[test]
fn the_embedded_samples_rows_keep_its_relations() {
    let scratch = Scratch::new();
    scratch.ok("run tabular --out run");
    let rows = generated(&scratch, 300);
    let fits = |row: &&Value| {
        let width: f64 = row["width_mm"].as_str().unwrap().parse().unwrap();
        let usual = json!({ "cherry": 20, "plum": 45, "apple": 75, "melon": 150 })
            [row["fruit"].as_str().unwrap()]
        .as_f64()
        .unwrap();
        (0.8..1.2).contains(&(width / usual))
    };
    assert!(rows.len() == 300 && rows.iter().filter(fits).count() > 285);
    assert!((3..30).contains(&rows.iter().filter(|row| row["weight_g"] == "NA").count()));
}

#[test]
fn types_are_inferred_and_can_be_overridden() {
    let scratch = Scratch::new();
    scratch.write("t.csv", "\u{feff}name;zip;count;price;year\r\n\"Lee; A\";01234;3;1,50;2001.0\r\nBo;98765;;-2,25;2002.0\r\n;;;;\r\n");
    scratch.ok(&format!("build tabular --input data=t.csv {QUICK}"));
    let found = columns(&scratch);
    assert_eq!(
        Vec::from_iter(found.iter().map(|column| &column["coding"]["kind"])),
        ["category", "category", "integer", "float", "integer"]
    );
    assert_eq!(
        (&found[0]["coding"]["values"], &found[2]["missing"]),
        (&json!(["Bo", "Lee; A"]), &json!(""))
    );

    let choices = r#"{"name":{"type":"skip"},"year":{"type":"float","transform":"yeo_johnson","code_len":2,"base":47}}"#;
    scratch.ok(&format!("build tabular --input data=t.csv {QUICK} --set columns={choices}"));
    let year = &columns(&scratch)[3]["coding"];
    assert_eq!(
        (&year["digits"], &year["transform"]["kind"]),
        (&json!({ "length": 2, "base": 47 }), &json!("yeo_johnson"))
    );
    for (choice, fault) in [
        (r#"columns={"nmae":{}}"#, "no column `nmae`"),
        (r#"columns={"price":{"type":"int"}}"#, "`price` holds `1,50`"),
        (r#"columns={"zip":{"type":"int","code_len":1,"base":10}}"#, "its digits reach 9"),
        ("group_by=user", "no column `user`"),
        ("seq_len=3", "one row takes"),
    ] {
        scratch
            .fails(&format!("build tabular --input data=t.csv {QUICK} --set {choice}"), &[fault]);
    }
}

#[test]
fn an_untrained_model_writes_only_rows_that_parse_and_no_formula() {
    let scratch = Scratch::new();
    scratch
        .write("t.csv", "=name,n,x\n=1+1,-5,0.25\n\"a, \"\"b\"\"\nc\",1000,NA\n@SUM(A1),7,-1e-3\n");
    scratch.ok(&format!("run tabular --input data=t.csv {QUICK} --out run"));
    for row in generated(&scratch, 400) {
        assert!((-5..=1000).contains(&row["n"].as_str().unwrap().parse::<i64>().unwrap()));
        assert!(
            row["x"] == "NA"
                || (-1e-3..=0.25).contains(&row["x"].as_str().unwrap().parse::<f64>().unwrap())
        );
    }
    let text = scratch.ok("generate run --rows 100").stdout;
    assert!(
        text.starts_with("'=name,n,x\n")
            && text.contains("\n'=1+1,")
            && text.contains("\n\"a, \"\"b\"\"\nc\",")
    );
    assert!(!text.contains("\n=") && !text.contains("\n@") && !text.contains("'-"));
    scratch.fails("generate run", &["`--rows N`"]);
}

#[test]
fn a_comma_in_a_number_is_read_as_its_column_suggests() {
    let scratch = Scratch::new();
    scratch.write("t.csv", "a,b,\n950,\"0,5\",\n\"1,250\",\"1,250\",\n");
    let maxima = || {
        Vec::from_iter(
            columns(&scratch).iter().map(|column| column["coding"]["maximum"].as_f64().unwrap()),
        )
    };
    assert!(
        scratch
            .ok(&format!("build tabular --input data=t.csv {QUICK}"))
            .stderr
            .contains("`a` has `1,250`")
    );
    assert_eq!(maxima(), [1250.0, 1.25]);
    scratch.ok(&format!(
        r#"build tabular --input data=t.csv {QUICK} --set columns={{"a":{{"decimal_comma":true}}}}"#
    ));
    assert_eq!(maxima(), [950.0, 1.25]);
}

#[test]
fn a_ragged_row_is_named_or_skipped() {
    let scratch = Scratch::new();
    scratch.write("t.csv", "a,b\n1,2\n3\n4,5\n");
    scratch.fails(&format!("build tabular --input data=t.csv {QUICK}"), &["1, not 2", "t.csv:3"]);
    scratch.ok(&format!("build tabular --input data=t.csv {QUICK} --set data.on_bad_sample=skip"));
}

#[test]
fn groups_are_learned_and_generated_as_ordered_sequences() {
    let scratch = Scratch::new();
    // Each user counts from 0 to 5, in rows that lie far apart. A sample holds only four of them.
    let rows = (0..6).flat_map(|count| (0..40).map(move |user| format!("u{user},{count}\n")));
    scratch.write("t.csv", "user,count\n".to_owned() + &rows.collect::<String>());
    scratch.ok("run tabular --input data=t.csv --set group_by=user --set size=tiny --set seq_len=8 --out run");
    let expected: String = (0..12).map(|row| format!("{},{}\n", 1 + row / 6, row % 6)).collect();
    assert_eq!(
        scratch.ok("generate run --rows 12 --greedy").stdout,
        format!("user,count\n{expected}")
    );
}
