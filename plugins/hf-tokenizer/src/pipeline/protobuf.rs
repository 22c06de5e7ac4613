//! The fields that are read of `sentencepiece_model.proto`.

use prost::Message;

#[derive(Message)]
pub struct Model {
    #[prost(message, repeated, tag = "1")]
    pub pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    pub trainer: Option<Trainer>,
    #[prost(message, optional, tag = "3")]
    pub normalizer: Option<Normalizer>,
    #[prost(message, optional, tag = "5")]
    pub denormalizer: Option<Normalizer>,
}

#[derive(Message)]
pub struct Piece {
    #[prost(string, tag = "1")]
    pub text: String,
    #[prost(float, tag = "2")]
    pub score: f32,
    #[prost(uint64, tag = "3", default = "1")]
    pub kind: u64,
}

#[derive(Message)]
pub struct Trainer {
    #[prost(uint64, tag = "3", default = "1")]
    pub model_type: u64,
    #[prost(bool, tag = "24")]
    pub treat_whitespace_as_suffix: bool,
    #[prost(bool, tag = "35")]
    pub byte_fallback: bool,
    #[prost(string, tag = "46")]
    pub bos_piece: String,
    #[prost(string, tag = "47")]
    pub eos_piece: String,
    #[prost(string, tag = "48")]
    pub pad_piece: String,
}

#[derive(Message)]
pub struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    pub precompiled_charsmap: Vec<u8>,
    #[prost(bool, tag = "3", default = "true")]
    pub add_dummy_prefix: bool,
    #[prost(bool, tag = "4", default = "true")]
    pub remove_extra_whitespaces: bool,
    #[prost(bool, tag = "5", default = "true")]
    pub escape_whitespaces: bool,
}
