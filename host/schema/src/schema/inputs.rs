use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One source of an input, pinned by its content.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Source {
    File {
        /// Relative to the plan.
        path: String,
        /// The file's name when the plan was built. Its ending decides how a copy is read too.
        name: String,
        /// `sha256:` and the hash of the file.
        digest: String,
    },
    Folder {
        /// Relative to the plan.
        path: String,
        /// The files that are used, relative to the folder.
        files: Vec<String>,
        /// Rolled up over the names and contents of `files`.
        digest: String,
    },
    Megatron {
        /// The prefix of a `.bin` and `.idx` pair, relative to the plan.
        path: String,
        /// Rolled up over both files.
        digest: String,
    },
    /// A folder of pictures. The files that are used are those that the records name.
    Images {
        /// Relative to the plan.
        path: String,
        /// Rolled up over the names and contents of those files.
        digest: String,
    },
    Hub {
        /// A Hugging Face repository, as `ORG/REPO` or `datasets/ORG/NAME`.
        repository: String,
        /// What chose a data set's files, as `,subset=NAME,split=NAME`.
        #[serde(default, skip_serializing_if = "String::is_empty")]
        selection: String,
        /// The revision, resolved to a commit.
        commit: String,
        /// The files that are used.
        files: Vec<String>,
        /// Rolled up as for a folder, so that a local copy can stand in.
        digest: String,
    },
    Inline {
        /// A file name, whose ending decides how the text is read.
        name: String,
        /// The content, which the recipe supplied.
        text: String,
    },
}

impl Source {
    /// Where the source lies, if that is on disk.
    #[doc(hidden)]
    pub fn path_mut(&mut self) -> Option<&mut String> {
        match self {
            Self::File { path, .. }
            | Self::Folder { path, .. }
            | Self::Megatron { path, .. }
            | Self::Images { path, .. } => Some(path),
            Self::Hub { .. } | Self::Inline { .. } => None,
        }
    }
}
