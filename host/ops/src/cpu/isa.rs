//! Which vector instructions the kernels use.

use std::sync::LazyLock;

pub const ISA_VARIABLE: &str = "RECIPEC_MAX_ISA";

/// Each has all that those before it have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isa {
    Baseline,
    Avx2,
    Avx512,
    Avx512Bf16,
}

impl Isa {
    pub const ALL: [Self; 4] = [Self::Baseline, Self::Avx2, Self::Avx512, Self::Avx512Bf16];

    pub fn name(self) -> &'static str {
        ["baseline", "avx2", "avx512", "avx512_bf16"][self as usize]
    }

    /// What the environment allows. The error is its value, if that names nothing.
    pub fn limit() -> Result<Self, String> {
        let Some(text) = std::env::var_os(ISA_VARIABLE).filter(|text| !text.is_empty()) else {
            return Ok(Self::Avx512Bf16);
        };
        let named = Self::ALL.into_iter().find(|isa| text.eq_ignore_ascii_case(isa.name()));
        named.ok_or_else(|| text.to_string_lossy().into_owned())
    }

    /// The best that the processor has, within the limit.
    #[inline]
    pub fn in_use() -> Self {
        static BEST: LazyLock<Isa> =
            LazyLock::new(|| Isa::detected().min(Isa::limit().unwrap_or(Isa::Baseline)));
        *BEST
    }

    fn detected() -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            use is_x86_feature_detected as has;
            let steps = [
                has!("avx2") && has!("fma"),
                has!("avx512f") && has!("avx512bw") && has!("avx512vl"),
                has!("avx512bf16"),
            ];
            Self::ALL[steps.into_iter().take_while(|&is_there| is_there).count()]
        }
        #[cfg(not(target_arch = "x86_64"))]
        Self::Baseline
    }
}
