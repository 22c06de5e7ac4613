//! The processors that end in square tiles: CLIP's, SigLIP's, Gemma 3's, and the LLaVAs' and Idefics3's.

use recipec_sdk::schema::{ImageProcessor, ImageStep, Resampling};
use recipec_sdk::{ProcessorHandle, Result};
use serde_json::{Map, Value, json};

use crate::files::{self, GRIDS, token};
use crate::options::Options;
use crate::settings::{Kind, field, flag, no_effect, too_few_pixels, unsupported, whole_number};

type Config = Map<String, Value>;

#[derive(Clone, Copy)]
enum Size {
    Square(u32),
    Shortest(u32),
    Longest(u32),
}

struct Settings {
    kind: Kind,
    size: Option<Size>,
    crop: Option<u32>,
    tile: Size,
}

pub fn describe(kind: Kind, options: &Options, config: &mut Config) -> Result<ImageProcessor> {
    let kind = if options.tower_only { leave_model(kind, config)? } else { kind };
    let kind = apply(kind, options, config)?;
    config.insert("image_processor_type".into(), kind.class().into());
    if let Some(most) = options.max_pixels {
        cap(&Settings::read(kind, config)?, most.into(), config)?;
    }
    steps(&Settings::read(kind, config)?, config)
}

/// `bare` is what a plain number means.
fn size(value: &Value, bare: fn(u32) -> Size) -> Option<Size> {
    match ["height", "width", "shortest_edge", "longest_edge"].map(|key| whole_number(&value[key]))
    {
        [Some(height), Some(width), None, None] if height == width => Some(Size::Square(width)),
        [None, None, Some(side), None] => Some(Size::Shortest(side)),
        [None, None, None, Some(side)] => Some(Size::Longest(side)),
        _ => whole_number(value).map(bare),
    }
}

impl Size {
    fn side(self) -> u32 {
        let (Self::Square(side) | Self::Shortest(side) | Self::Longest(side)) = self;
        side
    }

    fn stated(self) -> Value {
        match self {
            Self::Square(side) => json!({ "height": side, "width": side }),
            Self::Shortest(side) => json!({ "shortest_edge": side }),
            Self::Longest(side) => json!({ "longest_edge": side }),
        }
    }
}

impl Settings {
    fn read(kind: Kind, config: &Config) -> Result<Self> {
        let is_like_clip = matches!(kind, Kind::Clip | Kind::Llava | Kind::LlavaNext);
        let (usual, bare): (_, fn(u32) -> Size) = match kind {
            _ if is_like_clip => (224, Size::Shortest),
            _ if kind.is_like_idefics3() => (1456, Size::Longest),
            _ => (224, Size::Square),
        };
        let square = |value: &Value| {
            if let Size::Square(side) = size(value, Size::Square)? { Some(side) } else { None }
        };
        let resized = field(config, "size", bare(usual), |value| size(value, bare))?;
        let cropped = field(config, "crop_size", 224, square)?;
        Ok(Self {
            kind,
            size: flag(config, "do_resize", true)?.then_some(resized),
            crop: (flag(config, "do_center_crop", is_like_clip)? || kind == Kind::LlavaNext)
                .then_some(cropped),
            tile: field(config, "max_image_size", Size::Longest(364), |value| {
                size(value, Size::Longest)
            })?,
        })
    }

    fn tile_side(&self) -> Result<u32> {
        match self.tile {
            _ if !self.kind.is_like_idefics3() => {
                Ok(self.crop.or(self.size.map(Size::side)).unwrap_or(0))
            }
            Size::Longest(side) => Ok(side),
            other => Err(unsupported("max_image_size", &other.side().into()).into()),
        }
    }
}

/// Turns the settings into those of the tower alone.
fn leave_model(kind: Kind, config: &mut Config) -> Result<Kind> {
    let side = Settings::read(kind, config)?.tile_side()?;
    let (alone, own_keys): (_, &[&str]) = match kind {
        Kind::Idefics3 | Kind::SmolVlm => {
            (Kind::Siglip, &["do_image_splitting", "do_pad", "max_image_size"])
        }
        Kind::Gemma3 => (Kind::Siglip, &[]),
        Kind::LlavaNext => (Kind::Clip, &[GRIDS, "do_pad"]),
        _ => return Ok(kind),
    };
    config.retain(|key, _| key != ProcessorHandle::FILES && !own_keys.contains(&&**key));
    if alone == Kind::Siglip {
        config.insert("size".into(), Size::Square(side).stated());
    }
    Ok(alone)
}

/// Applies `tiling` and `pad`, and returns the kind that then says it all.
fn apply(kind: Kind, options: &Options, config: &mut Config) -> Result<Kind> {
    match (kind, options.tiling) {
        (_, Some(tiling)) if kind.is_like_idefics3() => {
            _ = config.insert("do_image_splitting".into(), tiling.into())
        }
        (Kind::LlavaNext, Some(false)) => {
            let problem = no_effect("tiling", "this model always has a grid of tiles");
            return Err(problem.hint("lower `max_pixels` instead").into());
        }
        (Kind::LlavaNext, _) | (_, None | Some(false)) => {}
        (_, Some(true)) => {
            return Err(no_effect("tiling", "this model does not cut pictures into tiles").into());
        }
    }
    match (kind, options.pad) {
        (Kind::Llava, Some(pad)) | (Kind::Clip | Kind::Siglip, Some(pad @ true)) => {
            // The defaults of these differ between classes.
            let (settings, pixels) = (Settings::read(kind, config)?, kind.normalisation(config)?);
            let stated = [
                ("do_center_crop", json!(settings.crop.is_some())),
                ("image_mean", json!(pixels.mean)),
                ("image_std", json!(pixels.std)),
            ];
            let size = settings.size.map(|size| ("size", size.stated()));
            let changes = stated.into_iter().chain(size).chain([("do_pad", pad.into())]);
            config.extend(changes.map(|(key, value)| (key.to_owned(), value)));
            Ok(Kind::Llava)
        }
        (_, Some(true)) => {
            Err(no_effect("pad", "this model has its own way to fill its tiles").into())
        }
        _ => Ok(kind),
    }
}

