//! `native = true`: cells that `repro` leaves to GitHub's own runners.

use repro_workflow::expr::Context;
use repro_workflow::{Condition, Forecast, Template, Unknown};

use super::Config;

/// The reason that messages give for not running such a cell.
pub const LEFT_OUT: &str = "is left out by `native` in repro.toml";

impl Config {
    /// Returns the `when` and the value of each table that sets `native`, in order.
    fn native_rules(&self) -> impl Iterator<Item = (Option<&Template>, bool)> {
        self.tables.iter().filter_map(|table| Some((table.when.as_ref(), table.native?)))
    }

    /// Whether the cell with this context is left out. Returns `None` if that depends on a value that is `unknown`.
    pub fn is_native(&self, context: &Context, unknown: Unknown) -> Option<bool> {
        let mut is_native = Some(false);
        for (when, native) in self.native_rules() {
            match Condition::new(when).forecast(context, unknown) {
                Forecast::Holds => is_native = Some(native),
                Forecast::Depends(_) if is_native != Some(native) => is_native = None,
                Forecast::Depends(_) | Forecast::OnlyAfterFailureOrCancel(_) | Forecast::Never(_) => {}
            }
        }
        is_native
    }

    /// Returns [`Config::is_native`] as an expression for GitHub to evaluate.
    pub fn native_expression(&self) -> String {
        let expression = self.native_rules().fold(None, |so_far: Option<String>, (when, native)| {
            let when = when.and_then(Template::as_expression).unwrap_or("true".into());
            match so_far {
                None => native.then_some(when),
                Some(so_far) if native => Some(format!("({so_far}) || ({when})")),
                Some(so_far) => Some(format!("({so_far}) && !({when})")),
            }
        });
        expression.unwrap_or("false".into())
    }
}
