//! Decodes HPACK's Huffman code. It is canonical, so the lengths of RFC 7541, appendix B, define it.

/// By symbol. The last is the end of the string, which must never be sent.
const LENGTHS: [u8; 257] = [
    13, 23, 28, 28, 28, 28, 28, 28, 28, 24, 30, 28, 28, 30, 28, 28, 28, 28, 28, 28, 28, 28, 30, 28, 28, 28,
    28, 28, 28, 28, 28, 28, 6, 10, 10, 12, 13, 6, 8, 11, 10, 10, 8, 11, 8, 6, 6, 6, 5, 5, 5, 6, 6, 6, 6, 6,
    6, 6, 7, 8, 15, 6, 12, 10, 13, 6, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 8, 7,
    8, 13, 19, 13, 14, 6, 15, 5, 6, 5, 6, 5, 6, 6, 6, 5, 7, 7, 6, 6, 6, 5, 6, 7, 6, 5, 5, 6, 7, 7, 7, 7, 7,
    15, 11, 14, 13, 28, 20, 22, 20, 20, 22, 22, 22, 23, 22, 23, 23, 23, 23, 23, 24, 23, 24, 24, 22, 23, 24,
    23, 23, 23, 23, 21, 22, 23, 22, 23, 23, 24, 22, 21, 20, 22, 22, 23, 23, 21, 23, 22, 22, 24, 21, 22, 23,
    23, 21, 21, 22, 21, 23, 22, 23, 23, 20, 22, 22, 22, 23, 22, 22, 23, 26, 26, 20, 19, 22, 23, 22, 25, 26,
    26, 26, 27, 27, 26, 24, 25, 19, 21, 26, 27, 27, 26, 27, 24, 21, 21, 26, 26, 28, 27, 27, 27, 20, 24, 20,
    21, 22, 21, 21, 23, 22, 22, 25, 25, 24, 24, 26, 23, 26, 27, 26, 26, 27, 27, 27, 27, 27, 28, 27, 27, 27,
    27, 27, 26, 30,
];

/// Codes up to this long, which are all that URLs use, take one look-up.
const QUICK_BITS: u32 = 10;

struct Code {
    /// In the order of their codes, each with its code at the top of a word.
    symbols: [(u32, u16); 257],
    /// By the next bits of input: a length and a byte. The length is zero for a longer code.
    quick: [(u8, u8); 1 << QUICK_BITS],
}

static CODE: Code = {
    let mut code = Code { symbols: [(0, 0); 257], quick: [(0, 0); 1 << QUICK_BITS] };
    let (mut next, mut index, mut step) = (0u64, 0, 0);
    while step < 31 * LENGTHS.len() {
        let (length, symbol) = (step / LENGTHS.len(), step % LENGTHS.len());
        if LENGTHS[symbol] as usize == length {
            code.symbols[index] = (next as u32, symbol as u16);
            let mut prefix = next.div_ceil(1 << (32 - QUICK_BITS));
            next += 1 << (32 - length);
            while length <= QUICK_BITS as usize && prefix << (32 - QUICK_BITS) < next {
                code.quick[prefix as usize] = (length as u8, symbol as u8);
                prefix += 1;
            }
            index += 1;
        }
        step += 1;
    }
    assert!(next == 1 << 32, "the code is complete");
    code
};

/// Appends to `out`. `None` if the input has the end symbol or wrong padding.
pub fn decode(mut input: &[u8], out: &mut Vec<u8>) -> Option<()> {
    out.reserve(input.len() * 8 / 5);
    // The unread bits are at the top.
    let (mut bits, mut count) = (0u64, 0);
    loop {
        while count <= 56
            && let Some(&byte) = input.split_off_first()
        {
            bits |= u64::from(byte) << (56 - count);
            count += 8;
        }
        // The longest code has 30 bits.
        while count >= 30 || input.is_empty() {
            let (length, byte) = match CODE.quick[(bits >> (64 - QUICK_BITS)) as usize] {
                (0, _) => search((bits >> 32) as u32),
                (length, byte) => (length, Some(byte)),
            };
            if u32::from(length) > count {
                return (count < 8 && bits.leading_ones() == count).then_some(());
            }
            out.push(byte?);
            (bits, count) = (bits << length, count - u32::from(length));
        }
    }
}

#[cold]
fn search(word: u32) -> (u8, Option<u8>) {
    let (_, symbol) = CODE.symbols[CODE.symbols.partition_point(|&(code, _)| code <= word) - 1];
    (LENGTHS[usize::from(symbol)], symbol.try_into().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_decodes_and_only_short_padding_of_ones_is_taken() {
        for &(code, symbol) in &CODE.symbols {
            let length = u32::from(LENGTHS[usize::from(symbol)]);
            let (padded, mut out) = ((code | u32::MAX >> length).to_be_bytes(), Vec::new());
            let decoded = decode(&padded[..length.div_ceil(8) as usize], &mut out).map(|()| out);
            assert_eq!(decoded, u8::try_from(symbol).ok().map(|byte| vec![byte]));
        }
        // `a` is 00011.
        let decodes = |input: &[u8]| decode(input, &mut Vec::new()).is_some();
        assert_eq!(
            [&[0b0001_1111][..], &[0b0001_1110], &[0b0001_1111, 0xff]].map(decodes),
            [true, false, false]
        );
    }
}
