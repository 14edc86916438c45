//! Numbers as GitHub reads and prints them.

/// Prints a double with 15 significant digits, as .NET's `G15` does.
pub fn format(number: f64) -> String {
    if number.is_nan() {
        return "NaN".into();
    }
    if number.is_infinite() {
        return if number > 0.0 { "Infinity" } else { "-Infinity" }.into();
    }
    if number == 0.0 {
        return "0".into();
    }
    let scientific = format!("{number:.14e}");
    let (mantissa, exponent) = scientific.split_once('e').expect("`e` formatting has an exponent");
    let exponent: i32 = exponent.parse().expect("an exponent is an integer");
    if (-4..15).contains(&exponent) {
        let decimals = (14 - exponent) as usize;
        without_trailing_zeros(&format!("{number:.decimals$}")).into()
    } else {
        format!("{}E{exponent:+03}", without_trailing_zeros(mantissa))
    }
}

fn without_trailing_zeros(digits: &str) -> &str {
    if digits.contains('.') { digits.trim_end_matches('0').trim_end_matches('.') } else { digits }
}

/// Reads a decimal, `0x` or `0o` number. YAML and expressions share these forms.
pub fn parse_digits(text: &str) -> Option<f64> {
    for (prefix, radix) in [("0x", 16), ("0o", 8)] {
        if let Some(digits) = text.strip_prefix(prefix).filter(|digits| !digits.is_empty()) {
            let add =
                |sum: f64, digit: char| Some(sum * f64::from(radix) + f64::from(digit.to_digit(radix)?));
            return digits.chars().try_fold(0.0, add);
        }
    }
    // Rust would also accept `inf` and `nan`.
    let decimal = text.bytes().all(|byte| byte.is_ascii_digit() || b"+-.eE".contains(&byte));
    text.parse().ok().filter(|_| decimal)
}

/// Coerces text to a number, as comparisons do.
pub fn coerce(text: &str) -> f64 {
    match text.trim() {
        "" => 0.0,
        "Infinity" | "+Infinity" => f64::INFINITY,
        "-Infinity" => f64::NEG_INFINITY,
        digits => parse_digits(digits).unwrap_or(f64::NAN),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn prints_fifteen_significant_digits() {
        for (number, text) in [
            (3.10, "3.1"),
            (100.0, "100"),
            (0.1 + 0.2, "0.3"),
            (0.0001, "0.0001"),
            (0.00001, "1E-05"),
            (999_999_999_999_999.0, "999999999999999"),
            (1e15, "1E+15"),
            (-1_587_106_672_383_762_434.0, "-1.58710667238376E+18"),
            (f64::MAX, "1.79769313486232E+308"),
        ] {
            assert_eq!(super::format(number), text);
        }
    }
}
