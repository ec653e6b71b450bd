//! The executable's allocator where it links musl.
//!
//! musl's own maps and unmaps pages for each task, which costs more than the rest of supervising it.

use std::alloc::{GlobalAlloc, Layout, System};

use dlmalloc::GlobalDlmalloc;

/// From this size on musl's serves, so that a large block goes back to the system when it is freed.
const LARGE_BYTES: usize = 128 << 10;

pub struct Allocator;

fn for_size(size: usize) -> &'static dyn GlobalAlloc {
    if size < LARGE_BYTES { &GlobalDlmalloc } else { &System }
}

// SAFETY: a block's size decides which of two sound allocators has it, and moves it if that changes.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        unsafe { for_size(layout.size()).alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { for_size(layout.size()).alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { for_size(layout.size()).dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above, and no more is copied than both blocks hold.
        unsafe {
            if (layout.size() < LARGE_BYTES) == (size < LARGE_BYTES) {
                return for_size(size).realloc(block, layout, size);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
