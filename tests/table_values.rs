//! What a table's cells and rows stand for: times, amounts, identifiers and totals.

use recipec_plan::cells::{DAY, SECOND, time, written_time};
use serde_json::{Value, json};

use crate::support::{Scratch, for_all, json_lines, parse};

const QUICK: &str =
    "tabular --input data=t.csv --set size=tiny --set train.steps=1 --set data.split=100";

fn moment(seconds: i64) -> chrono::NaiveDateTime {
    chrono::DateTime::from_timestamp(seconds, 0).unwrap().naive_utc()
}

/// The cells that an untrained model writes for each column.
fn generated(scratch: &Scratch, header: &str, row: impl Fn(i64) -> String) -> Vec<Vec<String>> {
    scratch.write(
        "t.csv",
        format!("{header}\n{}", String::from_iter((0..100).map(|n| row(n) + "\n"))),
    );
    scratch.ok(&format!("run {QUICK} --out run"));
    let text = scratch.ok("generate run --rows 200").stdout;
    let rows = Vec::from_iter(
        csv::Reader::from_reader(text.as_bytes()).into_records().map(Result::unwrap),
    );
    (0..rows[0].len())
        .map(|column| rows.iter().map(|row| row[column].to_owned()).collect())
        .collect()
}

#[test]
fn times_are_read_and_written_as_chrono_does() {
    for_all(2000, -10_000_000_000..10_000_000_000_i64, |seconds| {
        for format in ["%Y-%m-%dT%H:%M:%S", "%-d %B %Y, %-I:%M:%S %p", "%b %d %Y %H%M%S"] {
            let text = moment(seconds).format(format).to_string();
            assert_eq!(written_time(i128::from(seconds) * SECOND, format), text);
            assert_eq!(time(&text, format), Some(i128::from(seconds) * SECOND), "{text}");
        }
    });
    assert_eq!(time("1970-01-02 01:30+01:30", "%Y-%m-%d %H:%M%:z"), Some(DAY));
    assert_eq!(time("1900-02-29", "%Y-%m-%d"), None);
}

#[test]
fn generated_dates_are_real_in_range_and_in_the_files_spelling() {
    let formats = ["%Y%m%d", "%d.%m.%Y", "%-m/%-d/%Y", "%Y-%m-%dT%H:%M:%SZ", "%d %b %Y %H:%M"];
    let at = |n: i64| moment(1_609_459_200 + n * 700_001);
    let columns = generated(&Scratch::new(), "a,b,c,d,e", |n| {
        formats.map(|format| at(n).format(format).to_string()).join(",")
    });
    for (cells, format) in columns.iter().zip(formats) {
        for cell in cells {
            let day = chrono::NaiveDate::parse_from_str(cell, format).unwrap();
            assert!(
                (at(0).date()..=at(99).date()).contains(&day) && time(cell, format).is_some(),
                "{cell}"
            );
        }
        assert!(
            cells.iter().any(|cell| (0..100).all(|n| *cell != at(n).format(format).to_string()))
        );
    }
}

