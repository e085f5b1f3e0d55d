//! Physical memory: what it holds, our reserve of blocks, and moving pages to chosen frames.

pub mod census;
pub mod locate;
pub mod moves;
pub mod placement;
pub mod reserve;
