//! The web pages, in a browser. The screenshots stay in `target/tmp/pages`.

mod large;
mod proxy;
mod runs;

use std::path::Path;

use serde_json::json;

use crate::support::browser::Browser;
use crate::support::tools;

impl Browser {
    /// Has axe check the page against WCAG 2.1 AA in both themes, and takes a screenshot of each.
    #[track_caller]
    fn audit(&mut self, name: &str) -> &mut Self {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("pages");
        std::fs::create_dir_all(&folder).unwrap();
        let axe = tools::from_npm(&["axe-core@4.10.3"]).join("axe-core/axe.min.js");
        self.eval(&format!("{}; 0", std::fs::read_to_string(axe).unwrap()));
        // The rows of a long list are alike, and axe takes long over each.
        let context = json!({"exclude": ["tbody tr:nth-child(n+7)", ".line:nth-child(n+30):not(.focus)", ".card:nth-child(n+5)"]});
        let themes = [
            ("dark", json!(["color-contrast", "link-in-text-block"])),
            ("light", json!(["wcag2a", "wcag2aa", "wcag21a", "wcag21aa"])),
        ];
        for (theme, rules) in themes {
            self.set_theme(theme);
            self.screenshot(&folder.join(format!("{name}-{theme}.png")));
            let found = self.eval(&format!(
                "axe.run({context}, {{runOnly: {rules}}}).then(({{violations, passes}}) => [
                    violations.map(rule => [rule.id, rule.nodes[0].html, rule.nodes[0].failureSummary]),
                    passes.some(rule => rule.id == 'color-contrast'),
                ])"
            ));
            assert_eq!(found, json!([[], true]), "{name}, {theme}");
        }
        // Colour is never the only sign of a result, and nothing makes the page wider than its window.
        assert!(self.texts(".badge").iter().all(|badge| badge.contains(char::is_alphabetic)));
        assert_eq!(self.eval("document.documentElement.scrollWidth <= innerWidth"), true, "{name}");
        self
    }
}
