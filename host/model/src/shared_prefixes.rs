//! The two answers of a preference pair follow one prompt, whose rows are computed once.

use recipec_data::Sample;

/// How many of its first tokens `sample` can leave to the one `before` it. None of them is
/// supervised, and they hold all its pictures.
fn shared_tokens(before: &Sample, sample: &Sample) -> usize {
    let is_pair =
        before.verdict.as_ref().zip(sample.verdict.as_ref()).is_some_and(|(first, second)| {
            !first.completion.is_rejected && second.completion.is_rejected
        });
    let tokens = before.tokens.iter().zip(&sample.tokens).zip(&sample.labels);
    let shared = tokens.take_while(|((a, b), label)| a == b && label.is_none()).count();
    let sees_the_same = || {
        sample.image_positions.iter().all(|&position| position < shared)
            && (&before.image_positions, &before.image_rows)
                == (&sample.image_positions, &sample.image_rows)
            && before.tiles == sample.tiles
    };
    if is_pair && shared < sample.tokens.len() && sees_the_same() { shared } else { 0 }
}

/// The samples without what each leaves to the one before it, and how many tokens that is. `None`
/// if nothing is shared.
pub(crate) fn without_shared_prompts(samples: &[Sample]) -> Option<(Vec<Sample>, Vec<usize>)> {
    let later = samples.windows(2).map(|pair| shared_tokens(&pair[0], &pair[1]));
    let shared = Vec::from_iter([0].into_iter().chain(later));
    let rest = |(sample, &shared): (&Sample, &usize)| match shared {
        0 => sample.clone(),
        _ => Sample {
            labels: sample.labels[shared..].to_vec(),
            ..Sample::of_tokens(sample.tokens[shared..].to_vec())
        },
    };
    shared
        .iter()
        .any(|&tokens| tokens > 0)
        .then(|| (samples.iter().zip(&shared).map(rest).collect(), shared))
}

#[cfg(test)]
mod tests {
    use recipec_data::{Completion, Verdict};

    use super::*;

    fn side(window: &[u32], prompt: usize, is_rejected: bool) -> Sample {
        let mut sample = Sample::from_window(window);
        sample.labels[..prompt - 1].fill(None);
        let completion = Completion { part: 0, prompt: 0, answer: 0, is_rejected };
        Sample {
            verdict: Some(Verdict {
                completion,
                is_desirable: !is_rejected,
                is_answer: Vec::new(),
            }),
            ..sample
        }
    }

    #[test]
    fn a_rejected_answer_keeps_the_rows_that_predict_it() {
        let pair = [side(&[1, 2, 3, 4, 5, 6], 3, false), side(&[1, 2, 3, 4, 7], 3, true)];
        let (pieces, shared) = without_shared_prompts(&[&pair[..], &pair].concat()).unwrap();
        assert_eq!(shared, [0, 2, 0, 2]);
        assert_eq!(pieces[..2], [pair[0].clone(), Sample::from_window(&[3, 4, 7])]);
    }
}
