"""Which schedules to try, and how to shrink one that fails."""
