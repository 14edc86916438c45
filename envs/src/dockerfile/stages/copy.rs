//! `COPY` and `ADD`. They only rearrange trees, and run nothing.

use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use repro_cache::{Batch, Content, Entry, LINKED, Node, Owner, Tree, joined};
use repro_model::{Digest, LayerId};

use super::{Build, Outcome, Stage};
use crate::compression::{check_growth, decompressed};
use crate::dockerfile::ignore::{cleaned, pattern};
use crate::dockerfile::instruction::Instruction;
use crate::dockerfile::lines::marker;
use crate::dockerfile::words::Words;
use crate::dockerfile::{Engine, Failure, Ignore, Remote};
use crate::image::{Archive, Changes, Lookup, View, as_unpack_error};

/// One file or folder to copy.
struct Item {
    /// The item's path as the instruction names it.
    path: PathBuf,
    node: Node,
    owner: Option<Box<Owner>>,
    /// The item's contents, if it is a folder.
    within: Vec<Entry>,
    /// Whether the item is unpacked if it is an archive.
    may_unpack: bool,
}

const FOLDER: Node = Node::Directory { mode: 0o755, opaque: false };

impl Item {
    fn of(view: &View, path: &Path, may_unpack: bool) -> Result<Self, String> {
        let real = view.resolve(path).map_err(|error| error.to_string())?;
        let node =
            view.get(&real).map(|entry| entry.node.clone()).or(view.is_directory(&real).then_some(FOLDER));
        let node = node.ok_or(format!("there is no `{}` to copy", path.display()))?;
        let owner = view.get(&real).and_then(|entry| entry.owner.clone());
        Ok(Self { path: path.into(), owner, within: view.within(&real), node, may_unpack })
    }
}

/// Expands the wildcards in a source. A match within another match is left out.
fn matches(view: &View, source: &str) -> Result<Vec<PathBuf>, String> {
    let path = cleaned(source.as_ref());
    let is_plain = |name: &&std::ffi::OsStr| !name.to_string_lossy().contains(['*', '?', '[']);
    let start: PathBuf = path.iter().take_while(is_plain).collect();
    if start == path {
        return Ok(vec![path]);
    }
    let glob = pattern(source)?;
    let real = view.resolve(&start).map_err(|error| error.to_string())?;
    let mut found: Vec<PathBuf> = view
        .within(&real)
        .iter()
        .map(|entry| start.join(&entry.path))
        .filter(|path| glob.is_match(path))
        .collect();
    found.dedup_by(|path, above| path.starts_with(above));
    Ok(found)
}

/// Reads `ADDRESS[#REF[:FOLDER]]` of a git repository.
fn repository(source: &str) -> Option<[&str; 3]> {
    let (url, fragment) = source.split_once('#').unwrap_or((source, ""));
    let (git_ref, folder) = fragment.split_once(':').unwrap_or((fragment, ""));
    (url.starts_with("git@") || url.starts_with("git://") || url.contains("://") && url.ends_with(".git"))
        .then_some([url, git_ref, folder])
}

