//! NVIDIA GPUs: which are granted, and what of the host they need.

use std::fmt;
use std::str::FromStr;

/// The value of `--gpus`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Gpus {
    All,
    None,
    /// By their numbers on the host.
    These(Vec<u32>),
}

impl FromStr for Gpus {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_lowercase().as_str() {
            "all" => Ok(Self::All),
            "none" => Ok(Self::None),
            list => {
                let numbers = list.split(',').map(|number| number.trim().parse());
                numbers
                    .collect::<Result<_, _>>()
                    .map(Self::These)
                    .or(Err("expected all, none, or numbers such as 0,1"))
            }
        }
    }
}

impl fmt::Display for Gpus {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::All => out.write_str("all"),
            Self::None => out.write_str("none"),
            Self::These(numbers) => {
                out.write_str(&numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
            }
        }
    }
}