#[test]
fn dates_that_can_be_read_in_two_ways_are_refused() {
    let scratch = Scratch::new();
    scratch.write("t.csv", "day\n01/02/2020\n03/04/2020\n");
    scratch.fails(&format!("build {QUICK}"), &["fit both", "format"]);
    scratch.ok(&format!(r#"build {QUICK} --set columns={{"day":{{"format":"%m/%d/%Y"}}}}"#));
}

#[test]
fn amounts_keep_their_signs_and_groups() {
    let row = |n: i64| {
        let people = if n % 2 == 0 { format!("{}", 100 + n) } else { format!("2.{}", 100 + n) };
        format!("$1,{}.50;{n}%;1.{},25 €;{people}", 100 + n, 100 + n)
    };
    let columns = generated(&Scratch::new(), "price;share;rent;people", row);
    let shapes = [&["$9,999.99"][..], &["9%", "99%"], &["9.999,99 €"], &["999", "9.999"]];
    for (cells, shapes) in columns.iter().zip(shapes) {
        for cell in cells {
            assert!(shapes.contains(&&*cell.replace(|c: char| c.is_ascii_digit(), "9")), "{cell}");
        }
    }
    assert!(columns[0].iter().any(|cell| !cell.ends_with(".50")));
}

#[test]
fn an_identifier_is_neither_learned_nor_stored_unless_it_has_a_type() {
    let scratch = Scratch::new();
    assert_eq!(
        generated(&scratch, "email,age", |n| format!("p{n}@example.org,{}", n % 7)).len(),
        1
    );
    let has_address =
        |name: &str| String::from_utf8(scratch.read(name)).unwrap().contains("example.org");
    assert!(!has_address("run/plan.json"));
    assert!(scratch.ok(&format!("build {QUICK}")).stderr.contains("`email` is an identifier"));
    scratch.ok(&format!(r#"build {QUICK} --set columns={{"email":{{"type":"category"}}}}"#));
    assert!(has_address("plan.json"));
}

#[test]
fn units_and_totals_are_left_out_and_json_records_may_omit_fields() {
    let scratch = Scratch::new();
    let ledger = |line: &str| {
        parse(scratch.ok(&format!("explain {line} --json")).stdout)["data"]["ledger"].clone()
    };
    scratch.write("t.csv", format!("region,count\n,pieces\n{}Total,40\n", "N,1\nS,3\n".repeat(10)));
    assert_eq!(
        ledger(QUICK)["left_out"],
        json!({ "a row of totals is no data": 1, "a row of units is no data": 1 })
    );
    scratch.write(
        "t.jsonl",
        json_lines([json!({ "a": 1 }), json!({ "b": "x", "a": 2 }), json!({ "b": "x" })]),
    );
    assert_eq!(ledger(&QUICK.replace("csv", "jsonl"))["train"], Value::from(3));
}

#[test]
fn an_unclosed_quote_is_refused_and_a_quote_in_tsv_stays() {
    let scratch = Scratch::new();
    scratch.write("t.csv", format!("size,name\n1,a\n2,\"b\n{}", "3,c\n".repeat(50)));
    scratch.fails(&format!("build {QUICK}"), &["t.csv:3", "quote"]);
    scratch.write("t.tsv", "size\tname\n1\t\"Big\" one\n2\t5\" disk\n");
    scratch.ok(&format!("build {}", QUICK.replace("csv", "tsv")));
    let columns = &scratch.json("plan.json")["tokenizers"]["tokenizer-1"]["codec"]["columns"];
    assert_eq!(columns[1]["coding"]["values"], json!(["\"Big\" one", "5\" disk"]));
    scratch.write("t.csv", "size:name\n1:a,b\n2:c,d\n");
    scratch.ok(&format!("build {QUICK} --set data.delimiter=:"));
    assert_eq!(
        scratch.json("plan.json")["tokenizers"]["tokenizer-1"]["codec"]["columns"][1]["name"],
        "name"
    );
}

#[test]
fn a_plugin_gets_fuel_for_each_megabyte_that_it_reads() {
    let scratch = Scratch::new();
    // The rows take several times as much as the flag gives.
    scratch.write("t.csv", format!("a,b\n{}", "1.5,x\n".repeat(100_000)));
    scratch.ok(&format!("build {QUICK} --sandbox-fuel 50000000"));
}

#[test]
fn a_report_with_a_title_and_subtotals_gives_its_data_alone() {
    let scratch = Scratch::new();
    let group =
        |name: &str| format!("{}{name} Total,,12\n", format!("{name},x,1\n{name},y,3\n").repeat(3));
    let rows = [group("a"), group("b"), "Grand Total,,24\nAverage,,2\n".into()].concat();
    for title in ["Sales,,2024\n,,\n", "Sales\nExported,2024-01-05\n"] {
        scratch.write("t.csv", format!("{title}item,kind,count\n{rows}"));
        scratch.ok(&format!("build {QUICK}"));
        let table = &scratch.json("plan.json")["tokenizers"]["tokenizer-1"]["codec"];
        assert_eq!((&table["rows"], &table["columns"][2]["name"]), (&json!(12), &json!("count")));
    }
    scratch.write(
        "t.csv",
        format!(
            "name,age\nAnn,unknown\n{}",
            String::from_iter((0..30).map(|n| format!("Bo,{n}\n")))
        ),
    );
    scratch.fails(&format!("build {QUICK}"), &["`unknown`"]);
    scratch.write("t.json", r#"{"a": {"0": 1, "1": 2}, "b": {"0": 3, "1": 4}}"#);
    scratch.fails(&format!("build {}", QUICK.replace("csv", "json")), &["orient"]);
}

#[test]
fn losses_short_years_and_codes_keep_their_meaning() {
    let row = |n: i64| {
        format!(
            "-${}.50,22/01/{},8944100030000000000{},+4917956048{}",
            n + 1,
            55 + n % 25,
            n % 2,
            n % 2
        )
    };
    let columns = generated(&Scratch::new(), "loss,born,card,phone", row);
    assert!(columns[0].iter().all(|cell| cell.starts_with("-$")));
    assert!(columns[1].iter().all(|cell| ("55"..="79").contains(&&cell[6..])));
    assert!(columns[2].iter().all(|cell| cell.starts_with("8944100030000000000")));
    assert!(columns[3].iter().all(|cell| cell.starts_with("+4917956048")));
}
