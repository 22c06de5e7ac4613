//! The stable codes of the host's diagnostics.

macro_rules! codes {
    ($($variant:ident $name:literal $meaning:literal,)*) => {
        /// What kind of problem a diagnostic reports. A released name never changes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Code {
            $(#[doc = $meaning] $variant,)*
        }

        impl Code {
            pub const ALL: &[Code] = &[$(Code::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Code::$variant => $name,)* }
            }

            pub fn meaning(self) -> &'static str {
                match self { $(Code::$variant => $meaning,)* }
            }
        }
    };
}

codes! {
    InvalidJson "invalid-json" "A file or value is not well-formed JSON.",
    UnsupportedFormat "unsupported-format" "A plan, checkpoint or component is in a format that this release does not read.",
    DuplicateKey "duplicate-key" "An object has the same key twice.",
    UnknownKey "unknown-key" "A field, parameter or input name does not exist.",
    MissingKey "missing-key" "A required field is absent.",
    WrongType "wrong-type" "A value has the wrong type.",
    InvalidValue "invalid-value" "A value is out of range, or is not one of the choices.",
    Conflict "conflict" "Two settings contradict each other.",
    NoEffect "no-effect" "A setting or input would change nothing.",
    NotDivisible "not-divisible" "One size must be a multiple of another.",
    UnknownReference "unknown-reference" "A field names an input, tokenizer or parameter that the plan lacks.",
    BadGraph "bad-graph" "The nodes of a layer do not fit together.",
    SequenceTooLong "sequence-too-long" "A sequence is longer than the model's position table.",
    TokenOutOfRange "token-out-of-range" "A token id lies beyond the tokenizer or the embedding.",
    WarmupTooLong "warmup-too-long" "The warmup and the constant tail do not fit in the run.",
    ZeroRate "zero-rate" "Nothing would be trained at a rate above zero.",
    KeptSchedule "kept-schedule" "A shortened run keeps the schedule that it had.",
    MergedBase "merged-base" "An export's adapters were merged into 4-bit weights.",
    NotExecutionSetting "not-execution-setting" "An override would change what a built plan computes.",
    MissingInput "missing-input" "An input is not bound, or its file does not exist.",
    ChangedInput "changed-input" "An input's content differs from what the plan pins.",
    UnsupportedInput "unsupported-input" "An input is of a kind that cannot be read here.",
    SkippedFiles "skipped-files" "A folder holds files, or a table a title, that are not read.",
    BadEncoding "bad-encoding" "A text file is not in the expected encoding.",
    BadSample "bad-sample" "A record cannot be used.",
    TooLarge "too-large" "A plan, a record, or the work of a template or tokenizer is beyond a stated limit.",
    BadTokenFile "bad-token-file" "A Megatron `.bin` or `.idx` file is damaged or incomplete.",
    BadTokenizer "bad-tokenizer" "A tokenizer cannot be loaded, or disagrees with its description.",
    BadTemplate "bad-template" "A chat template is missing, broken, or never ends an answer.",
    UnsupportedModel "unsupported-model" "A model or processor needs something that is not implemented.",
    WeightMismatch "weight-mismatch" "Stored weights lack a tensor, have an extra one, or have another shape.",
    ExportedCode "exported-code" "An export would hold Python code, or point to some.",
    Hub "hub" "A hub repository is missing, gated or out of reach.",
    ClippedPicture "clipped-picture" "16-bit grey pictures turn nearly white, as they do in Pillow.",
    Truncated "truncated" "Samples are longer than `data.seq_len`, and lose their end.",
    EmptyData "empty-data" "A corpus or split holds too few tokens.",
    EmbeddedSample "embedded-sample" "The recipe's embedded sample stands in for an unbound input.",
    DefaultInput "default-input" "The hub repository that the recipe names stands in for an unbound input.",
    BuiltIn "built-in" "A name selected a built-in recipe.",
    NotAComponent "not-a-component" "A file is not a recipe or plugin component.",
    UnknownComponent "unknown-component" "No recipe or plugin has that name.",
    GuestFailed "guest-failed" "A recipe or plugin crashed, or broke the interface.",
    GuestLimit "guest-limit" "A recipe or plugin used up a sandbox limit.",
    GuestLog "guest-log" "A recipe or plugin printed something.",
    AccessDenied "access-denied" "A recipe, plugin, plan or link leads to something outside its inputs.",
    UnsupportedDevice "unsupported-device" "This build or machine cannot use the devices asked for.",
    PortableForm "portable-form" "No tuned kernel covers an op of this plan, so it runs in its slower portable form.",
    KernelMismatch "kernel-mismatch" "A device computed a wrong result in the check at start-up.",
    DeviceFailed "device-failed" "A GPU, its driver or its libraries reported an error.",
    RankFailed "rank-failed" "One process of a run on several devices ended, or could not join the others.",
    Stalled "stalled" "A run on several devices made no progress for `parallel.stall_seconds`.",
    OutOfMemory "out-of-memory" "The plan needs more memory than there is.",
    DiskFull "disk-full" "The run's checkpoints need more disk space than is free.",
    OutputInUse "output-in-use" "The output holds something else, or another process is using it.",
    DifferentRun "different-run" "The run folder belongs to a different plan.",
    BadCheckpoint "bad-checkpoint" "A checkpoint is missing or damaged.",
    NonFinite "non-finite" "The loss or the gradient stopped being a finite number.",
    Io "io" "The system refused to read or write a file.",
    Internal "internal" "A bug in recipec.",
}

impl Code {
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|code| code.name() == name)
    }
}

impl From<Code> for String {
    fn from(code: Code) -> String {
        code.name().to_owned()
    }
}
