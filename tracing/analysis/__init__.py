"""What a timeline says: busy and idle time, overlap, and the critical path."""
