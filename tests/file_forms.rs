//! The same data in another form gives the same samples.

use recipec_data::Sample;
use serde_json::{Value, json};

use crate::families::samples;
use crate::support::{Scratch, json_lines};

fn read(scratch: &Scratch, recipe: &str, file: &str) -> (Value, Vec<Sample>) {
    let prepared = scratch.prepare(&format!(
        "{recipe} --input data={file} --input validation={file} --set data.allow_overlap=true"
    ));
    (json!(prepared.plan.tokenizers), samples(&prepared))
}

#[test]
fn parquet_reads_as_its_plain_twin() {
    let scratch = Scratch::new();
    scratch.write("set/README.md", "About this data set");
    scratch.write("set/data/train-0.parquet", scratch.read("fixtures/parquet/text.parquet"));
    scratch.write("unnamed", scratch.read("fixtures/parquet/text.parquet"));
    let texts = ["text", "text-zstd", "text-gzip", "text-brotli", "text-lz4"]
        .map(|name| ("gpt", name, "text.jsonl"));
    let others = [
        ("finetune", "chat", "chat.jsonl"),
        ("llava", "pictures", "pictures.jsonl"),
        ("tabular", "table", "table.csv"),
    ];
    for (recipe, name, twin) in texts.into_iter().chain(others) {
        let [ours, plain] = [&format!("{name}.parquet"), twin]
            .map(|name| read(&scratch, recipe, &format!("fixtures/parquet/{name}")));
        assert!(ours.1 == plain.1 && !ours.1.is_empty(), "{name}: {} against {}", ours.0, plain.0);
    }
    for source in ["set", "unnamed"] {
        assert_eq!(
            read(&scratch, "gpt", source),
            read(&scratch, "gpt", "fixtures/parquet/text.jsonl")
        );
    }
}

#[test]
fn a_damaged_parquet_file_is_read_or_refused_without_a_crash() {
    let scratch = Scratch::new();
    let whole = scratch.read("fixtures/parquet/text.parquet");
    scratch.write("cut.parquet", &whole[..whole.len() / 2]);
    scratch.fails(
        "build gpt --input data=cut.parquet",
        &["cannot read this Parquet file", "cut.parquet"],
    );
    for place in (4..whole.len()).step_by(whole.len() / 25) {
        let mut bytes = whole.clone();
        bytes[place] ^= 0x55;
        scratch.write("flipped.parquet", bytes);
        let output = scratch.run("build gpt --input data=flipped.parquet");
        assert!(
            matches!(output.status, Some(0 | 1)) && !output.stderr.contains("[internal]"),
            "{place}: {}",
            output.stderr
        );
    }
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let scratch = Scratch::new();
    let rows = [
        ["née, Ann", "1.5", "2024-01-31"],
        ["Bo", "", "2024-02-01"],
        ["Cy \"C\"", "12.25", "2024-02-01"],
    ];
    let table = |delimiter: &str, point: &str| {
        let cell = |cell: &str| {
            if cell.contains([',', '"']) {
                format!("\"{}\"", cell.replace('"', "\"\""))
            } else {
                cell.replace('.', point)
            }
        };
        let lines = [["name", "size", "day"]]
            .iter()
            .chain(&rows)
            .map(|row| row.map(cell).join(delimiter) + "\n");
        lines.collect::<String>()
    };
    let clean = table(",", ".");
    scratch.write("clean.csv", &clean);
    let expected = read(&scratch, "tabular", "clean.csv");
    let utf16: Vec<_> =
        format!("\u{feff}{}", table("\t", ".")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let records = rows.map(
        |[name, size, day]| json!({ "name": name, "size": size.parse::<f64>().ok(), "day": day }),
    );
    for (name, bytes) in [
        ("bom.csv", format!("\u{feff}{}", clean.replace('\n', "\r\n")).into_bytes()),
        ("unicode.txt", utf16),
        ("commas.csv", table(";", ",").into_bytes()),
        ("stated.csv", format!("sep=|\n{}", table("|", ".")).into_bytes()),
        ("gaps.csv", format!("\n{}\n,,\n", clean.replace('\n', ",\n\n")).into_bytes()),
        ("title.csv", format!("Sizes of 2024\n\n{clean}").into_bytes()),
        ("padded-title.csv", format!("Sizes, by day;;\n;;\n{}", table(";", ",")).into_bytes()),
        ("comment.csv", format!("# made on Monday, by a script\n{clean}").into_bytes()),
        ("dé␣jà.csv.zst", zstd::encode_all(clean.as_bytes(), 1).unwrap()),
        ("lines.jsonl", json_lines(records.clone()).into_bytes()),
        ("array.json", json!(records).to_string().into_bytes()),
    ] {
        scratch.write(&name.replace('␣', " "), bytes);
        assert_eq!(read(&scratch, "tabular", name).1, expected.1, "{name}");
    }
    scratch.snapshot("title-row", "build tabular --input data=title.csv --set data.split=100");
    scratch.write("ansi.csv", b"name,size\nn\xe9e,1\n");
    scratch.fails(
        "build tabular --input data=ansi.csv",
        &["ansi.csv:2", "data.encoding=windows-1252"],
    );
}

#[test]
fn text_and_instructions_are_read_from_a_tables_columns() {
    let scratch = Scratch::new();
    scratch.write("sums.csv", "instruction;output;text\r\n1 + 1;2;\"A;\r\nB\"\r\n2 + 2;4;C\r\n");
    let records = [("1 + 1", 2, "A;\nB"), ("2 + 2", 4, "C")];
    scratch.write(
        "sums.jsonl",
        json_lines(
            records.map(
                |(task, sum, text)| json!({ "instruction": task, "output": sum, "text": text }),
            ),
        ),
    );
    for recipe in ["finetune", "gpt --set seq_len=2"] {
        assert_eq!(read(&scratch, recipe, "sums.csv"), read(&scratch, recipe, "sums.jsonl"));
    }
    scratch.write("ragged.csv", "id,text\n1,One\n2,Two, three\n3,Four\n");
    scratch.snapshot("ragged-text", "build gpt --input data=ragged.csv");
}

#[test]
fn a_long_record_has_the_ids_of_the_same_text() {
    let scratch = Scratch::new();
    scratch.write("book.txt", crate::support::prose(9000));
    scratch.write("book.jsonl", json_lines([json!({ "text": crate::support::prose(9000) })]));
    let recipe = "gpt --input tokenizer=fixtures/tokenizers/metaspace";
    assert!(read(&scratch, recipe, "book.txt") == read(&scratch, recipe, "book.jsonl"));
}
