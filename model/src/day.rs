//! The moment that a day given with `--as-of` stands for.

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;

/// Returns the day's last second in UTC, so that whatever was released on that day counts.
pub fn end_of_day(day: Date) -> Timestamp {
    // Only the last days of the year 9999 have no timestamp.
    Offset::UTC.to_timestamp(day.at(23, 59, 59, 0)).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use jiff::civil::date;

    #[test]
    fn a_day_ends_with_its_last_second_in_utc() {
        assert_eq!(super::end_of_day(date(2024, 2, 29)).to_string(), "2024-02-29T23:59:59Z");
    }
}
