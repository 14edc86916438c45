//! Turns a terminal's colours into the classes of the style sheet.
//!
//! Every colour becomes one of six hues or grey, each of which has enough contrast in both themes.

/// The hues, in the order of their ANSI numbers. Black and white would vanish in one theme, so they are plain text.
const HUES: [Option<&str>; 8] =
    [None, Some("red"), Some("green"), Some("yellow"), Some("blue"), Some("magenta"), Some("cyan"), None];
const GREY: Option<&str> = Some("grey");

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Style {
    foreground: Option<&'static str>,
    background: Option<&'static str>,
    is_bold: bool,
    is_dim: bool,
    is_italic: bool,
    is_underlined: bool,
}

/// A piece of a line in one style.
pub struct Span {
    pub text: String,
    pub style: Style,
}

impl Style {
    /// Applies the parameters of an SGR sequence, such as `1;31`.
    pub fn apply(&mut self, parameters: &[u8]) {
        let parameters = String::from_utf8_lossy(parameters);
        let number = |text: &str| if text.is_empty() { 0 } else { text.parse().unwrap_or(u8::MAX) };
        let mut fields = parameters.split(';');
        while let Some(field) = fields.next() {
            // A colour's arguments follow after semicolons, or lie in the same field after colons.
            let (code, own) = field.split_once(':').map_or((field, None), |(code, own)| (code, Some(own)));
            let mut extended = || match own {
                Some(own) => colour(&mut own.split(':').filter(|part| !part.is_empty()).map(number)),
                None => colour(&mut fields.by_ref().map(number)),
            };
            match number(code) {
                0 => *self = Self::default(),
                1 => self.is_bold = true,
                2 => self.is_dim = true,
                3 => self.is_italic = true,
                4 => self.is_underlined = own != Some("0"),
                22 => *self = Self { is_bold: false, is_dim: false, ..*self },
                23 => self.is_italic = false,
                24 => self.is_underlined = false,
                90 => self.foreground = GREY,
                code @ (30..=37 | 91..=97) => self.foreground = HUES[usize::from(code % 10)],
                code @ (40..=47 | 100..=107) => self.background = HUES[usize::from(code % 10)],
                38 => self.foreground = extended(),
                48 => self.background = extended(),
                39 => self.foreground = None,
                49 => self.background = None,
                _ => {}
            }
        }
    }

    pub fn is_plain(&self) -> bool {
        *self == Self::default()
    }

    /// Returns the style's classes, which are none for plain text.
    pub fn classes(&self) -> String {
        // Text on a coloured ground takes the page's own background colour, so the contrast stays that of the hue.
        let hue = self.background.or(self.foreground).or(GREY.filter(|_| self.is_dim));
        let flags = [
            (self.background.is_some(), "filled"),
            (self.is_bold, "bold"),
            (self.is_italic, "italic"),
            (self.is_underlined, "underlined"),
        ];
        let flags = flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, class)| class);
        hue.into_iter().chain(flags).collect::<Vec<_>>().join(" ")
    }
}

/// Reads a colour of the 256-colour palette or of 24 bits, and returns the nearest hue.
fn colour(arguments: &mut dyn Iterator<Item = u8>) -> Option<&'static str> {
    let channels = match (arguments.next()?, arguments.next()?) {
        (5, 8 | 232..=250) => return GREY,
        (5, index @ ..16) => return HUES[usize::from(index % 8)],
        (5, index @ 16..232) => [36, 6, 1].map(|step| (index - 16) / step % 6),
        (2, red) => [red, arguments.next()?, arguments.next()?],
        _ => return None,
    };
    let brightest = channels.into_iter().max()?;
    let [red, green, blue] = channels.map(|channel| usize::from(channel > brightest / 2));
    HUES[red | green << 1 | blue << 2]
}
