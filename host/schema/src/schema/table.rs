use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Each column owns the next ids, from 0 on. The id after them all ends a row, and the one after
/// that is `special.eos`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Table {
    /// In the order that they are generated in.
    pub columns: Vec<Column>,
    /// How many rows the coding was fitted to.
    #[serde(default)]
    pub rows: u64,
}

impl Table {
    /// The id that ends a row.
    pub fn row_end(&self) -> usize {
        self.columns.iter().map(Column::ids).fold(0, usize::saturating_add)
    }

    /// The tokens of a row, with its end.
    pub fn row_len(&self) -> usize {
        self.columns
            .iter()
            .map(|column| column.digits().map_or(1, |digits| digits.length))
            .sum::<usize>()
            + 1
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Column {
    /// As in the header.
    pub name: String,
    /// What is written for a missing number; null if none may be missing. It has the column's last
    /// id, which fills all its places.
    #[serde(default)]
    pub missing: Option<String>,
    pub coding: Coding,
    /// How its numbers are written; null for plain ones.
    #[serde(default)]
    pub notation: Option<Notation>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Notation {
    /// With a currency sign, a percent sign or grouped thousands.
    Amount(Amount),
    /// A date, a time or both, for an integer that counts steps since 1970.
    Time {
        /// As for `strftime`.
        format: String,
        /// In nanoseconds.
        #[schemars(range(min = 1, max = 86_400_000_000_000_u64))]
        step: u64,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Amount {
    /// Before the digits.
    pub prefix: String,
    /// After them.
    pub suffix: String,
    /// Between their thousands.
    pub group: String,
}

impl Column {
    pub fn new(name: impl Into<String>, coding: Coding) -> Self {
        Self { name: name.into(), missing: None, coding, notation: None }
    }

    pub fn digits(&self) -> Option<Digits> {
        match self.coding {
            Coding::Category { .. } => None,
            Coding::Integer(Integers { digits, .. }) | Coding::Float(Floats { digits, .. }) => {
                Some(digits)
            }
        }
    }

    /// How many ids it owns.
    pub fn ids(&self) -> usize {
        match (&self.coding, self.digits()) {
            (Coding::Category { values }, _) => values.len(),
            (_, digits) => {
                digits.map_or(0, |digits| digits.length * digits.base)
                    + usize::from(self.missing.is_some())
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Coding {
    /// One id for each value.
    Category {
        /// The cells that occur, sorted.
        values: Vec<String>,
    },
    /// The digits of the distance from `minimum`.
    Integer(Integers),
    /// The digits of how far the transformed value lies from the transformed `minimum` towards the
    /// transformed `maximum`.
    Float(Floats),
}

/// The most significant comes first, and each place has ids of its own.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Digits {
    /// Tokens for each cell.
    #[schemars(range(min = 1, max = 64))]
    pub length: usize,
    /// Ids for each of those tokens.
    #[schemars(range(min = 2, max = 65_536))]
    pub base: usize,
}

impl Digits {
    pub fn new(length: usize, base: usize) -> Self {
        Self { length, base }
    }

    /// The highest number that they can spell, as far as 64 bits go.
    pub fn highest(self) -> u64 {
        (self.base as u64).checked_pow(self.length as u32).map_or(u64::MAX, |count| count - 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Integers {
    /// The lowest value.
    pub minimum: i64,
    /// The highest value.
    pub maximum: i64,
    pub digits: Digits,
}

impl Integers {
    pub fn new(minimum: i64, maximum: i64, digits: Digits) -> Self {
        Self { minimum, maximum, digits }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Floats {
    /// The lowest value.
    pub minimum: f64,
    /// The highest value.
    pub maximum: f64,
    pub digits: Digits,
    pub transform: Transform,
    /// Digits that are written after the point.
    #[serde(default)]
    #[schemars(range(max = 340))]
    pub decimals: usize,
    /// Whether that point is a comma.
    #[serde(default)]
    pub decimal_comma: bool,
}

impl Floats {
    pub fn new(minimum: f64, maximum: f64, digits: Digits, transform: Transform) -> Self {
        Self { minimum, maximum, digits, transform, decimals: 0, decimal_comma: false }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Transform {
    /// A value's rank, which spends the codes where the values are.
    Quantile {
        /// The values at evenly spaced ranks, from `minimum` to `maximum`.
        points: Vec<f64>,
    },
    /// A power that makes the values more nearly normal.
    YeoJohnson {
        /// The exponent.
        #[schemars(range(min = -16, max = 16))]
        lambda: f64,
    },
    /// A shift and a scale, which leaves the codes evenly spaced.
    Robust,
}
