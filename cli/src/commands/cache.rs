//! `repro cache`

use std::collections::HashSet;

use repro_cache::remote::Remote;
use repro_cache::{CacheEntry, Cause, KeyPart, Lookup, Loss, Store, size};
use repro_core::Error;
use repro_git::Project;
use repro_job::Saved;
use repro_runner::HostCache;
use serde_json::json;

use crate::args::{Cache, CacheCommand, Global, Keyed};
use crate::failure::{Exit, FAILED, SUCCESS};
use crate::progress::Gauge;
use crate::ui::{self, BOLD, paint, plain};
use crate::{settings, setup};

pub fn run(global: &Global, arguments: &Cache) -> Exit {
    let mut project = setup::project()?;
    project.id = arguments.project.as_deref().map_or(project.id, Project::id_of);
    let cache = |Keyed { key, git_ref, paths }: &Keyed, restore_keys: &[String]| {
        HostCache::new(&project, git_ref.as_deref(), settings::real_run().as_ref(), key, restore_keys, paths)
    };
    match &arguments.command {
        CacheCommand::Save(keyed) => super::store::within_limit(|| save(global, &cache(keyed, &[])?)),
        CacheCommand::Restore { keyed, restore_keys, lookup_only } => {
            super::store::within_limit(|| restore(global, &cache(keyed, restore_keys)?, *lookup_only))
        }
        CacheCommand::List { all } => list(global, &project, *all),
        CacheCommand::Rm { key } => remove(global, &project, key),
        CacheCommand::Why { key } => why(global, &project, key),
    }
}

fn save(global: &Global, cache: &HostCache) -> Exit {
    let store = settings::shared_store(global, &cache.request.project, false)?;
    let lease = store.lease()?;
    let saved = cache.save(&lease, &Gauge::new("Saving")?)?;
    let mut line = saved.describe(&cache.request);
    let mut document = json!({"key": cache.request.key, "saved": false});
    match saved {
        Saved::NothingMatched | Saved::HoldsSecret(_) => return Err(Error::input(line).into()),
        Saved::Present => {}
        Saved::New(new) => {
            for path in cache.absent() {
                ui::warning(&format!("{} does not exist", path.display()));
            }
            document = json!({
                "key": cache.request.key, "saved": true, "digest": new.tree, "files": new.totals.files,
                "bytes": new.totals.bytes, "hashed_files": new.hashed.files, "hashed_bytes": new.hashed.bytes,
                "new_bytes": new.new_bytes,
            });
        }
    }
    if let Some((remote, entry)) = store.remote().zip(store.entry_of(&cache.request)?) {
        let gauge = Gauge::new("Pushing")?;
        let push = |remote: &Remote| remote.push_entry(&lease, &entry, &gauge);
        let is_new = if entry.is_private { None } else { remote.if_possible(push)? };
        document["pushed"] = json!(is_new.is_some());
        document["sent_bytes"] = json!(remote.sent());
        line += &match is_new {
            Some(true) => format!("\nThe server has it too ({} sent)", size(remote.sent())),
            Some(false) => "\nThe server has an entry of that name already".into(),
            None if entry.is_private => {
                "\nThat entry came of edits, --skip or --as-of, and stays on this machine".into()
            }
            None => String::new(),
        };
    }
    document["message"] = json!(line);
    ui::answer(global.json, &document, &plain(&line));
    Ok(SUCCESS)
}

fn restore(global: &Global, cache: &HostCache, lookup_only: bool) -> Exit {
    let store = settings::shared_store(global, &cache.request.project, false)?;
    let restored = cache.restore(&store.lease()?, &Gauge::new("Restoring")?, lookup_only)?;
    let document = json!({
        "key": cache.request.key, "hit": restored.is_exact(), "matched_key": restored.lookup.matched,
        "entry": restored.entry, "causes": restored.lookup.causes, "message": restored.describe(),
    });
    ui::answer(global.json, &document, &plain(&restored.describe()));
    Ok(if restored.entry.is_some() { SUCCESS } else { FAILED })
}

fn list(global: &Global, project: &Project, all: bool) -> Exit {
    let store = settings::shared_store(global, &project.id, false)?;
    let mut entries = store.entries((!all).then_some(&project.id))?;
    let own: HashSet<_> = entries.iter().map(CacheEntry::identity).collect();
    if let Some(remote) = store.remote()
        && let Some(shared) = remote.if_possible(Remote::entries)?
    {
        entries.extend(shared.into_iter().filter(|entry| !own.contains(&entry.identity())));
    }
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.created));
    if entries.is_empty() && !global.json {
        ui::note(&format!("{} has no cache entries", if all { "the store" } else { &project.id }));
    } else {
        ui::answer(global.json, &entries, &entries_table(&entries, all));
    }
    Ok(SUCCESS)
}

