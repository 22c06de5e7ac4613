//! The fields of a Protocol Buffers message.

const CUT_SHORT: &str = "it is cut short, or is another kind of file";

/// Each field's number, with its value as a number or as bytes.
pub struct Message<'a>(Vec<(u64, u64, &'a [u8])>);

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let (own, rest) =
        bytes.split_at_checked(bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1)?;
    *bytes = rest;
    Some(own.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

impl<'a> Message<'a> {
    pub fn read(mut bytes: &'a [u8]) -> Result<Self, &'static str> {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let tag = varint(&mut bytes).ok_or(CUT_SHORT)?;
            let (number, len) = match tag & 7 {
                0 => (varint(&mut bytes).ok_or(CUT_SHORT)?, 0),
                1 => (0, 8),
                2 => (0, varint(&mut bytes).and_then(|len| len.try_into().ok()).ok_or(CUT_SHORT)?),
                5 => (0, 4),
                _ => return Err(CUT_SHORT),
            };
            fields.push((tag >> 3, number, bytes.split_off(..len).ok_or(CUT_SHORT)?));
        }
        Ok(Self(fields))
    }

    pub fn repeated(&self, field: u64) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(move |entry| entry.0 == field).map(|entry| entry.2)
    }

    pub fn bytes(&self, field: u64) -> &'a [u8] {
        self.repeated(field).last().unwrap_or_default()
    }

    pub fn number(&self, field: u64, usual: u64) -> u64 {
        self.0.iter().rfind(|entry| entry.0 == field).map_or(usual, |entry| entry.1)
    }
}
