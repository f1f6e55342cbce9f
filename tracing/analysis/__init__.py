"""What a timeline says: where the time went, what changed, and what would happen if."""