fn entries_table(entries: &[CacheEntry], with_project: bool) -> String {
    let titles = ["KEY", "REF", "FILES", "SIZE", "USED", "PATHS", "PROJECT"];
    let count = titles.len() - usize::from(!with_project);
    let row = |entry: &CacheEntry| {
        let CacheEntry { key, scope, totals, used, paths, project, .. } = entry;
        let cells = [
            key,
            scope,
            &totals.files.to_string(),
            &size(totals.bytes),
            &ui::moment(*used),
            &paths.join(" "),
            project,
        ];
        cells[..count].iter().map(|cell| plain(cell)).collect()
    };
    ui::titled_table(&titles[..count], entries.iter().map(row))
}

fn with_key(store: &Store, project: &Project, key: &str) -> repro_cache::Result<Vec<CacheEntry>> {
    Ok(store.entries(Some(&project.id))?.into_iter().filter(|entry| entry.key == key).collect())
}

fn remove(global: &Global, project: &Project, key: &str) -> Exit {
    let store = settings::store()?;
    let mut entries = with_key(&store, project, key)?;
    for entry in &entries {
        store.drop_entry(entry, Loss::Removed)?;
    }
    if let Some(address) = settings::server(global)? {
        entries.extend(settings::remote(address, &project.id, true)?.remove_entries(key)?);
        let mut seen = HashSet::new();
        entries.retain(|entry| seen.insert(entry.identity()));
    }
    if entries.is_empty() {
        let message = format!("{} has no entry with the key `{key}`", project.id);
        return Err(Error::with_hint(message, "`repro cache list` shows its entries").into());
    }
    let lines = entries.iter().map(|entry| format!("Removed `{key}` of {} ({})", entry.scope, entry.totals));
    ui::answer(global.json, &entries, &plain(&lines.collect::<Vec<_>>().join("\n")));
    Ok(SUCCESS)
}

fn why(global: &Global, project: &Project, key: &str) -> Exit {
    let store = settings::store()?;
    let lookup = store.last_lookup(&project.id, key)?;
    let key = lookup.as_ref().map_or(key, |lookup| &lookup.key);
    let entries = with_key(&store, project, key)?;
    let mut losses = store.losses(&project.id)?;
    losses.retain(|loss| matches!(loss, Cause::Lost { key: lost, .. } if lost == key));
    if lookup.is_none() && entries.is_empty() && losses.is_empty() {
        let message = format!("{} has never looked up or saved a key that starts with `{key}`", project.id);
        return Err(Error::with_hint(message, "`repro cache list` shows its entries").into());
    }
    let mut parts =
        vec![lookup.as_ref().map_or(plain(&format!("`{key}` has not been looked up")), lookup_report)];
    if let Some(loss) = losses.first() {
        parts.push(format!("{}\n  {}", paint(BOLD, "Now:"), plain(&loss.describe())));
    }
    if !entries.is_empty() {
        parts.push(format!("{}\n{}", paint(BOLD, "Now:"), entries_table(&entries, false)));
    }
    let document = json!({"key": key, "lookup": lookup, "entries": entries, "lost": losses.first()});
    ui::answer(global.json, &document, &parts.join("\n\n"));
    Ok(SUCCESS)
}

fn lookup_report(lookup: &Lookup) -> String {
    let result = match &lookup.matched {
        Some(matched) if *matched == lookup.key => "a hit".into(),
        Some(matched) => format!("fell back to {matched}"),
        None => "a miss".into(),
    };
    let facts = [
        ("Key", lookup.key.clone()),
        ("Looked up", format!("{}: {result}", ui::moment(lookup.at))),
        ("Restore keys", lookup.restore_keys.join(", ")),
        ("Paths", lookup.paths.join(", ")),
        ("Refs", lookup.refs.join(", ")),
    ];
    let facts = facts
        .iter()
        .filter(|(_, text)| !text.is_empty())
        .map(|(label, text)| vec![paint(BOLD, label), plain(text)]);
    let cause = |cause: &Cause| match cause {
        Cause::Changed { key, saved, changes } => {
            let changes: String = changes.iter().map(|change| format!("\n    {change}")).collect();
            format!("\n  since the entry `{key}` of {}:{changes}", ui::moment(*saved))
        }
        other => format!("\n  {}", other.describe()),
    };
    let part = |KeyPart { expression, value, files }: &KeyPart| {
        let files: String = files.iter().map(|(path, digest)| format!("\n    {digest}  {path}")).collect();
        expression.as_ref().map(|expression| format!("\n  {expression} = `{value}`{files}"))
    };
    let sections: [(&str, String); 2] = [
        ("Why:", lookup.causes.iter().map(cause).collect()),
        ("The key was made of:", lookup.origin.parts.iter().filter_map(part).collect()),
    ];
    let sections = sections.iter().filter(|(_, text)| !text.is_empty());
    let sections: String =
        sections.map(|(title, text)| format!("\n\n{}{}", paint(BOLD, title), plain(text))).collect();
    ui::table(&facts.collect::<Vec<_>>(), "") + &sections
}
