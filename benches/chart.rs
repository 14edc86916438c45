//! Draws how many times quicker than each peer `repro` was.

/// The width of the titles, in pixels.
const LEFT: f64 = 400.0;
/// The width of a factor of ten, in pixels.
const DECADE: f64 = 130.0;
/// The height of a row, in pixels.
const ROW: f64 = 24.0;

pub fn draw(results: &[(String, f64)]) -> String {
    let place = |ratio: f64| LEFT + DECADE * (ratio / 0.5).log10();
    let height = ROW * (results.len() as f64 + 2.0);
    let mut parts = vec![format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="860" height="{height}" font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="#fff"/>"##
    )];
    for (ratio, label) in [(1.0, "as quick as the peer"), (10.0, "10 times"), (100.0, "100 times")] {
        let x = place(ratio);
        parts.push(format!(r##"<path d="M{x:.0} {ROW}V{height}" stroke="#ccc"/><text x="{x:.0}" y="16" text-anchor="middle" fill="#555">{label}</text>"##));
    }
    for (row, (title, ratio)) in (0..).map(f64::from).zip(results) {
        let y = ROW * (row + 1.5);
        let start = place(ratio.min(1.0));
        let end = place(ratio.max(1.0));
        let colour = if *ratio < 1.0 { "#c2562b" } else { "#2b6cb0" };
        let digits = if *ratio < 10.0 { 2 } else { 0 };
        parts.push(format!(
            r#"<rect x="{start:.0}" y="{y}" width="{:.0}" height="16" fill="{colour}"/>"#,
            (end - start).max(1.0)
        ));
        parts.push(format!(
            r#"<text x="8" y="{0}">{title}</text><text x="{1:.0}" y="{0}">{ratio:.digits$}</text>"#,
            y + 13.0,
            end + 6.0
        ));
    }
    parts.join("\n") + "\n</svg>\n"
}
