//! WebDataset shards and Energon folders.

use std::io::Write;

use recipec_data::HeldOut;
use serde_json::json;

use crate::conversations::{shard, shown};
use crate::support::{Scratch, chat, json_lines};

fn picture(scratch: &Scratch, name: &str) -> Vec<u8> {
    scratch.read(&format!("fixtures/families/images/{name}.png"))
}

/// One shard for each split, whose captions say where they are from.
fn prepared_folder(scratch: &Scratch, folder: &str) {
    for part in ["train", "val", "excluded"] {
        let record = chat("<image>", &format!("{folder} {part}"), &[]).to_string();
        shard(
            scratch,
            &format!("e/{folder}/{part}.tar"),
            &[("a.png", &picture(scratch, "wide")), ("a.json", record.as_bytes())],
        );
    }
    let splits = "split_parts: {train: [train.tar, excluded.tar], val: [val.tar]}\nexclude: [excluded.tar]\n";
    scratch.write(&format!("e/{folder}/.nv-meta/split.yaml"), splits);
    scratch.write(&format!("e/{folder}/.nv-meta/dataset.yaml"), "__class__: CrudeWebdataset\n");
}

#[test]
fn a_metadataset_blends_crude_folders_by_its_weights() {
    let scratch = Scratch::new();
    ["one", "two"].into_iter().for_each(|folder| prepared_folder(&scratch, folder));
    scratch.fails("build llava --input data=e", &["has splits of its own"]);
    let blend = "__module__: megatron.energon\n__class__: MetadatasetV2\nsplits:\n  val: {path: two}\n  \
        train: {blend: [{weight: 3, path: ./one}, {weight: 1, path: two}]}\n";
    scratch.write("e/blend.yaml", blend);
    for source in ["e", "e/blend.yaml"] {
        let dataset =
            scratch.prepare(&format!("llava --input data={source} --set template=plain")).dataset;
        let drawn = Vec::from_iter(dataset.training().batch(0..8).unwrap().iter().map(shown));
        let count = |text: &str| drawn.iter().filter(|sample| sample.contains(text)).count();
        assert_eq!([count("one train"), count("two train")], [6, 2]);
        let held_out =
            dataset.held_out(HeldOut::Validation, None).map(|sample| shown(&sample.unwrap()));
        assert_eq!(Vec::from_iter(held_out), ["▣⟦two val\n⟧"]);
    }
    scratch.write("e/blend.yaml", blend.replace("weight: 3", "subset: {range: [0, 1]}"));
    scratch.fails("build llava --input data=e", &["subset"]);
}

#[test]
fn pictures_come_in_the_samples_order_from_any_shard() {
    let scratch = Scratch::new();
    let [wide, tall] = ["wide", "tall"].map(|name| picture(&scratch, name));
    let record = chat("<image><image>What changed?", "All.", &["wide.png", "tall.png"]);
    let text = record.to_string();
    shard(
        &scratch,
        "v/a.tar",
        &[("0.tall.png", &tall), ("0.wide.png", &wide), ("0.json", text.as_bytes())],
    );
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    zipped.write_all(&scratch.read("v/a.tar")).unwrap();
    let zipped = zipped.finish().unwrap();
    ["v/b.tar.gz", "v/c.tgz"].into_iter().for_each(|name| scratch.write(name, &zipped));
    scratch.write("v/d.jsonl", json_lines([record]));
    scratch.write("t.jsonl", json_lines([chat("<image>", "A", &["wide.png"])]));
    let line = "llava --input data=t.jsonl --input validation=v --input images=fixtures/families/images --set template=v1 --set seq_len=400";
    let dataset = scratch.prepare(line).dataset;
    let samples = Vec::from_iter(dataset.held_out(HeldOut::Validation, None).map(Result::unwrap));
    assert!(samples.len() == 4 && samples.iter().all(|sample| *sample == samples[3]));
    assert_ne!(samples[0].tiles[0], samples[0].tiles[1]);
}

#[test]
fn repeated_keys_and_videos_are_refused() {
    let scratch = Scratch::new();
    let wide = picture(&scratch, "wide");
    let sample = |key: &'static [&str; 2]| [(key[0], &wide[..]), (key[1], b"A caption")];
    let (a, b) = (sample(&["a.png", "a.txt"]), sample(&["b.png", "b.txt"]));
    for (members, cause) in [
        ([a, a, b], "repeated"),
        ([a, b, a], "repeated"),
        ([a, b, sample(&["c.mp4", "c.txt"])], "video"),
    ] {
        shard(&scratch, "s.tar", &members.concat());
        scratch.fails("build llava --input data=s.tar --set data.split=100", &[cause]);
    }
}

#[test]
fn a_transparent_picture_is_laid_on_white() {
    let scratch = Scratch::new();
    let blank = |name: &str, pixel: [u8; 4]| {
        image::RgbaImage::from_pixel(8, 8, image::Rgba(pixel)).save(scratch.path(name)).unwrap();
        json!({ "image": name, "caption": "Nothing" })
    };
    scratch
        .write("v.jsonl", json_lines([blank("clear.png", [0; 4]), blank("white.png", [255; 4])]));
    scratch.write("t.jsonl", json_lines([blank("black.png", [0, 0, 0, 255])]));
    let dataset = scratch
        .prepare("llava --input data=t.jsonl --input validation=v.jsonl --input images=.")
        .dataset;
    let samples = Vec::from_iter(dataset.held_out(HeldOut::Validation, None).map(Result::unwrap));
    assert_eq!(samples[0], samples[1]);
}
