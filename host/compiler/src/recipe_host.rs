//! What a recipe can reach: its grants, and the plugins.

use recipec_plan::{Problems, Result};
use recipec_sandbox::{GuestFile, GuestRecords, Host, Reply};

use crate::grants::Grants;
use crate::plugins::Plugins;

pub(crate) struct RecipeHost {
    pub grants: Grants,
    pub plugins: Plugins,
}

impl Host for RecipeHost {
    fn entries(&self, source: &str, path: &str) -> Result<Vec<String>> {
        self.grants.entries(source, path)
    }

    fn open(&self, source: &str, path: &str) -> Result<Box<dyn GuestFile>> {
        self.grants.open(source, path)
    }

    fn open_records(
        &self,
        source: &str,
        path: &str,
        options: &str,
    ) -> Result<Box<dyn GuestRecords>> {
        self.grants.open_records(source, path, options)
    }

    fn size_of_records(&self, source: &str, path: &str) -> u64 {
        self.grants.size_of_records(source, path)
    }

    fn describe(&self, plugin: &str, request: &str) -> Reply {
        let mut problems = Problems::default();
        let handles = self.plugins.describe(plugin, request, &self.grants, &mut problems);
        Reply { value: problems.recover(handles), problems }
    }
}
