//! Parallel corpora: each source with its target.

mod side;
mod source;

use recipec_plan::estimate::Load;
use recipec_plan::split::Split;
use recipec_plan::wording::grouped;
use recipec_plan::{Code, Problem, Problems, Result};

use self::side::Side;
pub use self::source::SourceCodec;
use crate::division::parts_of;
use crate::faults::Faults;
use crate::records::{Questions, RecordSet};
use crate::{Extent, Question, Reading, Sample, TextCodec};
use recipec_store::files;
use recipec_store::inputs::Inputs;

pub(crate) struct Pairs {
    sources: SourceCodec,
    /// Sources and targets.
    files: Vec<[Side; 2]>,
    /// For training, validation and test: the file and line of each usable pair.
    pools: [Vec<(u32, u32)>; 3],
}

impl Pairs {
    /// `parts` names the input of the sources of each split that has one.
    pub fn open(
        sources: SourceCodec,
        parts: [Option<&str>; 3],
        split: Split,
        inputs: &Inputs,
        reading: &Reading,
        problems: &mut Problems,
    ) -> Option<Self> {
        let reader = sources.reader.clone();
        let mut all = Self { sources, files: Vec::new(), pools: Default::default() };
        let mut found = Problems::default();
        for (part, names) in parts.into_iter().zip(reader.inputs()).enumerate() {
            let (Some(source), Some(target)) = names else { continue };
            for (source, target) in inputs.0.get(source)?.iter().zip(inputs.0.get(target)?) {
                if source.digest() == target.digest() {
                    let problem = Problem::warning(
                        Code::Conflict,
                        "the sources and the targets are the same text",
                    );
                    found.push(
                        problem.at(source.path().display()).hint(
                            "unless the model is to copy, bind the translations as the targets",
                        ),
                    );
                }
                let sources = found.recover(Side::open(
                    source,
                    &reader.prefix,
                    &Reading { codec: &all.sources.codec, ..*reading },
                ));
                let Some(sides) = sources.zip(found.recover(Side::open(target, "", reading)))
                else {
                    continue;
                };
                let usable = all.usable_lines(&sides, reading, &mut found);
                for (&line, share) in
                    usable.iter().zip(parts_of(usable.len() as u64, split, reading.data))
                {
                    let part = if part == 0 { share } else { part };
                    reading.accounts.ledger().enter(part, 1);
                    all.pools[part].push((all.files.len() as u32, line));
                }
                all.files.push(sides.into());
            }
        }
        let is_clean = !found.has_errors();
        problems.extend(found);
        is_clean.then_some(all)
    }

    fn usable_lines(
        &self,
        (source, target): &(Side, Side),
        reading: &Reading,
        problems: &mut Problems,
    ) -> Vec<u32> {
        let place = || format!("{}\n{}", source.path().display(), target.path().display());
        if source.lines() != target.lines() {
            let message = format!(
                "there are {} sources and {} targets",
                grouped(source.lines()),
                grouped(target.lines())
            );
            let hint = "line N of one file must translate line N of the other; binarising drops empty lines, which shifts the rest";
            problems.push(Problem::error(Code::Conflict, message).at(place()).hint(hint));
            return Vec::new();
        }
        let mut usable = Vec::new();
        let mut faults = <[Faults; 2]>::default();
        let mut cut = 0;
        let room = self.sources.room();
        faults[0].found = source.lines();
        for line in 0..source.lines() {
            match [source.len(line), target.len(line)] {
                [0, 0] => reading.accounts.ledger().leave_out("both lines are blank", 1),
                lengths @ ([0, _] | [_, 0]) => {
                    let side = usize::from(lengths[0] > 0);
                    let name = files::name_of(&[source, target][side].path());
                    let fault = Problem::error(Code::BadSample, "one side of a pair is empty")
                        .hint("fill it in, or remove the line from both files");
                    faults[side].add(fault.at(format!("{name}:{}", line + 1)));
                }
                lengths => {
                    cut += u64::from(lengths[0] > room[0] || lengths[1] > room[1]);
                    usable.push(line as u32);
                }
            }
        }
        for (faults, side) in faults.iter().zip([source, target]) {
            problems.extend(faults.report(&side.pinned, reading));
            problems.extend(side.unknown.problem(&side.path(), reading));
        }
        if cut > 0 {
            let message = format!(
                "{} of {} pairs lose the end of a side",
                grouped(cut),
                grouped(usable.len() as u64)
            );
            problems.push(
                Problem::warning(Code::Truncated, message)
                    .at(place())
                    .hint("raise the length with `--set seq_len=N`"),
            );
        }
        usable
    }

    fn pair(&self, part: usize, place: u64) -> (&[Side; 2], u64) {
        let (file, line) = self.pools[part][place as usize];
        (&self.files[file as usize], line.into())
    }

    fn source(&self, side: &Side, line: u64) -> Result<Vec<u32>> {
        side.framed(line, self.sources.reader.source_start, self.sources.room()[0])
    }
}

impl RecordSet for Pairs {
    fn count(&self, part: usize) -> u64 {
        self.pools[part].len() as u64
    }

    fn extent(&self, place: u64) -> Extent {
        let ([source, target], line) = self.pair(0, place);
        let room = self.sources.room();
        let (source, target) = (source.len(line), target.len(line));
        let framed = source.min(room[0]) + self.sources.seq_len - room[0];
        Extent {
            load: Load { source: framed, ..Load::of_text(target.min(room[1]) + 1) },
            lost: source.saturating_sub(room[0]) + target.saturating_sub(room[1]),
        }
    }

    fn sample(&self, _: &TextCodec, part: usize, place: u64) -> Result<Sample> {
        let ([source, target], line) = self.pair(part, place);
        let window =
            target.framed(line, Some(self.sources.reader.target_start), self.sources.room()[1])?;
        Ok(Sample { source: self.source(source, line)?, ..Sample::from_window(&window) })
    }

    fn questions<'a>(
        &'a self,
        codec: &'a TextCodec,
        part: usize,
        places: Vec<u64>,
    ) -> Questions<'a> {
        let pairs: Vec<_> = places.iter().map(|&place| self.pools[part][place as usize]).collect();
        let mut questions = Vec::new();
        for of_file in pairs.chunk_by(|a, b| a.0 == b.0) {
            let [source, target] = &self.files[of_file[0].0 as usize];
            let lines = Vec::from_iter(of_file.iter().map(|pair| u64::from(pair.1)));
            let question = |(&line, expected): (&u64, String)| {
                let place = format!("{}:{}", files::name_of(&source.path()), line + 1);
                let ids = self.source(source, line)?;
                let text = self.sources.codec().decode(&ids)?;
                let prompt = self.sources.start_with(ids);
                Ok(Question { place, id: Default::default(), text, prompt, expected })
            };
            match target.texts(codec, &lines) {
                Ok(texts) => questions.extend(lines.iter().zip(texts).map(question)),
                Err(problems) => questions.push(Err(problems)),
            }
        }
        Box::new(questions.into_iter())
    }
}
