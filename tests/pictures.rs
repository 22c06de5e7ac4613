//! Decoding and resampling against Pillow. `scripts/fixtures/resampling.py` makes the fixtures.

use recipec_data::picture::{decode, resize};
use recipec_plan::schema::{DeepGray, ImageProcessor, Orientation};

use crate::support::Scratch;

#[test]
fn every_filter_gives_pillows_pixels() {
    let scratch = Scratch::new();
    let read = |name: &str| {
        decode(
            &scratch.read(&format!("fixtures/resampling/{name}.png")),
            &ImageProcessor::default(),
        )
        .unwrap()
    };
    for filter in ["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] {
        for (width, height) in [(16, 9), (61, 50), (37, 8)] {
            let ours = resize(
                &read("source"),
                (width, height),
                serde_json::from_value(filter.into()).unwrap(),
            );
            assert!(
                ours == read(&format!("{filter}-{width}x{height}")),
                "{filter} to {width} × {height}"
            );
        }
    }
}

#[test]
fn a_jpeg_is_turned_upright_unless_cut_short() {
    let mut jpeg = Vec::new();
    image::RgbImage::new(24, 8)
        .write_to(&mut std::io::Cursor::new(&mut jpeg), image::ImageFormat::Jpeg)
        .unwrap();
    // An EXIF segment with one entry: orientation 6, a quarter turn.
    jpeg.splice(2..2, *b"\xff\xe1\0\x22Exif\0\0MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0");
    let size = |bytes: &[u8], orientation| {
        let mut processor = ImageProcessor::default();
        processor.orientation = orientation;
        decode(bytes, &processor).map(|picture| picture.dimensions())
    };
    assert_eq!(size(&jpeg, Orientation::Upright), Ok((8, 24)));
    assert_eq!(size(&jpeg, Orientation::Stored), Ok((24, 8)));
    assert_eq!(
        size(&jpeg[..jpeg.len() - 4], Orientation::Upright),
        Err("the file is cut short".into())
    );
}

#[test]
fn deep_gray_is_scaled_or_clipped_with_a_warning() {
    let scratch = Scratch::new();
    let picture = image::ImageBuffer::<image::Luma<u16>, _>::from_vec(2, 1, vec![100, 0x4000]);
    picture.unwrap().save(scratch.path("scan.png")).unwrap();
    for (deep_gray, [dark, light]) in [(DeepGray::Clip, [100, 255]), (DeepGray::Scale, [0, 0x40])] {
        let mut processor = ImageProcessor::default();
        processor.deep_gray = deep_gray;
        let pixels = decode(&scratch.read("scan.png"), &processor).unwrap().into_raw();
        assert_eq!(pixels, [[dark; 3], [light; 3]].concat());
    }
    scratch.write("one.jsonl", r#"{"image": "scan.png", "caption": "a scan"}"#);
    let build = "build llava --input data=one.jsonl --input images=. --set data.split=100";
    assert!(
        scratch
            .ok(&format!("{build} --set deep_gray=clip"))
            .stderr
            .contains("warning[clipped-picture]")
    );
    assert!(!scratch.ok(build).stderr.contains("warning"));
}