/// Each grid's height and width, in pixels.
fn pinpoints(config: &Config) -> Result<Vec<[u32; 2]>> {
    let stated = files::grids(config);
    serde_json::from_value(stated.clone()).map_err(|_| unsupported(GRIDS, &stated).into())
}

/// Keeps a picture, or its grid, within `most` pixels.
fn cap(settings: &Settings, most: u64, config: &mut Config) -> Result<()> {
    let side = settings.tile_side()?.max(1);
    let area = |[height, width]: &[u32; 2]| u64::from(*height) * u64::from(*width);
    let mut least = area(&[side; 2]);
    if settings.kind == Kind::LlavaNext {
        let all = pinpoints(config)?;
        least = all.iter().map(area).min().unwrap_or(0);
        config.insert(
            GRIDS.into(),
            json!(Vec::from_iter(all.iter().filter(|grid| area(grid) <= most))),
        );
    } else if settings.kind.is_like_idefics3() {
        let longest = most.isqrt() as u32 / side * side;
        if settings.size.is_none_or(|size| size.side() > longest) {
            config.extend([
                ("do_resize".into(), true.into()),
                ("size".into(), Size::Longest(longest).stated()),
            ]);
        }
    }
    if most < least { Err(too_few_pixels(least).into()) } else { Ok(()) }
}

fn best_grid(settings: &Settings, config: &Config) -> Result<ImageStep> {
    let size = settings.tile_side()?;
    if settings.size.is_none_or(|resized| resized.side() != size) {
        let stated = config.get("size").unwrap_or(&Value::Null);
        return Err(unsupported("size", stated)
            .hint("it must equal `crop_size`, with `do_resize` on")
            .into());
    }
    let tiles = |side: u32| {
        u8::try_from(side.checked_div(size)?).ok().filter(|_| side.is_multiple_of(size))
    };
    let grids =
        pinpoints(config)?.into_iter().map(|[height, width]| Some([tiles(height)?, tiles(width)?]));
    let grids = grids.collect::<Option<_>>().ok_or_else(|| {
        unsupported(GRIDS, &files::grids(config)).hint("each side must be a whole number of tiles")
    })?;
    Ok(ImageStep::BestGrid { size, filter: settings.kind.filter(config)?, grids })
}

fn steps(settings: &Settings, config: &Config) -> Result<ImageProcessor> {
    let kind = settings.kind;
    let mut processor = kind.normalisation(config)?;
    let ImageProcessor { steps, prompt, mean, .. } = &mut processor;
    if kind == Kind::LlavaNext {
        steps.push(best_grid(settings, config)?);
        prompt.token = token(config, "image_token", "<image>");
        return Ok(processor);
    }
    let filter = kind.filter(config)?;
    let to = |size| Resampling::new(size, filter);
    if kind == Kind::Llava && flag(config, "do_pad", false)? {
        steps.push(ImageStep::Pad { fill: mean.map(|mean| (mean * 255.0) as u8) });
    }
    steps.extend(match settings.size {
        None => None,
        Some(Size::Square(side)) => Some(ImageStep::Resize(to(side))),
        Some(Size::Shortest(side)) => Some(ImageStep::ShortestEdge(to(side))),
        Some(Size::Longest(side @ ..=4096)) if kind.is_like_idefics3() => {
            Some(ImageStep::LongestEdge(to(side)))
        }
        Some(Size::Longest(side)) => {
            return Err(unsupported("size.longest_edge", &side.into()).into());
        }
    });
    // Gemma 3's processor never crops.
    steps.extend(
        settings.crop.filter(|_| kind != Kind::Gemma3).map(|size| ImageStep::Crop { size }),
    );
    if kind.is_like_idefics3() {
        let step = if flag(config, "do_image_splitting", true)? {
            ImageStep::Tile
        } else {
            ImageStep::Resize
        };
        steps.push(step(to(settings.tile_side()?)));
        let fence = "<fake_token_around_image>";
        prompt.tile = format!("{fence}<row_{{row}}_col_{{column}}>{{tokens}}");
        prompt.row_end = "\n".into();
        prompt.grid_end = "\n".into();
        prompt.whole = format!("{fence}<global-img>{{tokens}}{fence}");
    } else if kind == Kind::Gemma3 {
        let [start, end] = [("boi_token", "<start_of_image>"), ("eoi_token", "<end_of_image>")]
            .map(|(key, usual)| token(config, key, usual));
        prompt.token = token(config, "image_token", "<image_soft_token>");
        prompt.whole = format!("\n\n{start}{{tokens}}{end}\n\n");
        prompt.marker = Some(start);
    }
    Ok(processor)
}
