"""Check that awkward pictures give the pixels that Pillow gives, and that they train.

Downloads SigLIP-base, for its image processor.
"""

import math

from PIL import Image, ImageOps
from transformers import AutoImageProcessor

import harness

TOWER = "google/siglip-base-patch16-224"
LOSSY_FORMATS = {"JPEG", "WEBP"}


def on_white(picture: Image.Image) -> Image.Image:
    """Pillow alone would clip 16-bit grey, and ignore transparency."""
    if picture.mode.startswith("I;16"):
        high_bytes = picture.convert("I").tobytes("raw", "I;16B")[::2]
        picture = Image.frombytes("L", picture.size, high_bytes)
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def main() -> None:
    args = harness.parser(__doc__, data=True).parse_args()
    root = args.data / "awkward_images"
    files = sorted(path for path in root.rglob("*") if path.is_file() and path.name != "LICENSE")
    names = [path.relative_to(root).as_posix() for path in files]
    processor = AutoImageProcessor.from_pretrained(TOWER, backend="pil")

    report = harness.Report()
    with report.case("pictures", args.recipec) as recipec:
        captions = [{"image": name, "caption": "x"} for name in names]
        records = recipec.write_records("records.jsonl", captions)
        inputs = {"data": records, "validation": records, "images": root}
        samples = recipec.samples("llava", *harness.choices(inputs | {"vision": f"hf:{TOWER}"}, {}))
        for name, sample in zip(names, samples, strict=True):
            with Image.open(root / name) as picture:
                upright = on_white(ImageOps.exif_transpose(picture))
                report.pixels(
                    f"{name} ({picture.mode})",
                    sample["pixels"],
                    processor(upright, return_tensors="pt")["pixel_values"],
                    max(processor.image_std),
                    lossy=picture.format in LOSSY_FORMATS,
                )

        batch = {"train.global_batch": len(names), "train.micro_batch": len(names)}
        settings = {"train.steps": 1, **batch}
        (step,) = recipec.train("run", "llava", *harness.choices(inputs, settings))
        report.check(
            math.isfinite(step["loss"]) and step["grad_norm"] > 0,
            f"one step on all {len(names)}: loss {step['loss']:.4f}",
        )
    report.finish()


if __name__ == "__main__":
    main()
