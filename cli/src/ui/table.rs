//! Columns of text.

use anstream::adapter::strip_str;

/// Aligns the rows, whose cells may be styled. The last cell of a row is not padded.
pub fn table(rows: &[Vec<String>], indent: &str) -> String {
    let width = |cell: &String| strip_str(cell).map(|part| part.chars().count()).sum::<usize>();
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let widest = |column| rows.iter().filter_map(|row| row.get(column)).map(width).max().unwrap_or(0);
    let widths: Vec<usize> = (0..columns).map(widest).collect();
    let line = |row: &Vec<String>| {
        let used = row.iter().rposition(|cell| width(cell) > 0).unwrap_or(0);
        let padding = |column: usize| {
            " ".repeat(if column == used { 0 } else { widths[column] - width(&row[column]) + 2 })
        };
        let cells =
            row.iter().take(used + 1).enumerate().map(|(column, cell)| format!("{cell}{}", padding(column)));
        format!("{indent}{}", cells.collect::<String>())
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn titled_table(titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let heading = titles.iter().map(|title| super::paint(super::BOLD, title)).collect();
    table(&[heading].into_iter().chain(rows).collect::<Vec<_>>(), "")
}
