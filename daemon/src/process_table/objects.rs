//! The shared memory and files that the known processes map. The engine sees each object as one
//! more process, with the settings of one of its mappers, its owner.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use hugepaged_kernel::{ObjectKey, ObjectMapping};
use hugepaged_policy::{Event, Mode, ProcessSettings};
use hugepaged_types::{DomainId, Failure, ProcessId, Region};

use super::table::ProcessTable;
use crate::executor::ObjectHandle;

/// Of a process that maps more objects, only the largest are managed.
const MAX_OBJECTS_PER_PROCESS: usize = 128;

pub struct ObjectEntry {
    pub handle: ObjectHandle,
    /// Each mapper's mappings, in the order of their offsets.
    pub mappers: BTreeMap<ProcessId, Vec<ObjectMapping>>,
    /// The mapper whose rule decides about the object, and for which the views count it.
    pub owner: ProcessId,
    /// The cgroups of all mappers, since a promotion may be charged to any of them.
    pub cgroups: Vec<DomainId>,
    pub failure: Option<Failure>,
    /// What the engine was last told. `None` before that.
    settings: Option<ProcessSettings>,
}

impl ObjectEntry {
    /// Where the owner maps a region.
    pub fn to_virtual(&self, region: Region) -> Option<Region> {
        let mut mappings = self.mappers.get(&self.owner)?.iter();
        Some(mappings.find(|mapping| mapping.regions.contains(region))?.to_virtual(region))
    }

    /// Whether a new mapper leaves the owner, the settings and the cgroups as they are.
    fn is_unchanged_by(&self, id: ProcessId, processes: &ProcessTable) -> bool {
        processes.get(id).is_some_and(|entry| {
            id > self.owner
                && self.settings.as_ref() == Some(&entry.rule_match.settings)
                && entry.cgroups.iter().all(|cgroup| self.cgroups.binary_search(cgroup).is_ok())
        })
    }

    /// Makes the mapper with the most cautious settings the owner, and of equals the oldest.
    /// Returns the event for the engine, if the engine needs one.
    fn choose_owner(&mut self, id: ProcessId, processes: &ProcessTable) -> Option<Event> {
        let mappers = || self.mappers.keys().filter_map(|&id| Some((id, processes.get(id)?)));
        let (owner, entry) = mappers().min_by_key(|(_, entry)| {
            let ProcessSettings { mode, left_alone, .. } = entry.rule_match.settings;
            (mode != Mode::Ignore, !left_alone, mode == Mode::Manage)
        })?;
        let mut cgroups: Vec<_> =
            mappers().flat_map(|(_, it)| it.cgroups.iter().copied()).collect();
        cgroups.sort_unstable();
        cgroups.dedup();
        let settings = &entry.rule_match.settings;
        if (self.owner, self.settings.as_ref(), &self.cgroups) == (owner, Some(settings), &cgroups)
        {
            return None;
        }
        (self.owner, self.settings, self.cgroups) =
            (owner, Some(settings.clone()), cgroups.clone());
        Some(Event::Process { id, settings: settings.clone(), cgroups })
    }
}

#[derive(Default)]
pub struct ObjectTable {
    entries: BTreeMap<ProcessId, ObjectEntry>,
    ids: BTreeMap<ObjectKey, ProcessId>,
    by_process: BTreeMap<ProcessId, Vec<ObjectKey>>,
    /// The objects of which a mapper has gone or changed. Thousands may do so at once, so owners are
    /// chosen later.
    unsettled: BTreeSet<ProcessId>,
    last_serial: i32,
}

/// Groups a process's mappings by object, and keeps the largest objects.
fn by_object(mut mappings: Vec<ObjectMapping>) -> BTreeMap<ObjectKey, Vec<ObjectMapping>> {
    mappings.sort_by_key(|mapping| (mapping.object, mapping.regions.start));
    let mut groups: Vec<_> = mappings.chunk_by(|a, b| a.object == b.object).collect();
    groups.sort_by_key(|group| Reverse(group.iter().map(|it| it.regions.length()).sum::<u64>()));
    groups.into_iter().take(MAX_OBJECTS_PER_PROCESS).map(|it| (it[0].object, it.to_vec())).collect()
}

