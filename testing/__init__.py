"""Find races, deadlocks and order bugs by exploring schedules."""
