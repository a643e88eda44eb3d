//! The imported images, as the blob service announces them to every shard.

use std::collections::BTreeMap;
use std::sync::Arc;

use kaon_schema::Template;

/// The id of each imported image, by name.
#[derive(Clone, Default)]
pub(crate) struct ImageCatalog(Arc<BTreeMap<String, String>>);

impl ImageCatalog {
    pub fn new(ids_by_name: BTreeMap<String, String>) -> Self {
        Self(Arc::new(ids_by_name))
    }

    /// Ties a template to the image that its name stands for now. An agent that has that image then needs no lookup.
    pub fn pin(&self, template: &mut Arc<Template>) {
        // The first test keeps a template without a container from being cloned.
        if template.container.is_some()
            && let Some(container) = &mut Arc::make_mut(template).container
        {
            container.pinned = self.0.get(&container.image).cloned().unwrap_or_default();
        }
    }
}
