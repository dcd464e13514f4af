//! What the commands that change access have in common.

use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::config;

pub struct NewAccessFile(PathBuf);

impl NewAccessFile {
    pub fn plan(config: &Path, _may_forget: bool) -> anyhow::Result<Self> {
        Ok(Self(config.to_owned()))
    }

    pub fn create(&self) -> anyhow::Result<()> {
        if let Some(file) = config::create_access_file(&self.0)? {
            println!(
                "Created {}, which revokes nothing. If it was lost, restore it instead.",
                file.display()
            );
        }
        Ok(())
    }

    pub fn create_for(&self, text: &str) -> anyhow::Result<()> {
        config::parse(text, &self.0)
            .map(drop)
            .context("nothing was written, because the result would not be valid")
    }
}
