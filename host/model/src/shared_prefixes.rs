//! Neighbours in a batch often start alike: with a system prompt, or as the two answers of a
//! preference pair. Those rows are computed once.

use recipec_data::Sample;

/// Sharing copies every key and value, so it must save at least one row in so many.
const ROWS_PER_SAVED_ROW: usize = 32;

/// How many of its first tokens `sample` can leave to the one `before` it. None of them is
/// supervised, and they hold all its pictures or none.
fn shared_tokens(before: &Sample, sample: &Sample) -> usize {
    let tokens = before.tokens.iter().zip(&sample.tokens).zip(&sample.labels);
    let alike = tokens.take_while(|((a, b), label)| a == b && label.is_none()).count();
    let alike = alike.min(sample.tokens.len().saturating_sub(1));
    let sees_the_same = sample.image_positions.iter().all(|&position| position < alike)
        && (&before.image_positions, &before.image_rows)
            == (&sample.image_positions, &sample.image_rows)
        && before.tiles == sample.tiles;
    match sees_the_same {
        true => alike,
        false => [before, sample]
            .iter()
            .flat_map(|sample| &sample.image_positions)
            .fold(alike, |shared, &position| shared.min(position)),
    }
}

/// The samples without what each leaves to the one before it, and how many tokens that is. `None`
/// if too little is shared.
pub(crate) fn without_shared_prefixes(samples: &[Sample]) -> Option<(Vec<Sample>, Vec<usize>)> {
    let later = samples.windows(2).map(|pair| shared_tokens(&pair[0], &pair[1]));
    let shared = Vec::from_iter([0].into_iter().chain(later));
    let rows: usize = samples.iter().map(|sample| sample.tokens.len()).sum();
    if shared.iter().sum::<usize>() * ROWS_PER_SAVED_ROW < rows {
        return None;
    }
    let rests = samples.iter().zip(&shared).map(|(sample, &shared)| sample.after(shared));
    Some((rests.collect(), shared))
}

#[cfg(test)]
mod tests {
    use recipec_data::Tile;

    use super::*;

    fn answered(window: &[u32], prompt: usize) -> Sample {
        let mut sample = Sample::from_window(window);
        sample.labels[..prompt - 1].fill(None);
        sample
    }

    fn seeing(picture: f32, position: usize, sample: Sample) -> Sample {
        let tiles = vec![Tile { numbers: vec![picture], ..Tile::default() }];
        Sample { tiles, image_positions: vec![position], image_rows: vec![Some(0)], ..sample }
    }

    #[test]
    fn an_answer_keeps_the_rows_that_predict_it() {
        let pair = [answered(&[1, 2, 3, 4, 5, 6], 3), answered(&[1, 2, 3, 4, 7], 3)];
        let samples = [&pair[..], &[answered(&[1, 8, 9, 4], 3)]].concat();
        let (pieces, shared) = without_shared_prefixes(&samples).unwrap();
        assert_eq!(shared, [0, 2, 1]);
        assert_eq!(
            pieces,
            [pair[0].clone(), Sample::from_window(&[3, 4, 7]), answered(&[8, 9, 4], 2)]
        );
    }

    #[test]
    fn only_the_same_picture_is_shared() {
        let text = answered(&[1, 2, 3, 4, 5, 6], 5);
        let [one, other] = [1.0, 2.0].map(|picture| seeing(picture, 2, text.clone()));
        let (pieces, shared) =
            without_shared_prefixes(&[one.clone(), one, other, text.clone()]).unwrap();
        assert_eq!(shared, [0, 4, 2, 2]);
        assert_eq!(pieces[1], Sample::from_window(&[5, 6]));
        assert_eq!(pieces[2], seeing(2.0, 0, answered(&[3, 4, 5, 6], 3)));
    }

    #[test]
    fn one_token_of_many_is_not_worth_sharing() {
        let long = |second: u32| answered(&[&[1, second], &[0; 16][..]].concat(), 9);
        assert_eq!(without_shared_prefixes(&[long(2), long(3)]), None);
    }
}
