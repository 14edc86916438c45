//! `repro man`

use std::io;
use std::path::{Path, PathBuf};

use clap::CommandFactory;
use repro_cache::NewFile;
use repro_core::Error;

use crate::args::Arguments;
use crate::failure::{Exit, SUCCESS};
use crate::io_error::cannot;
use crate::output_file::would_lose;

pub fn run(folder: &Path) -> Exit {
    let fault = cannot::<io::Error>("write the man pages");
    let mut command = Arguments::command().disable_help_subcommand(true);
    command.build();
    let mut pages = Vec::new();
    render(command, folder, &mut pages).map_err(fault)?;
    // Every page is checked first, so that a refusal leaves the folder as it was.
    for (path, _) in &pages {
        if would_lose(path, |start| String::from_utf8_lossy(start).contains("\n.TH repro")).map_err(fault)? {
            let message = format!("{} is there already, and is no man page of repro's", path.display());
            return Err(Error::with_hint(message, "move it away, or choose another folder").into());
        }
    }
    fs_err::create_dir_all(folder).map_err(fault)?;
    for (path, text) in &pages {
        NewFile::write(path, text).map_err(fault)?;
    }
    Ok(SUCCESS)
}

fn render(command: clap::Command, folder: &Path, pages: &mut Vec<(PathBuf, Vec<u8>)>) -> io::Result<()> {
    for part in command.get_subcommands().filter(|part| !part.is_hide_set()) {
        render(part.clone(), folder, pages)?;
    }
    let page = clap_mangen::Man::new(command);
    let mut text = Vec::new();
    page.render(&mut text)?;
    pages.push((folder.join(page.get_filename()), text));
    Ok(())
}
