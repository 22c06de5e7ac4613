//! With `STAND_IN_TALLY=FILE`, that file gets a line for each launch, and for each time that the host
//! waits for a stream.

use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

static FILE: LazyLock<Option<File>> = LazyLock::new(|| {
    let path = std::env::var_os("STAND_IN_TALLY")?;
    Some(File::options().append(true).create(true).open(path).expect("STAND_IN_TALLY"))
});

pub fn note(event: &str) {
    if let Some(mut file) = FILE.as_ref() {
        file.write_all(format!("{event}\n").as_bytes()).expect("STAND_IN_TALLY");
    }
}