impl ObjectTable {
    pub fn get(&self, id: ProcessId) -> Option<&ObjectEntry> {
        self.entries.get(&id)
    }

    pub fn get_mut(&mut self, id: ProcessId) -> Option<&mut ObjectEntry> {
        self.entries.get_mut(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ProcessId, &ObjectEntry)> {
        self.entries.iter().map(|(&id, entry)| (id, entry))
    }

    pub fn mapped_by(&self, process: ProcessId) -> impl Iterator<Item = (ProcessId, &ObjectEntry)> {
        let keys = self.by_process.get(&process).into_iter().flatten();
        keys.map(|key| self.ids[key]).map(|id| (id, &self.entries[&id]))
    }

    pub fn owned_by(&self, process: ProcessId) -> impl Iterator<Item = ProcessId> {
        self.mapped_by(process).filter(move |(_, it)| it.owner == process).map(|(id, _)| id)
    }

    /// Whether the process has a large mapping that is shared and writable.
    pub fn shares_memory(&self, process: ProcessId) -> bool {
        self.mapped_by(process).flat_map(|(_, it)| &it.mappers[&process]).any(|it| it.is_writable)
    }

    /// The objects that any of these processes maps, each once.
    pub fn mapped_by_any(&self, processes: &[ProcessId]) -> BTreeMap<ProcessId, &ObjectEntry> {
        processes.iter().flat_map(|&process| self.mapped_by(process)).collect()
    }

    /// Takes in all that a process maps now, and returns the events for the engine.
    pub fn set_mappings(
        &mut self,
        process: ProcessId,
        mappings: Vec<ObjectMapping>,
        processes: &ProcessTable,
    ) -> Vec<Event> {
        let mapped = by_object(mappings);
        let mut events = Vec::new();
        let earlier = self.by_process.remove(&process).unwrap_or_default();
        for key in earlier.into_iter().filter(|key| !mapped.contains_key(key)) {
            events.extend(self.remove_mapper(key, process));
        }
        if !mapped.is_empty() {
            self.by_process.insert(process, mapped.keys().copied().collect());
        }
        for (key, mappings) in mapped {
            let id = *self.ids.entry(key).or_insert_with(|| {
                self.last_serial = self.last_serial % i32::MAX + 1;
                process.object(self.last_serial)
            });
            let entry = self.entries.entry(id).or_insert_with(|| ObjectEntry {
                handle: ObjectHandle::new(key),
                mappers: BTreeMap::new(),
                owner: process,
                cgroups: Vec::new(),
                failure: None,
                settings: None,
            });
            if entry.mappers.insert(process, mappings).is_none() {
                let is_unchanged = entry.is_unchanged_by(process, processes);
                let event = if is_unchanged { None } else { entry.choose_owner(id, processes) };
                events.push(event.unwrap_or(Event::Resized(id)));
            }
        }
        events
    }

    fn remove_mapper(&mut self, key: ObjectKey, process: ProcessId) -> Option<Event> {
        let id = self.ids[&key];
        let entry = self.entries.get_mut(&id)?;
        entry.mappers.remove(&process);
        if !entry.mappers.is_empty() {
            self.unsettled.insert(id);
            return None;
        }
        entry.handle.cancel();
        self.entries.remove(&id);
        self.ids.remove(&key);
        Some(Event::Gone(id))
    }

    /// Call this when a process may have got other settings or cgroups.
    pub fn mapper_changed(&mut self, process: ProcessId) {
        let keys = self.by_process.get(&process).into_iter().flatten();
        self.unsettled.extend(keys.map(|key| self.ids[key]));
    }

    pub fn all_mappers_changed(&mut self) {
        self.unsettled.extend(self.entries.keys());
    }

    /// Call this after mappers have gone or changed.
    pub fn choose_owners(&mut self, processes: &ProcessTable) -> Vec<Event> {
        let unsettled = std::mem::take(&mut self.unsettled).into_iter();
        unsettled.filter_map(|id| self.entries.get_mut(&id)?.choose_owner(id, processes)).collect()
    }
}