impl<'a, E: Engine<'a>> Build<'_, E> {
    fn items(
        &mut self,
        instruction: &Instruction,
        sources: &[String],
        words: Words,
    ) -> Outcome<'a, E, Vec<Item>> {
        let lease = self.engine.lease();
        let is_add = instruction.line.keyword == "ADD";
        let mut items = Vec::new();
        let unpack = instruction.flag("unpack", words)?.map(|flag| flag == "true");
        for written in sources {
            let source = words.expand(written)?;
            let document = marker(written).map(|(name, ..)| name);
            if let Some(document) =
                instruction.line.documents.iter().find(|one| Some(&one.name) == document.as_ref())
            {
                let text = if document.expands {
                    words.expand_document(&document.content)?
                } else {
                    document.content.clone()
                };
                let batch = lease.batch()?;
                let (digest, size) = batch.add(text.as_bytes())?;
                batch.commit(Content::Object(digest))?;
                let node = Node::File { mode: 0o644, size, digest, crc: None };
                items.push(Item {
                    path: document.name.clone().into(),
                    node,
                    owner: None,
                    within: Vec::new(),
                    may_unpack: false,
                });
            } else if let Some([url, git_ref, folder]) = repository(&source).filter(|_| is_add) {
                let keeps_history =
                    instruction.flag("keep-git-dir", words)?.is_some_and(|flag| flag == "true");
                let tree = self
                    .engine
                    .fetch(Remote::Git { url, git_ref, keeps_history })
                    .map_err(Failure::Engine)?;
                items.push(Item::of(&tree.into(), &cleaned(folder.as_ref()), false)?);
            } else if let Some(url) =
                url::Url::parse(&source).ok().filter(|url| is_add && url.scheme().starts_with("http"))
            {
                let tree = self.engine.fetch(Remote::File(&source)).map_err(Failure::Engine)?;
                let (digest, size) = tree.objects().next().ok_or(format!("{source} gave no file"))?;
                if let Some(expected) =
                    instruction.flag("checksum", words)?.filter(|expected| *expected != digest.to_string())
                {
                    return Err(
                        format!("{source} has the wrong digest: expected {expected}, got {digest}").into()
                    );
                }
                let name =
                    url.path().rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("__unnamed__");
                let node = Node::File { mode: 0o600, size, digest, crc: None };
                items.push(Item {
                    path: name.into(),
                    node,
                    owner: None,
                    within: Vec::new(),
                    may_unpack: unpack == Some(true),
                });
            } else {
                let view = self.files(instruction.flag("from", words)?.as_deref(), &source)?;
                for path in matches(&view, &source)? {
                    items.push(Item::of(&view, &path, is_add && unpack != Some(false))?);
                }
            }
        }
        Ok(items)
    }

    /// Returns the files of the stage or image `from`, or else as much of the context as `source` needs.
    pub fn files(&mut self, from: Option<&str>, source: &str) -> Outcome<'a, E, View> {
        match from {
            Some(name) => self.files_of(name),
            None => {
                Ok(self.context.files(self.engine.lease(), self.ignore, &[source.into()], self.meter)?.into())
            }
        }
    }

    pub fn copy(
        &mut self,
        instruction: &Instruction,
        paths: &[String],
        stage: &mut Stage,
        words: Words,
    ) -> Outcome<'a, E> {
        let lease = self.engine.lease();
        let (sources, written) = paths.split_at(paths.len() - 1);
        let items = self.items(instruction, sources, words)?;
        let written = words.expand(&written[0])?;
        let destination = cleaned(&Path::new(stage.image.config.directory()).join(&written));
        let octal = |text: String| {
            u16::from_str_radix(&text, 8)
                .ok()
                .filter(|mode| *mode < LINKED)
                .ok_or(format!("`--chmod={text}` is no octal mode"))
        };
        let chmod = instruction.flag("chmod", words)?.map(octal).transpose()?;
        let chown = instruction.flag("chown", words)?;
        let chown = chown.map(|given| stage.view.owner(lease.store(), &given)).transpose()?;
        let excluded = Ignore::parse(&instruction.all("exclude", words)?.join("\n"))?;
        let keeps_parents = instruction.flag("parents", words)?.is_some_and(|flag| flag == "true");
        let is_folder = written.ends_with('/')
            || written.rsplit('/').next() == Some(".")
            || stage.view.is_directory(&stage.view.resolve(&destination)?);
        if sources.len() > 1 && !is_folder && !keeps_parents {
            return Err(format!(
                "the destination of several sources must end with a slash, and `{written}` does not"
            )
            .into());
        }
        let batch = lease.batch()?;
        let mut changes = Changes::on(&stage.view);
        changes.owner_of_new_folders = Owner::of(chown.unwrap_or_default());
        let fresh = |path: PathBuf, mut node: Node, owner: Option<Box<Owner>>| {
            match &mut node {
                Node::File { mode, crc, .. } => {
                    *mode = chmod.map_or(*mode, |bits| *mode & LINKED | bits);
                    *crc = None;
                }
                Node::Directory { mode, opaque } => {
                    *mode = chmod.unwrap_or(*mode);
                    *opaque = false;
                }
                _ => {}
            }
            let owner = owner.as_deref().copied().unwrap_or_default();
            Entry {
                path,
                mtime: None,
                node,
                owner: Owner { ids: chown.unwrap_or(owner.ids), ..owner }.unless_root(),
            }
        };
        for Item { path, node, owner, within, may_unpack } in items {
            let name = Path::new(path.file_name().unwrap_or_default());
            // With `--parents`, a `/./` in a source marks where the kept part of its path starts.
            let pivot = sources
                .iter()
                .find_map(|source| path.strip_prefix(cleaned(source.split_once("/./")?.0.as_ref())).ok());
            let below = if keeps_parents {
                pivot.unwrap_or(&path)
            } else if is_folder && !node.is_directory() {
                name
            } else {
                "".as_ref()
            };
            let top = joined(&destination, below);
            if may_unpack
                && let Some((digest, size)) = node.object()
                && let Some(mut archive) = self.archive(&batch, digest, size, &path)?
            {
                if let Some(ids) = chown {
                    archive.change_owner(ids);
                }
                archive
                    .apply(&mut changes, &destination, false)
                    .map_err(|error| as_unpack_error(&path.to_string_lossy(), error))?;
            } else if node.is_directory() || !excluded.excludes(name) {
                let kept = within.into_iter().filter(|entry| !excluded.excludes(&entry.path));
                let is_there = node.is_directory() && changes.is_directory(&changes.resolve(&top)?);
                // A folder is not copied itself, but made to hold what is.
                let owner = owner.filter(|_| !node.is_directory());
                let own = (!is_there).then(|| fresh(top.clone(), node, owner));
                for entry in own
                    .into_iter()
                    .chain(kept.map(|entry| fresh(top.join(entry.path), entry.node, entry.owner)))
                {
                    // A link to a folder, such as `/bin`, stays.
                    let is_linked = entry.node.is_directory()
                        && changes.resolve(&entry.path)? != changes.locate(&entry.path)?;
                    if is_linked {
                        changes.make_folder(&entry.path)?;
                    } else {
                        changes.put(entry)?;
                    }
                }
            }
        }
        let layer = self.store(batch, changes.finish()?, &stage.image.layers)?;
        self.add_layer(stage, layer)
    }

    /// Stores the copied files as a layer. They get the time of the first build that had them: with an older
    /// time, make would trust the outputs in a cache mount.
    fn store(&mut self, batch: Batch, tree: Tree, below: &[LayerId]) -> Outcome<'a, E, LayerId> {
        let key = Digest::of([&repro_model::RootfsId::of(below).0.0[..], &tree.encode()].concat());
        let name = format!("layer/copy/{}", key.hex());
        if let Some(known) = self.engine.lease().find(&name)? {
            self.say("cached")?;
            return Ok(LayerId(known.content.digest()));
        }
        let now = Timestamp::now().into();
        let dated =
            tree.entries().iter().map(|entry| Entry { mtime: entry.mtime.or(Some(now)), ..entry.clone() });
        let digest = batch.add_tree(&Tree::new(dated.collect())?)?;
        batch.commit(Content::Tree(digest))?;
        self.engine.keep(&name, digest).map_err(Failure::Engine)?;
        Ok(LayerId(digest))
    }

    /// Reads the file if it is a tar archive. As in Docker, its content decides that, and not its name.
    fn archive(
        &self,
        batch: &Batch,
        digest: Digest,
        size: u64,
        path: &Path,
    ) -> crate::Result<Option<Archive>> {
        let mut plain = decompressed(BufReader::new(self.engine.lease().store().open_object(digest)?))?;
        let mut start = Vec::new();
        if plain.by_ref().take(512).read_to_end(&mut start).is_err() || start.get(257..262) != Some(b"ustar")
        {
            return Ok(None);
        }
        let read =
            Archive::read(batch, GrowthLimit { stream: start.chain(plain), packed: size, unpacked: 0 });
        read.map(Some).map_err(|error| as_unpack_error(&path.to_string_lossy(), error))
    }
}

/// Fails once a decompressed stream has grown too far beyond its packed size.
struct GrowthLimit<R> {
    stream: R,
    packed: u64,
    unpacked: u64,
}

impl<R: Read> Read for GrowthLimit<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        self.unpacked += count as u64;
        check_growth(self.packed, self.unpacked)?;
        Ok(count)
    }
}
