//! Text that the tokenizer cannot spell.

use std::ops::AddAssign;
use std::path::Path;

use recipec_plan::wording::grouped;
use recipec_plan::{Code, Problem};
use serde::{Deserialize, Serialize};

use crate::{Reading, TextCodec};

/// One unknown token stands for a whole run of characters, so at this share most words have one.
const MOST_PERCENT: u64 = 10;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct UnknownTokens {
    unknown: u64,
    all: u64,
}

impl AddAssign for UnknownTokens {
    fn add_assign(&mut self, other: Self) {
        self.unknown += other.unknown;
        self.all += other.all;
    }
}

impl UnknownTokens {
    pub fn among(ids: impl IntoIterator<Item = u32>, codec: &TextCodec) -> Self {
        // GPT-2's names its end token, and spells everything.
        let special = codec.spec().special;
        let unk =
            special.unk.filter(|&id| ![special.eos, special.bos, special.pad].contains(&Some(id)));
        let mut counts = Self::default();
        for id in ids {
            counts += Self { unknown: u64::from(Some(id) == unk), all: 1 };
        }
        counts
    }

    pub fn problem(self, source: &Path, reading: &Reading) -> Option<Problem> {
        let Self { unknown, all } = Some(self).filter(|counts| counts.unknown > 0)?;
        let counts = format!("{} of {} tokens are unknown", grouped(unknown), grouped(all));
        let problem = match 100 * unknown > MOST_PERCENT * all && !reading.data.has_first_rules() {
            true => Problem::error(
                Code::BadTokenizer,
                format!("the tokenizer cannot spell this text: {counts}"),
            ),
            false => {
                Problem::warning(Code::BadTokenizer, counts + ", and what they stood for is lost")
            }
        };
        Some(problem.at(source.display()).hint("use a model or tokenizer that covers its script"))
    }
}
