//! `repro export`

use repro_runner::{Options, Runner};
use serde_json::json;

use crate::args::{Export, Global};
use crate::failure::{Exit, SUCCESS};
use crate::progress::Live;
use crate::ui::{self, plain};
use crate::{settings, setup, signals};

pub fn run(global: &Global, Export { cell, output, tag, steps, situation }: &Export) -> Exit {
    let plan = &setup::plan(global, situation)?;
    let cell = setup::select(plan, |plan| plan.select_one(cell))?;
    let options = &Options { force: true, ..setup::run_options(plan, steps)? };
    let store = &settings::shared_store(global, &plan.project.id, steps.offline)?;
    let runner = Runner { plan, store, options, reporter: &Live::new(None), interrupt: signals::watch()? };
    let digest = runner.export(cell, output, tag)?;
    let document = json!({"cell": cell.cell.id.as_str(), "path": output.to_string_lossy(), "tag": tag, "digest": digest});
    ui::answer(
        global.json,
        &document,
        &plain(&format!("{} is oci:{}:{tag} ({digest})", cell.cell.id, output.display())),
    );
    Ok(SUCCESS)
}
